//! Evaluates a [`Condition`] in three-valued logic, where `None` is SQL's unknown.
//!
//! Where SQL says unknown and RocketMQ gives an answer, RocketMQ's answer is taken. Turning an unknown into true or
//! false never changes a result that was already true or false, so every message that SQL would pass still passes.

use std::cmp::Ordering;

use super::number::parse_java_double;
use super::{Comparison, Condition, Number, Operand, Search};

impl Condition {
    pub(in crate::model::filter) fn evaluate<'a>(
        &self,
        lookup: &impl Fn(&str) -> Option<&'a str>,
    ) -> Option<bool> {
        match self {
            Condition::Or(terms) => combine(terms, true, lookup),
            Condition::And(terms) => combine(terms, false, lookup),
            Condition::Not(inner) => inner.evaluate(lookup).map(|truth| !truth),
            Condition::Compare(left, comparison, right) => {
                match (left.value(lookup), right.value(lookup)) {
                    (Some(left), Some(right)) => compare(left, *comparison, right),
                    (left, None) => compare_with_missing(left, *comparison),
                    (None, Some(_)) => None,
                }
            }
            Condition::IsNull(operand) => Some(operand.value(lookup).is_none()),
            Condition::InTexts(operand, texts) => {
                Some(texts.contains(operand.value(lookup)?.text()?))
            }
            Condition::InNumbers(operand, numbers) => {
                Some(numbers.contains(&operand.value(lookup)?.number()?))
            }
            Condition::Search {
                operand,
                search,
                part,
                negated,
            } => {
                let Some(text) = operand.value(lookup).and_then(Value::text) else {
                    return Some(false);
                };
                let is_found = match search {
                    Search::Contains => text.contains(part),
                    Search::StartsWith => text.starts_with(part),
                    Search::EndsWith => text.ends_with(part),
                };
                Some(is_found != *negated)
            }
        }
    }
}

/// One `decisive` term settles the chain, even after an unknown: true for `OR`, false for `AND`.
fn combine<'a>(
    terms: &[Condition],
    decisive: bool,
    lookup: &impl Fn(&str) -> Option<&'a str>,
) -> Option<bool> {
    let mut outcome = Some(!decisive);
    for term in terms {
        match term.evaluate(lookup) {
            Some(truth) if truth == decisive => return Some(decisive),
            Some(_) => {}
            None => outcome = None,
        }
    }
    outcome
}

/// Text is read as the type of the other side. Two texts are equal as text, so that the ids `007` and
/// `7` differ, but can only be ordered as numbers.
fn compare(left: Value<'_>, comparison: Comparison, right: Value<'_>) -> Option<bool> {
    let order = match (left, right) {
        (Value::Text(left), Value::Text(right)) if !comparison.is_ordering() => left.cmp(right),
        (Value::Boolean(_), _) | (_, Value::Boolean(_)) => left.boolean().cmp(&right.boolean()),
        _ => match (left.number(), right.number()) {
            (Some(left), Some(right)) => left.cmp(&right),
            _ => order_as_java_doubles(left, right)?,
        },
    };
    Some(match comparison {
        Comparison::Equal => order.is_eq(),
        Comparison::NotEqual => order.is_ne(),
        Comparison::Less => order.is_lt(),
        Comparison::LessOrEqual => order.is_le(),
        Comparison::Greater => order.is_gt(),
        Comparison::GreaterOrEqual => order.is_ge(),
    })
}

/// RocketMQ takes a missing property on the right of `=` or `<>` as a value, which equals only another missing one.
fn compare_with_missing(left: Option<Value<'_>>, comparison: Comparison) -> Option<bool> {
    match comparison {
        Comparison::Equal => Some(left.is_none()),
        Comparison::NotEqual => Some(left.is_some()),
        _ => None,
    }
}

/// RocketMQ reads a property with Java's looser rules for a `double`, unless the other side is an integer literal.
/// Java puts `NaN` above every number, as `total_cmp` does.
fn order_as_java_doubles(left: Value<'_>, right: Value<'_>) -> Option<Ordering> {
    Some(left.java_double()?.total_cmp(&right.java_double()?))
}

impl Operand {
    /// `None` for `NULL` and for a missing property.
    fn value<'v, 'a: 'v>(&'v self, lookup: &impl Fn(&str) -> Option<&'a str>) -> Option<Value<'v>> {
        match self {
            Operand::Property(name) => lookup(name).map(Value::Text),
            Operand::Text(text) => Some(Value::Text(text)),
            Operand::Number(number) => Some(Value::Number(*number)),
            Operand::Boolean(boolean) => Some(Value::Boolean(*boolean)),
            Operand::Null => None,
        }
    }
}

#[derive(Clone, Copy)]
enum Value<'a> {
    Text(&'a str),
    Number(Number),
    Boolean(bool),
}

impl<'a> Value<'a> {
    fn text(self) -> Option<&'a str> {
        match self {
            Value::Text(text) => Some(text),
            Value::Number(_) | Value::Boolean(_) => None,
        }
    }

    fn number(self) -> Option<Number> {
        match self {
            Value::Text(text) => Number::parse(text),
            Value::Number(number) => Some(number),
            Value::Boolean(_) => None,
        }
    }

    fn java_double(self) -> Option<f64> {
        match self {
            Value::Text(text) => parse_java_double(text),
            Value::Number(Number::Float(float)) => Some(float),
            Value::Number(Number::Integer(_)) | Value::Boolean(_) => None,
        }
    }

    /// Any text but `true` is false. A number is neither, and so differs from both.
    fn boolean(self) -> Option<bool> {
        match self {
            Value::Text(text) => Some(text.eq_ignore_ascii_case("true")),
            Value::Boolean(boolean) => Some(boolean),
            Value::Number(_) => None,
        }
    }
}
