//! Reading a stopped broker's log, or a tail that was set aside, for people.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use bytes::Bytes;
use mrmq_proto::names::{DEAD_LETTER_PREFIX, RETRY_PREFIX};
use mrmq_store::{Logged, Position, QueueKey};
use prost::Message;

use crate::error::Error;
use crate::event::{Envelope, Event, Held};
use crate::state::State;

/// A message, wherever it was waiting.
pub struct DumpedRecord {
    pub position: u64,
    /// "queued", "delayed" or "half".
    pub kind: &'static str,
    pub topic: String,
    pub queue: u32,
    pub offset: Option<u64>,
    /// An encoded `mrmq.v1.Message`.
    pub message: Bytes,
}

/// The events that name the topics in a tail that is set aside.
pub(crate) fn preface(state: &State) -> Vec<Vec<u8>> {
    let encode = |event: Event| {
        let mut bytes = Vec::new();
        event.encode(&mut bytes);
        bytes
    };
    state
        .catalog
        .snapshot()
        .filter(|event| matches!(event, Event::TopicSet(_) | Event::GroupSet(_)))
        .map(encode)
        .collect()
}

/// Visits every message in a set-aside file, or in the log of a data directory, in order.
pub fn dump(path: &Path, mut visit: impl FnMut(DumpedRecord) -> io::Result<()>) -> Result<(), Error> {
    // In a log that has been trimmed, the names may come after the messages.
    let mut names = HashMap::new();
    let note_names = |_, logged: Logged<'_>| {
        let Logged::Event(event) = logged else { return Ok(()) };
        match Event::decode(event).map_err(io::Error::other)? {
            Event::TopicSet(set) => names.extend(set.id.map(|id| (id, set.layout.topic))),
            Event::GroupSet(set) => {
                names.insert(set.retry_topic, format!("{RETRY_PREFIX}{}", set.group));
                names.insert(set.dead_letter_topic, format!("{DEAD_LETTER_PREFIX}{}", set.group));
            }
            _ => {}
        }
        Ok(())
    };
    // The second pass meets the same error, after the messages that come before it.
    drop(mrmq_store::dump(path, note_names));
    let visit_record = |Position(position), logged: Logged<'_>| {
        let (kind, queue, offset, envelope): (_, QueueKey, _, _) = match logged {
            Logged::Message { queue, offset, payload, .. } => {
                ("queued", queue, Some(offset.0), Envelope::decode(payload)?)
            }
            Logged::Event(event) => {
                let event = Event::decode(event).map_err(io::Error::other)?;
                let kind = if matches!(event, Event::TimerSet(_)) { "delayed" } else { "half" };
                let Some(Held { queue, envelope: Some(envelope), .. }) = event.into_held() else {
                    return Ok(());
                };
                (kind, queue.into(), None, envelope)
            }
        };
        let topic = names.get(&queue.topic.0).cloned().unwrap_or_default();
        visit(DumpedRecord { position, kind, topic, queue: queue.queue, offset, message: envelope.message })
    };
    Ok(mrmq_store::dump(path, visit_record)?)
}
