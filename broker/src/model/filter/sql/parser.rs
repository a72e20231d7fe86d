//! Builds a [`Condition`] by recursive descent, recursing only at parentheses.
//!
//! ```text
//! or        = and {OR and}
//! and       = not {AND not}
//! not       = {NOT} ("(" or ")" | predicate)
//! predicate = operand [ ("=" | "<>" | "!=" | "<" | "<=" | ">" | ">=") operand
//!                     | IS [NOT] NULL
//!                     | [NOT] BETWEEN operand AND operand
//!                     | [NOT] IN "(" operand {"," operand} ")"
//!                     | [NOT] (CONTAINS | STARTSWITH | ENDSWITH) operand ]
//! operand   = {"+" | "-"} (name | string | number | TRUE | FALSE | NULL | "(" operand ")")
//! ```

use std::collections::BTreeSet;

use super::lexer::{Kind, Token, tokenize};
use super::{Comparison, Condition, Operand, Search};
use crate::model::filter::{FilterError, MAX_NESTING};

type Result<T> = std::result::Result<T, FilterError>;

const COMPARISONS: [(&str, Comparison); 7] = [
    ("=", Comparison::Equal),
    ("<>", Comparison::NotEqual),
    ("!=", Comparison::NotEqual),
    ("<", Comparison::Less),
    ("<=", Comparison::LessOrEqual),
    (">", Comparison::Greater),
    (">=", Comparison::GreaterOrEqual),
];
const SEARCHES: [(&str, Search); 3] = [
    ("CONTAINS", Search::Contains),
    ("STARTSWITH", Search::StartsWith),
    ("ENDSWITH", Search::EndsWith),
];

pub(in crate::model::filter) fn parse(expression: &str) -> Result<Condition> {
    let mut parser = Parser {
        expression,
        tokens: tokenize(expression)?,
        next: 0,
        depth: 0,
    };
    let condition = parser.or()?;
    if parser.peek().kind != Kind::End {
        return Err(parser.expected("AND, OR or the end of the expression"));
    }
    Ok(condition)
}

struct Parser<'a> {
    expression: &'a str,
    tokens: Vec<Token<'a>>,
    /// Never moves past the `End` token.
    next: usize,
    depth: usize,
}

/// An operand and the byte offset to blame if it turns out not to suit its operator.
type Located = (Operand, usize);

impl Parser<'_> {
    fn or(&mut self) -> Result<Condition> {
        self.chain("OR", Self::and, Condition::Or)
    }

    fn and(&mut self) -> Result<Condition> {
        self.chain("AND", Self::not, Condition::And)
    }

    fn chain(
        &mut self,
        keyword: &'static str,
        term: fn(&mut Self) -> Result<Condition>,
        join: fn(Vec<Condition>) -> Condition,
    ) -> Result<Condition> {
        let mut terms = vec![term(self)?];
        while self.eat(keyword) {
            terms.push(term(self)?);
        }
        Ok(if terms.len() == 1 {
            terms.remove(0)
        } else {
            join(terms)
        })
    }

    fn not(&mut self) -> Result<Condition> {
        // Pairs of NOT cancel in three-valued logic too.
        let mut negated = false;
        while self.eat("NOT") {
            negated = !negated;
        }
        // A parenthesis opens either an operand, as in `(a) > 1`, or a condition. Try the first.
        let start = self.next;
        let condition = match self.operand() {
            Ok(left) => self.predicate(left)?,
            Err(_) if self.tokens[start].kind == Kind::Fixed("(") => {
                self.next = start;
                self.parenthesised(Self::or)?
            }
            Err(error) => return Err(error),
        };
        Ok(negate_if(negated, condition))
    }

    fn predicate(&mut self, left: Located) -> Result<Condition> {
        if let Some(comparison) = self.eat_any(&COMPARISONS) {
            let right = self.operand()?;
            return self.compare(left, comparison, right);
        }
        if self.eat("IS") {
            let negated = self.eat("NOT");
            if self.peek().kind != Kind::Operand(Operand::Null) {
                return Err(self.expected("NULL"));
            }
            self.next += 1;
            return Ok(negate_if(negated, Condition::IsNull(left.0)));
        }
        let negated = self.eat("NOT");
        let condition = if self.eat("BETWEEN") {
            self.between(left)?
        } else if self.eat("IN") {
            self.list(left.0)?
        } else if let Some(search) = self.eat_any(&SEARCHES) {
            return match self.operand()? {
                (Operand::Text(part), _) => Ok(Condition::Search {
                    operand: left.0,
                    search,
                    part,
                    negated,
                }),
                (_, offset) => Err(self.error(offset, "expected a string in single quotes")),
            };
        } else if self.peek().text.eq_ignore_ascii_case("LIKE") {
            let cause = "LIKE is not supported; use CONTAINS, STARTSWITH or ENDSWITH";
            return Err(self.error(self.peek().offset, cause));
        } else if negated {
            return Err(self.expected("BETWEEN, IN, CONTAINS, STARTSWITH or ENDSWITH"));
        } else {
            self.bare(left.0)?
        };
        Ok(negate_if(negated, condition))
    }

    /// An operand that stands alone means `operand = TRUE`.
    fn bare(&self, operand: Operand) -> Result<Condition> {
        match (&operand, &self.peek().kind) {
            (_, Kind::Fixed("+" | "-")) => {
                let cause = "there is no arithmetic; put a property name that holds this sign in double quotes";
                Err(self.error(self.peek().offset, cause))
            }
            (
                Operand::Property(_) | Operand::Boolean(_) | Operand::Null,
                Kind::Fixed("AND" | "OR" | ")") | Kind::End,
            ) => Ok(Condition::Compare(
                operand,
                Comparison::Equal,
                Operand::Boolean(true),
            )),
            _ => Err(self.expected("a comparison operator")),
        }
    }

    fn compare(&self, left: Located, comparison: Comparison, right: Located) -> Result<Condition> {
        for (operand, offset) in [&left, &right] {
            let cause = match operand {
                Operand::Null => "a comparison with NULL is never true; use IS NULL or IS NOT NULL",
                Operand::Text(_) if comparison.is_ordering() => {
                    "strings have no order; use = or <>, or write a number without quotes"
                }
                Operand::Boolean(_) if comparison.is_ordering() => {
                    "booleans have no order; use = or <>"
                }
                _ => continue,
            };
            return Err(self.error(*offset, cause));
        }
        Ok(Condition::Compare(left.0, comparison, right.0))
    }

    fn between(&mut self, value: Located) -> Result<Condition> {
        let low = self.operand()?;
        self.expect("AND")?;
        let high = self.operand()?;
        if matches!((&low.0, &high.0), (Operand::Number(low), Operand::Number(high)) if low > high)
        {
            return Err(self.error(
                low.1,
                "the bounds of BETWEEN are reversed; put the lower one first",
            ));
        }
        Ok(Condition::And(vec![
            self.compare(value.clone(), Comparison::GreaterOrEqual, low)?,
            self.compare(value, Comparison::LessOrEqual, high)?,
        ]))
    }

    fn list(&mut self, value: Operand) -> Result<Condition> {
        self.expect("(")?;
        let mut texts = BTreeSet::new();
        let mut numbers = BTreeSet::new();
        loop {
            match self.operand()? {
                (Operand::Text(text), _) if numbers.is_empty() => texts.insert(text),
                (Operand::Number(number), _) if texts.is_empty() => numbers.insert(number),
                (_, offset) => {
                    return Err(self.error(offset, "an IN list holds only strings or only numbers"));
                }
            };
            if self.eat(")") {
                break;
            } else if !self.eat(",") {
                return Err(self.expected("`,` or `)`"));
            }
        }
        Ok(if texts.is_empty() {
            Condition::InNumbers(value, numbers)
        } else {
            Condition::InTexts(value, texts)
        })
    }

    fn operand(&mut self) -> Result<Located> {
        let offset = self.peek().offset;
        let mut signed = false;
        let mut negative = false;
        while let Some(minus) = self.eat_any(&[("+", false), ("-", true)]) {
            signed = true;
            negative ^= minus;
        }
        let operand = match &self.tokens[self.next].kind {
            Kind::Operand(operand) => {
                self.next += 1;
                operand.clone()
            }
            Kind::Fixed("(") => self.parenthesised(Self::operand)?.0,
            _ => return Err(self.expected("a property name or a value")),
        };
        match operand {
            Operand::Number(number) if negative => Ok((Operand::Number(number.negated()), offset)),
            Operand::Number(_) => Ok((operand, offset)),
            _ if signed => Err(self.error(offset, "only a number can have a sign")),
            _ => Ok((operand, offset)),
        }
    }

    fn parenthesised<T>(&mut self, inner: fn(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_NESTING {
            let cause = format!("parentheses nest more than {MAX_NESTING} deep");
            return Err(self.error(self.peek().offset, cause));
        }
        self.expect("(")?;
        self.depth += 1;
        let parsed = inner(self);
        // The depth is restored on failure too, since `not` may try again from the same place.
        self.depth -= 1;
        let parsed = parsed?;
        self.expect(")")?;
        Ok(parsed)
    }

    fn peek(&self) -> &Token<'_> {
        &self.tokens[self.next]
    }

    /// Consumes the next token if it is this keyword or symbol, and returns whether it was.
    fn eat(&mut self, fixed: &'static str) -> bool {
        let found = self.peek().kind == Kind::Fixed(fixed);
        if found {
            self.next += 1;
        }
        found
    }

    fn eat_any<T: Copy>(&mut self, choices: &[(&'static str, T)]) -> Option<T> {
        choices
            .iter()
            .find_map(|&(fixed, meaning)| self.eat(fixed).then_some(meaning))
    }

    fn expect(&mut self, fixed: &'static str) -> Result<()> {
        if self.eat(fixed) {
            Ok(())
        } else {
            Err(self.expected(&format!("`{fixed}`")))
        }
    }

    fn expected(&self, wanted: &str) -> FilterError {
        let Token { kind, text, offset } = self.peek();
        match kind {
            Kind::End => self.error(
                *offset,
                format!("expected {wanted}, but the expression ends"),
            ),
            _ => self.error(*offset, format!("expected {wanted}, found `{text}`")),
        }
    }

    fn error(&self, offset: usize, cause: impl Into<String>) -> FilterError {
        FilterError::at(self.expression, offset, cause)
    }
}

fn negate_if(negated: bool, condition: Condition) -> Condition {
    if negated {
        Condition::Not(Box::new(condition))
    } else {
        condition
    }
}
