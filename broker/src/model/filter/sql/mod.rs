//! SQL92 conditions, and the tree that the parser hands to the evaluator.

mod eval;
mod lexer;
mod number;
mod parser;

use std::collections::BTreeSet;

use number::Number;
pub(super) use parser::parse;

/// `AND` and `OR` hold lists rather than pairs, so that a long chain makes a wide tree, not a deep one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Or(Vec<Condition>),
    And(Vec<Condition>),
    Not(Box<Condition>),
    Compare(Operand, Comparison, Operand),
    IsNull(Operand),
    InTexts(Operand, BTreeSet<String>),
    InNumbers(Operand, BTreeSet<Number>),
    /// `a NOT CONTAINS 'x'` is not the `Not` of `a CONTAINS 'x'`: both are false when `a` is missing.
    Search {
        operand: Operand,
        search: Search,
        part: String,
        negated: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Property(String),
    Text(String),
    Number(Number),
    Boolean(bool),
    Null,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    fn is_ordering(self) -> bool {
        !matches!(self, Comparison::Equal | Comparison::NotEqual)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Search {
    Contains,
    StartsWith,
    EndsWith,
}
