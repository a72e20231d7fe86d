//! Reading a stopped broker's log, or a tail that was set aside, for people.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use bytes::Bytes;
use mrmq_proto::names::{DEAD_LETTER_PREFIX, RETRY_PREFIX};
use mrmq_store::{Dumped, Position, QueueKey};
use prost::Message;

use crate::error::Error;
use crate::event::{Envelope, Event, HalfStored, TimerSet};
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
    let mut names = HashMap::new();
    let visit_record = |Position(position), dumped: Dumped<'_>| {
        let (kind, queue, offset, envelope): (_, QueueKey, _, _) = match dumped {
            Dumped::Message { queue, offset, payload, .. } => {
                ("queued", queue, Some(offset.0), Some(Envelope::decode(payload)?))
            }
            Dumped::Event(event) => match Event::decode(event).map_err(io::Error::other)? {
                Event::TimerSet(TimerSet { held, .. }) => ("delayed", held.queue.into(), None, held.envelope),
                Event::HalfStored(HalfStored { held, .. }) => {
                    ("half", held.queue.into(), None, held.envelope)
                }
                Event::TopicSet(set) => {
                    names.extend(set.id.map(|id| (id, set.layout.topic)));
                    return Ok(());
                }
                Event::GroupSet(set) => {
                    names.insert(set.retry_topic, format!("{RETRY_PREFIX}{}", set.group));
                    names.insert(set.dead_letter_topic, format!("{DEAD_LETTER_PREFIX}{}", set.group));
                    return Ok(());
                }
                _ => return Ok(()),
            },
        };
        let topic = names.get(&queue.topic.0).cloned().unwrap_or_default();
        visit(DumpedRecord {
            position,
            kind,
            topic,
            queue: queue.queue,
            offset,
            message: envelope.unwrap_or_default().message,
        })
    };
    Ok(mrmq_store::dump(path, visit_record)?)
}
