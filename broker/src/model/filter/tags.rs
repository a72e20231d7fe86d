//! Parses tag expressions.

use super::FilterError;

/// The tags named, sorted and distinct, or `None` for the wildcard.
///
/// Refuses likely mistakes, such as `a | b`, that would otherwise silently match nothing.
pub(super) fn parse(expression: &str) -> Result<Option<Vec<String>>, FilterError> {
    let refuse = |offset, cause| Err(FilterError::at(expression, offset, cause));
    let mut tags = Vec::new();
    let mut wildcard_offset = None;
    let mut offset = 0;
    for part in expression.split("||") {
        if let Some(bar) = part.find('|') {
            return refuse(offset + bar, "tags are separated by `||`, not `|`");
        }
        match part.trim() {
            "" => {}
            "*" => wildcard_offset = wildcard_offset.or(part.find('*').map(|star| offset + star)),
            tag => tags.push(tag.to_owned()),
        }
        offset += part.len() + "||".len();
    }
    tags.sort_unstable();
    tags.dedup();
    match (tags.is_empty(), wildcard_offset, expression.find("||")) {
        (false, None, _) => Ok(Some(tags)),
        (false, Some(star), _) => refuse(
            star,
            "`*` means every message and cannot be combined with tags",
        ),
        (true, None, Some(bars)) => refuse(
            bars,
            "the expression names no tag; use `*` for every message",
        ),
        (true, _, _) => Ok(None),
    }
}
