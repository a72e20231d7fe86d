//! All that is derived from the log, bar the index files, as a row of items. A checkpoint is one in a file. A trim
//! is one in the log, from which a log that has lost its beginning is understood.
//!
//! ```text
//! image = start, (queue, survivor...)..., moved..., event..., end
//!
//! start     1, log start u64, last store time i64
//! queue     2, topic u32, queue u32, first offset in its files u64, end offset u64
//! survivor  3, offset u64, first position u64, tag hash u32, record length u32
//! moved     4, first position u64, present position u64
//! event     5, payload
//! end       6
//! ```

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use crate::queue::{Entry, QueueHead};
use crate::{Machine, Offset, Position, QueueKey, TopicId};

/// Where the log begins.
#[derive(Clone, Default)]
pub(crate) struct LogHead {
    /// The base of its first segment. Earlier ones are gone, or about to be.
    pub start: Position,
    /// For each record from before that which a trim has kept, in order: where it was first, and where it is.
    pub moved: Vec<(Position, Position)>,
}

impl LogHead {
    pub(crate) fn moved_to(&self, first: Position) -> Option<Position> {
        Some(self.moved[self.moved.binary_search_by_key(&first, |(first, _)| *first).ok()?].1)
    }
}

pub(crate) struct QueueImage {
    pub key: QueueKey,
    pub head: Arc<QueueHead>,
    pub end: Offset,
}

#[derive(Default)]
pub(crate) struct Image<M> {
    pub head: Arc<LogHead>,
    pub last_store_time_ms: i64,
    /// In order.
    pub queues: Vec<QueueImage>,
    pub state: M,
}

pub(crate) enum Item<'a> {
    Start { start: Position, last_store_time_ms: i64 },
    Queue { key: QueueKey, first: Offset, end: Offset },
    Survivor(Offset, Entry),
    Moved(Position, Position),
    Event(&'a [u8]),
    End,
}

impl<'a> Item<'a> {
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let mut put = |kind: u8, words: &[u64]| {
            bytes.put_u8(kind);
            words.iter().for_each(|word| bytes.put_u64_le(*word));
        };
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        match self {
            Self::Start { start, last_store_time_ms } => {
                put(1, &[start.0, last_store_time_ms.cast_unsigned()])
            }
            Self::Queue { key, first, end } => put(2, &[pair(key.topic.0, key.queue), first.0, end.0]),
            Self::Survivor(offset, entry) => {
                put(3, &[offset.0, entry.position.0, pair(entry.tag_hash, entry.record_bytes)])
            }
            Self::Moved(first, now) => put(4, &[first.0, now.0]),
            Self::Event(payload) => {
                put(5, &[]);
                bytes.put_slice(payload);
            }
            Self::End => put(6, &[]),
        }
    }

    pub(crate) fn decode(mut bytes: &'a [u8]) -> io::Result<Self> {
        let rest = &mut bytes;
        Ok(match rest.try_get_u8()? {
            1 => Self::Start {
                start: Position(rest.try_get_u64_le()?),
                last_store_time_ms: rest.try_get_i64_le()?,
            },
            2 => Self::Queue {
                key: QueueKey { topic: TopicId(rest.try_get_u32_le()?), queue: rest.try_get_u32_le()? },
                first: Offset(rest.try_get_u64_le()?),
                end: Offset(rest.try_get_u64_le()?),
            },
            3 => {
                let (offset, position) = (Offset(rest.try_get_u64_le()?), Position(rest.try_get_u64_le()?));
                let (tag_hash, record_bytes) = (rest.try_get_u32_le()?, rest.try_get_u32_le()?);
                Self::Survivor(offset, Entry { position, tag_hash, record_bytes, bytes_before: 0 })
            }
            4 => Self::Moved(Position(rest.try_get_u64_le()?), Position(rest.try_get_u64_le()?)),
            5 => Self::Event(bytes),
            6 => Self::End,
            _ => return Err(io::Error::other("an item's kind is unknown")),
        })
    }
}

impl<M: Machine> Image<M> {
    pub(crate) fn emit(&self, emit: &mut dyn FnMut(Item<'_>)) {
        emit(Item::Start { start: self.head.start, last_store_time_ms: self.last_store_time_ms });
        for QueueImage { key, head, end } in &self.queues {
            emit(Item::Queue { key: *key, first: head.first, end: *end });
            head.survivors().iter().for_each(|(offset, entry)| emit(Item::Survivor(*offset, *entry)));
        }
        self.head.moved.iter().for_each(|(first, now)| emit(Item::Moved(*first, *now)));
        self.state.snapshot(&mut |event| emit(Item::Event(event)));
        emit(Item::End);
    }

    /// Takes in any item but an event, which is for the caller to apply to `state`.
    pub(crate) fn add(&mut self, item: Item<'_>) {
        match item {
            Item::Start { start, last_store_time_ms } => {
                *self = Self {
                    head: Arc::new(LogHead { start, moved: Vec::new() }),
                    last_store_time_ms,
                    ..Self::default()
                };
            }
            Item::Queue { key, first, end } => {
                self.queues.push(QueueImage { key, head: Arc::new(QueueHead::at(first)), end })
            }
            Item::Survivor(offset, entry) => {
                self.queues
                    .last_mut()
                    .into_iter()
                    .for_each(|queue| Arc::make_mut(&mut queue.head).add_survivor(offset, entry));
            }
            Item::Moved(first, now) => Arc::make_mut(&mut self.head).moved.push((first, now)),
            Item::Event(_) | Item::End => {}
        }
    }
}
