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
/// ```
#[derive(Clone, Debug)]
pub struct Subscription(pub(super) v1::Subscription);

impl Subscription {
    /// Every message of `topic`, which need not exist yet.
    pub fn new(topic: impl Into<String>) -> Self {
        Self(v1::Subscription { topic: topic.into(), ..Default::default() })
    }

    fn filter(mut self, expression: Expression) -> Self {
        self.0.filter = Some(v1::Filter { expression: Some(expression) });
        self
    }

    /// Only messages with one of these tags. Each may itself be an expression, such as `"a || b"` or `"*"`.
    /// An empty list is refused when it is subscribed.
    pub fn tags<T: AsRef<str>>(self, tags: impl IntoIterator<Item = T>) -> Self {
        let tags: Vec<_> = tags.into_iter().map(|tag| tag.as_ref().to_owned()).collect();
        // A blank expression would mean every message, which is the opposite of no tags.
        self.filter(Expression::Tags(if tags.is_empty() { "||".into() } else { tags.join(" || ") }))
    }

    /// Only messages whose properties, with the tag as `TAGS`, make this SQL92 condition true.
    pub fn sql(self, condition: impl Into<String>) -> Self {
        self.filter(Expression::Sql(condition.into()))
    }

    /// Connected members must agree on a topic's filter and mode. To change either while the group runs,
    /// raise this: the higher revision takes over, and members on a lower one stand by. The default is 0.
    pub fn revision(mut self, revision: u32) -> Self {
        self.0.revision = revision;
        self
    }
}

impl<T: Into<String>> From<T> for Subscription {
    fn from(topic: T) -> Self {
        Self::new(topic)
    }
}
