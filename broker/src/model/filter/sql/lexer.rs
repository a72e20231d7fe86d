//! Splits an SQL expression into tokens.

use super::{Number, Operand};
use crate::model::filter::FilterError;

const KEYWORDS: [&str; 9] = [
    "AND",
    "OR",
    "NOT",
    "BETWEEN",
    "IN",
    "IS",
    "CONTAINS",
    "STARTSWITH",
    "ENDSWITH",
];
/// A symbol comes before any that is a prefix of it.
const SYMBOLS: [&str; 12] = [
    "<>", "!=", "<=", ">=", "<", ">", "=", "(", ")", ",", "+", "-",
];

pub(super) struct Token<'a> {
    pub(super) kind: Kind,
    /// As written, for error messages.
    pub(super) text: &'a str,
    pub(super) offset: usize,
}

#[derive(PartialEq)]
pub(super) enum Kind {
    /// One of `KEYWORDS` or `SYMBOLS`.
    Fixed(&'static str),
    Operand(Operand),
    End,
}

/// The last token is always `End`.
pub(super) fn tokenize(expression: &str) -> Result<Vec<Token<'_>>, FilterError> {
    let mut tokens = Vec::new();
    let mut rest = expression;
    loop {
        rest = rest.trim_start();
        let offset = expression.len() - rest.len();
        let refuse = |cause| FilterError::at(expression, offset, cause);
        if rest.is_empty() {
            tokens.push(Token {
                kind: Kind::End,
                text: rest,
                offset,
            });
            return Ok(tokens);
        } else if rest.starts_with("--") {
            rest = rest.trim_start_matches(|c| c != '\n' && c != '\r');
        } else if let Some(comment) = rest.strip_prefix("/*") {
            rest = comment
                .split_once("*/")
                .ok_or_else(|| refuse("this comment is never closed".into()))?
                .1;
        } else {
            let (kind, after) = token(rest).map_err(refuse)?;
            tokens.push(Token {
                kind,
                text: &rest[..rest.len() - after.len()],
                offset,
            });
            rest = after;
        }
    }
}

/// The token that `text` starts with, and what follows it.
fn token(text: &str) -> Result<(Kind, &str), String> {
    if let Some(body) = text.strip_prefix('\'') {
        let (string, rest) = unquote(body, '\'').ok_or("this string is never closed")?;
        Ok((Kind::Operand(Operand::Text(string)), rest))
    } else if let Some(body) = text.strip_prefix('"') {
        let (name, rest) = unquote(body, '"').ok_or("this quoted name is never closed")?;
        if name.is_empty() {
            return Err("a property name cannot be empty; strings take single quotes".into());
        }
        Ok((Kind::Operand(Operand::Property(name)), rest))
    } else if text
        .strip_prefix('.')
        .unwrap_or(text)
        .starts_with(|c: char| c.is_ascii_digit())
    {
        number(text)
    } else if text.starts_with(is_name_char) {
        let (name, rest) = text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()));
        Ok((word(name), rest))
    } else if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| text.starts_with(symbol)) {
        Ok((Kind::Fixed(symbol), &text[symbol.len()..]))
    } else {
        let found = text.chars().next().unwrap_or_default();
        let hint = match found {
            '&' | '|' | '!' => "write AND, OR or NOT",
            _ => "put a string in single quotes, or a property name that holds it in double quotes",
        };
        Err(format!("unexpected character {found:?}; {hint}"))
    }
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$'
}

fn word(text: &str) -> Kind {
    match text.to_ascii_uppercase().as_str() {
        "TRUE" => Kind::Operand(Operand::Boolean(true)),
        "FALSE" => Kind::Operand(Operand::Boolean(false)),
        "NULL" => Kind::Operand(Operand::Null),
        upper => match KEYWORDS.into_iter().find(|keyword| *keyword == upper) {
            Some(keyword) => Kind::Fixed(keyword),
            None => Kind::Operand(Operand::Property(text.to_owned())),
        },
    }
}

/// Takes in any letters that follow, so that `0x1F` is one bad number rather than a number and a name.
fn number(text: &str) -> Result<(Kind, &str), String> {
    let belongs = |index: usize, c: char| {
        is_name_char(c)
            || c == '.'
            || (matches!(c, '+' | '-') && text[..index].ends_with(['e', 'E']))
    };
    let end = text
        .char_indices()
        .find(|&(index, c)| !belongs(index, c))
        .map_or(text.len(), |(end, _)| end);
    let (literal, rest) = text.split_at(end);
    let java_long = literal
        .strip_suffix(['l', 'L'])
        .filter(|digits| digits.bytes().all(|b| b.is_ascii_digit()));
    let number = Number::parse(java_long.unwrap_or(literal))
        .ok_or_else(|| format!("`{literal}` is not a finite decimal number"))?;
    Ok((Kind::Operand(Operand::Number(number)), rest))
}

/// Reads up to the closing quote. A doubled quote stands for itself.
fn unquote(mut text: &str, quote: char) -> Option<(String, &str)> {
    let mut content = String::new();
    loop {
        let (part, rest) = text.split_once(quote)?;
        content.push_str(part);
        let Some(more) = rest.strip_prefix(quote) else {
            return Some((content, rest));
        };
        content.push(quote);
        text = more;
    }
}
