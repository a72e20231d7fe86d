//! Evaluates a [`Condition`] in three-valued logic, where `None` is SQL's unknown.

use super::{Comparison, Condition, Number, Operand, Search};

impl Condition {
    pub(in crate::filter) fn evaluate<'a>(&self, lookup: &impl Fn(&str) -> Option<&'a str>) -> Option<bool> {
        match self {
            Condition::Or(terms) => combine(terms, true, lookup),
            Condition::And(terms) => combine(terms, false, lookup),
            Condition::Not(inner) => inner.evaluate(lookup).map(|truth| !truth),
            Condition::Compare(left, comparison, right) => {
                compare(left.value(lookup)?, *comparison, right.value(lookup)?)
            }
            Condition::IsNull(operand) => Some(operand.value(lookup).is_none()),
            Condition::InTexts(operand, texts) => Some(texts.contains(operand.value(lookup)?.text()?)),
            Condition::InNumbers(operand, numbers) => {
                Some(numbers.contains(&operand.value(lookup)?.number()?))
            }
            Condition::Search(operand, search, part) => {
                let text = operand.value(lookup)?.text()?;
                Some(match search {
                    Search::Contains => text.contains(part),
                    Search::StartsWith => text.starts_with(part),
                    Search::EndsWith => text.ends_with(part),
                })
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
        (Value::Boolean(_), _) | (_, Value::Boolean(_)) => left.boolean()?.cmp(&right.boolean()?),
        _ => left.number()?.cmp(&right.number()?),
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

    fn boolean(self) -> Option<bool> {
        match self {
            Value::Text(text) if text.eq_ignore_ascii_case("true") => Some(true),
            Value::Text(text) if text.eq_ignore_ascii_case("false") => Some(false),
            Value::Boolean(boolean) => Some(boolean),
            Value::Text(_) | Value::Number(_) => None,
        }
    }
}
