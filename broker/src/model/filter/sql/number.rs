//! Numbers, read the same way from literals and from properties.

use std::cmp::Ordering;

/// Ordered by value, so `1` equals `1.0`. Integers are kept apart from floats because an `f64` cannot
/// tell neighbouring 64-bit ids or nanosecond timestamps apart.
#[derive(Clone, Copy, Debug)]
pub(in crate::model::filter) enum Number {
    Integer(i128),
    /// Always finite, which makes the order total.
    Float(f64),
}

impl Number {
    pub(super) fn parse(text: &str) -> Option<Number> {
        match text.parse() {
            Ok(integer) => Some(Number::Integer(integer)),
            Err(_) => text
                .parse()
                .ok()
                .filter(|float: &f64| float.is_finite())
                .map(Number::Float),
        }
    }

    pub(super) fn negated(self) -> Number {
        match self {
            Number::Integer(integer) => Number::Integer(integer.saturating_neg()),
            Number::Float(float) => Number::Float(-float),
        }
    }

    /// The nearest float, then the whole part. Rounding never reverses an order, and where it makes two
    /// different numbers tie both are whole, so the second half settles it.
    fn sort_key(self) -> (f64, i128) {
        match self {
            Number::Integer(integer) => (integer as f64, integer),
            Number::Float(float) => (float, float as i128),
        }
    }
}

/// Reads the decimal forms that Java's `Double.valueOf` takes: blanks around the number, a closing `d` or `f`,
/// `Infinity` and `NaN`.
pub(super) fn parse_java_double(text: &str) -> Option<f64> {
    let text = text.trim_matches(|c| c <= ' ');
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    match unsigned {
        "NaN" => Some(f64::NAN.copysign(1.0)),
        "Infinity" => text.parse().ok(),
        // Rust would also read words such as `inf`, which Java does not.
        _ if unsigned.starts_with(char::is_alphabetic) => None,
        _ => text
            .strip_suffix(['d', 'D', 'f', 'F'])
            .unwrap_or(text)
            .parse()
            .ok(),
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Number) -> Ordering {
        match (self, other) {
            (Number::Integer(a), Number::Integer(b)) => a.cmp(b),
            _ => self
                .sort_key()
                .partial_cmp(&other.sort_key())
                .expect("numbers are finite"),
        }
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Number) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Number {
    fn eq(&self, other: &Number) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Number {}
