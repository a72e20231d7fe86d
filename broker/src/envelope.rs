//! Putting a message into a queue, and getting it back out of the log.

use mrmq_proto::{MessageView, v1};
use mrmq_store::{MessageRecord, Offset, Position, QueueKey, QueueReader, Reader, Unit};
use prost::Message;

use crate::error::{Error, Result};
use crate::event::{Envelope, Event};

/// What a ConsumeQueue keeps of a tag, so that a tag filter can skip a message without reading it.
pub(crate) fn tag_hash(tag: Option<&str>) -> u32 {
    tag.map_or(0, |tag| crc32fast::hash(tag.as_bytes()))
}

/// A message read from a queue.
pub(crate) struct Queued {
    pub offset: Offset,
    pub store_time_ms: i64,
    pub envelope: Envelope,
}

impl Queued {
    pub(crate) fn read(queue: &mut QueueReader, offset: Offset) -> Result<Self> {
        Self::decode(queue.message(offset)?)
    }

    pub(crate) fn decode(MessageRecord { offset, store_time_ms, payload }: MessageRecord) -> Result<Self> {
        let envelope = Envelope::decode(payload).map_err(std::io::Error::other)?;
        Ok(Self { offset, store_time_ms, envelope })
    }

    pub(crate) fn into_wire(self, attempt: u32) -> v1::StoredMessage {
        let Envelope { message, due_time_ms, origin, transactional, .. } = self.envelope;
        v1::StoredMessage {
            message,
            offset: self.offset.0,
            store_time_ms: self.store_time_ms,
            attempt,
            due_time_ms,
            origin,
            born_host: String::new(),
            transactional,
        }
    }
}

impl Envelope {
    /// Reads the delayed or half message at `position`, ready to be published.
    pub(crate) fn read_held(log: &Reader, position: Position) -> Result<Self> {
        let held = Event::decode(log.event(position)?).ok().and_then(|event| event.into_held()?.envelope);
        let envelope =
            held.ok_or_else(|| Error::NotFound(format!("no message waits at position {position}")))?;
        Ok(Self { source: Some(position.0), ..envelope })
    }

    /// The message in an encoded envelope, of which it is the first field.
    pub(crate) fn message_in(encoded: &[u8]) -> Option<&[u8]> {
        let mut rest = encoded.get(1..)?;
        let len = prost::decode_length_delimiter(&mut rest).ok()?;
        rest.get(..len)
    }

    /// With its body expanded.
    pub(crate) fn size_bytes(&self) -> usize {
        self.message.len() + self.saved_bytes as usize
    }

    pub(crate) fn view(&self) -> Result<MessageView<'_>> {
        Ok(MessageView::parse(&self.message)?)
    }

    pub(crate) fn publish(&self, unit: &mut Unit<'_>, queue: QueueKey) -> Offset {
        self.publish_hashed(unit, queue, tag_hash(self.view().ok().and_then(|view| view.tag)))
    }

    pub(crate) fn publish_hashed(&self, unit: &mut Unit<'_>, queue: QueueKey, tag_hash: u32) -> Offset {
        unit.message(queue, tag_hash, |buffer| self.encode_raw(buffer))
    }
}
