//! The text that names a delayed or half message.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;

/// Names a message that waits in a broker's log. Clients read only `broker`, to know whom to call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub broker: String,
    pub time_ms: i64,
    pub position: u64,
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.broker, self.time_ms, self.position)
    }
}

impl FromStr for Handle {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (broker, numbers) = text.split_once(':')?;
            let (time_ms, position) = numbers.split_once(':')?;
            crate::names::check_broker(broker).ok()?;
            Some(Self {
                broker: broker.into(),
                time_ms: time_ms.parse().ok()?,
                position: position.parse().ok()?,
            })
        };
        parse().ok_or_else(|| {
            Invalid("that is not a handle; pass the one that the send returned, such as broker-a:1767225600000:4096".into())
        })
    }
}
