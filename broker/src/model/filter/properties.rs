//! What a name in an SQL filter stands for.

use std::cell::OnceCell;

use mrmq_proto::MessageView;

use crate::model::event::Envelope;

/// A message's properties as RocketMQ's filters see them. RocketMQ keeps a message's own fields among its
/// properties, so each of those fields answers to RocketMQ's name for it.
pub(super) struct Properties<'a> {
    message: &'a MessageView<'a>,
    envelope: &'a Envelope,
    /// These texts are made only if the filter asks for them.
    joined_keys: OnceCell<String>,
    born_time_ms: OnceCell<String>,
    due_time_ms: OnceCell<String>,
}

impl<'a> Properties<'a> {
    pub(super) fn of(message: &'a MessageView<'a>, envelope: &'a Envelope) -> Self {
        Self {
            message,
            envelope,
            joined_keys: OnceCell::new(),
            born_time_ms: OnceCell::new(),
            due_time_ms: OnceCell::new(),
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        match name {
            "KEYS" => self.keys(),
            "UNIQ_KEY" => Some(self.message.id()),
            "__SHARDINGKEY" => self.message.order_key,
            "RETRY_TOPIC" => self.origin_topic(),
            _ => self
                .message
                .property(name)
                .or_else(|| self.unreserved_field(name)),
        }
    }

    /// A producer may give a property one of these names, and that property then hides the field.
    fn unreserved_field(&self, name: &str) -> Option<&str> {
        match name {
            "BORN_TIMESTAMP" => Some(
                self.born_time_ms
                    .get_or_init(|| self.message.born_time_ms.to_string()),
            ),
            "__BORNHOST" => str::from_utf8(&self.envelope.born_host)
                .ok()
                .filter(|host| !host.is_empty()),
            "TIMER_DELIVER_MS" if self.envelope.due_time_ms != 0 => Some(
                self.due_time_ms
                    .get_or_init(|| self.envelope.due_time_ms.to_string()),
            ),
            _ => None,
        }
    }

    /// The topic that a dead letter came from.
    fn origin_topic(&self) -> Option<&str> {
        self.envelope.origin.as_ref().map(|origin| &*origin.topic)
    }

    /// All the keys, with a space between each two.
    fn keys(&self) -> Option<&str> {
        let mut keys = self.message.keys();
        let first = keys.next()?;
        if keys.next().is_none() {
            return Some(first);
        }
        Some(
            self.joined_keys
                .get_or_init(|| self.message.keys().collect::<Vec<_>>().join(" ")),
        )
    }
}
