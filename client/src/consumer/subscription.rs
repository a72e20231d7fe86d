//! What a consumer asks for.

use std::time::SystemTime;

use mrmq_proto::v1::{self, filter::Expression, start_position::Position};

use crate::time::time_to_ms;

/// Where a group starts on a topic that it has never subscribed to. A topic or a queue that is created
/// later is read from its first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartFrom {
    /// The oldest message.
    First,
    /// After the newest message.
    Last,
    /// The first message that was stored at or after this time. If there is none yet, it is as `Last`.
    Time(SystemTime),
}

impl From<StartFrom> for v1::StartPosition {
    fn from(start: StartFrom) -> Self {
        let position = match start {
            StartFrom::First => None,
            StartFrom::Last => Some(Position::Last(true)),
            StartFrom::Time(time) => Some(Position::TimeMs(time_to_ms(time))),
        };
        Self { position }
    }
}

/// A topic, and which of its messages are wanted. A topic's name alone converts into one that wants all.
///
/// ```
/// use mrmq_client::Subscription;
///
/// let by_tag = Subscription::new("orders").tags(["created", "paid"]);
/// let by_property = Subscription::new("orders").sql("region = 'eu' AND total > 100").revision(2);
/// let by_both = Subscription::new("orders").tags(["paid"]).sql("total > 100");
/// ```
#[derive(Clone, Debug)]
pub struct Subscription {
    /// Without its filter, which is made from `tags` and `sql`.
    wire: v1::Subscription,
    tags: Option<String>,
    sql: Option<String>,
}

impl Subscription {
    /// Every message of `topic`, which need not exist yet.
    pub fn new(topic: impl Into<String>) -> Self {
        let wire = v1::Subscription {
            topic: topic.into(),
            ..Default::default()
        };
        Self {
            wire,
            tags: None,
            sql: None,
        }
    }

    /// Only messages with one of these tags. Each may itself be an expression, such as `"a || b"` or `"*"`.
    /// An empty list is refused when it is subscribed. With [`sql`](Self::sql), a message must pass both.
    pub fn tags<T: AsRef<str>>(mut self, tags: impl IntoIterator<Item = T>) -> Self {
        let tags: Vec<_> = tags
            .into_iter()
            .map(|tag| tag.as_ref().to_owned())
            .collect();
        // A blank expression would mean every message, which is the opposite of no tags.
        self.tags = Some(if tags.is_empty() {
            "||".into()
        } else {
            tags.join(" || ")
        });
        self
    }

    /// Only messages whose properties, with the tag as `TAGS`, make this SQL92 condition true.
    ///
    /// With [`tags`](Self::tags), in either order, a message must pass both. The broker is then given
    /// `(condition) AND TAGS IN (...)`, and its limits and the position in an error refer to that.
    pub fn sql(mut self, condition: impl Into<String>) -> Self {
        self.sql = Some(condition.into());
        self
    }

    /// Connected members must agree on a topic's filter and mode. To change either while the group runs,
    /// raise this: the higher revision takes over, and members on a lower one stand by. The default is 0.
    pub fn revision(mut self, revision: u32) -> Self {
        self.wire.revision = revision;
        self
    }

    /// Has the subscription refused if the group has another filter or mode stored, even while no other member is
    /// connected, unless its [`revision`](Self::revision) is higher. This is for tools, where a filter that was meant
    /// for one look would discard the group's backlog.
    ///
    /// ```
    /// let refunds = mrmq_client::Subscription::new("orders").tags(["refund"]).keep_stored_terms();
    /// ```
    pub fn keep_stored_terms(mut self) -> Self {
        self.wire.keeps_stored_terms = true;
        self
    }

    pub(crate) fn into_wire(self) -> v1::Subscription {
        let expression = match (self.tags, self.sql) {
            (None, None) => return self.wire,
            (Some(tags), None) => Expression::Tags(tags),
            (None, Some(sql)) => Expression::Sql(sql),
            (Some(tags), Some(sql)) => join_filters(tags, sql),
        };
        v1::Subscription {
            filter: Some(v1::Filter {
                expression: Some(expression),
            }),
            ..self.wire
        }
    }
}

impl<T: Into<String>> From<T> for Subscription {
    fn from(topic: T) -> Self {
        Self::new(topic)
    }
}

/// One filter that passes what both pass. A half that joining would make valid is sent alone instead, so that
/// the broker refuses it as it would without the other half.
fn join_filters(tags: String, sql: String) -> Expression {
    let named: Vec<_> = tags
        .split("||")
        .map(str::trim)
        .filter(|tag| !tag.is_empty())
        .collect();
    let is_wildcard = !named.is_empty() && named.iter().all(|tag| *tag == "*");
    if is_wildcard || tags.trim().is_empty() {
        return Expression::Sql(sql);
    }
    if named.is_empty() || named.iter().any(|tag| *tag == "*" || tag.contains('|')) {
        return Expression::Tags(tags);
    }
    let Some(condition) = parenthesise(&sql) else {
        return Expression::Sql(sql);
    };
    let quoted: Vec<_> = named
        .iter()
        .map(|tag| format!("'{}'", tag.replace('\'', "''")))
        .collect();
    Expression::Sql(format!("{condition} AND TAGS IN ({})", quoted.join(", ")))
}

/// `None` if the condition could reach outside the parentheses: it closes one that it did not open, or leaves a
/// parenthesis, a quote or a block comment open.
fn parenthesise(sql: &str) -> Option<String> {
    let mut depth = 0_usize;
    let mut closing = ")";
    let mut chars = sql.chars();
    while let Some(next) = chars.next() {
        let rest = chars.as_str();
        match next {
            '(' => depth += 1,
            ')' => depth = depth.checked_sub(1)?,
            // A doubled quote reads as two strings side by side, which cover the same text.
            '\'' | '"' => chars = rest.split_once(next)?.1.chars(),
            '/' if rest.starts_with('*') => chars = rest[1..].split_once("*/")?.1.chars(),
            '-' if rest.starts_with('-') => match rest.split_once(['\n', '\r']) {
                Some((_, next_line)) => chars = next_line.chars(),
                None => {
                    closing = "\n)";
                    break;
                }
            },
            _ => {}
        }
    }
    (depth == 0).then(|| format!("({sql}{closing}"))
}
