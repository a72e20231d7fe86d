//! Reading confirmed records. Every record is checked against its checksum before it is returned.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::commitlog::{CommitLog, Segment};
use crate::format::{Contents, Record};
use crate::keys::KeyIndex;
use crate::queue::{Chunk, ConsumeQueue, Entry, QueueHead, QueueTable};
use crate::{Error, Offset, Position, QueueKey, Result};

#[derive(Clone, Debug)]
pub struct MessageRecord {
    pub offset: Offset,
    /// Where in the log it was first written.
    pub position: Position,
    pub store_time_ms: i64,
    /// Points into the map.
    pub payload: Bytes,
}

/// Reads touch mapped pages, which may have to come from the disk. Except where a method says that it reads only
/// memory, call these where blocking is allowed.
#[derive(Clone)]
pub struct Reader {
    pub(crate) log: Arc<CommitLog>,
    pub(crate) queues: Arc<QueueTable>,
    pub(crate) keys: Arc<KeyIndex>,
}

impl Reader {
    /// The offset after a queue's last confirmed message. It reads only memory.
    pub fn end_offset(&self, queue: QueueKey) -> Offset {
        self.queues.get(&queue).map_or(Offset(0), |queue| queue.confirmed_end())
    }

    /// The offsets whose messages a trim has removed. It reads only memory.
    pub fn gone(&self, queue: QueueKey) -> Vec<Range<Offset>> {
        self.queues.get(&queue).map(|queue| queue.head().gone()).unwrap_or_default()
    }

    /// The offset of a queue's first message, confirmed or not, that was written at or after a position in the log.
    pub fn offset_at_position(&self, queue: QueueKey, position: Position) -> Offset {
        self.unconfirmed_too(queue).map_or(Offset(0), |mut queue| queue.offset_at_position(position))
    }

    pub(crate) fn unconfirmed_too(&self, queue: QueueKey) -> Option<QueueReader> {
        self.queue(queue).map(|reader| QueueReader { end: reader.queue.indexed_end(), ..reader })
    }

    /// Every queue that has had a message. It reads only memory.
    pub fn queue_keys(&self) -> Vec<QueueKey> {
        self.queues.iter().map(|queue| queue.key).collect()
    }

    /// Whether any queue has ever had a message, confirmed or not.
    pub fn has_messages(&self) -> bool {
        self.queues.iter().any(|queue| queue.indexed_end() > Offset(0))
    }

    /// `None` for a queue that never had a message, or has been removed.
    pub fn queue(&self, key: QueueKey) -> Option<QueueReader> {
        let queue = Arc::clone(&*self.queues.get(&key)?);
        let (head, end) = (queue.head(), queue.confirmed_end());
        Some(QueueReader { head, end, queue, chunk: None, log: LogCursor::new(&self.log) })
    }

    /// Tells where the record that was written at a position is now. It reads only memory.
    pub fn locator(&self) -> impl Fn(Position) -> Position + use<> {
        let head = self.log.head();
        move |first| head.moved_to(first).unwrap_or(first)
    }

    /// The payload of the event that was written at `position`.
    pub fn event(&self, position: Position) -> Result<Bytes> {
        let record = LogCursor::new(&self.log).read(position)?;
        match (Record { position, bytes: &record }).contents() {
            Some(Contents::Event(payload)) => Ok(record.slice_ref(payload)),
            _ => Err(self.log.segment_at(position).file.damage(position, "an event is missing")),
        }
    }
}

/// Remembers the segment that it read last, since the next read is most often in it too.
pub(crate) struct LogCursor {
    log: Arc<CommitLog>,
    segment: Option<(Arc<Segment>, Bytes)>,
}

impl LogCursor {
    pub(crate) fn new(log: &Arc<CommitLog>) -> Self {
        Self { log: Arc::clone(log), segment: None }
    }

    /// The bytes of the record that was written at `position`, wherever it is now.
    pub(crate) fn read(&mut self, position: Position) -> Result<Bytes> {
        if let Some(record) = self.read_in_place(position)? {
            return Ok(record);
        }
        let now = self.log.head().moved_to(position).ok_or(Error::Trimmed)?;
        let wrapper = self.read_in_place(now)?.ok_or(Error::Trimmed)?;
        match (Record { position: now, bytes: &wrapper }).contents() {
            Some(Contents::Moved(record)) if record.position == position => {
                Ok(wrapper.slice_ref(record.bytes))
            }
            _ => Err(self.log.segment_at(now).file.damage(now, "a record that was moved is missing")),
        }
    }

    /// `None` if its segment has been removed.
    pub(crate) fn read_in_place(&mut self, position: Position) -> Result<Option<Bytes>> {
        self.segment.take_if(|(segment, bytes)| {
            let base = segment.file.header.base;
            !(base..base + bytes.len() as u64).contains(&position)
        });
        let (segment, bytes) = &*self.segment.get_or_insert_with(|| {
            let segment = self.log.segment_at(position);
            let bytes = segment.map.filled();
            (segment, bytes)
        });
        let Some(at) = position.0.checked_sub(segment.file.header.base.0) else { return Ok(None) };
        let record = bytes.get(at as usize..).and_then(|rest| Record::at(position, rest));
        let record = record.filter(|record| record.is_intact(self.log.salt));
        let record = record.ok_or_else(|| segment.file.damage(position, "a record fails its checksum"))?;
        Ok(Some(bytes.slice_ref(record.bytes)))
    }
}

/// One queue, as far as it was confirmed when this was made. A message that a trim has removed is
/// [`Error::Trimmed`].
pub struct QueueReader {
    queue: Arc<ConsumeQueue>,
    pub(crate) head: Arc<QueueHead>,
    end: Offset,
    chunk: Option<Chunk>,
    log: LogCursor,
}

impl QueueReader {
    pub fn end_offset(&self) -> Offset {
        self.end
    }

    /// That of its oldest message, or the end.
    pub fn first_offset(&self) -> Offset {
        self.head.survivors().first().map_or(self.head.first, |(offset, _)| *offset).min(self.end)
    }

    pub(crate) fn entry(&mut self, offset: Offset) -> Result<Entry> {
        if (self.head.first..self.end).contains(&offset) {
            let find = |chunk: &Option<Chunk>| chunk.as_ref()?.get(offset);
            let entry = find(&self.chunk).or_else(|| {
                self.chunk = self.queue.chunk_of(offset);
                find(&self.chunk)
            });
            if let Some(entry) = entry {
                return Ok(entry);
            }
        }
        // There may have been a trim since this was made.
        let head = self.queue.head();
        match head.survivors_in(&(offset..offset + 1)) {
            [(_, entry)] => Ok(*entry),
            _ if offset < head.first => Err(Error::Trimmed),
            _ => Err(Error::IndexDamaged { path: self.queue.path_of(offset) }),
        }
    }

    /// Reads only the index.
    pub fn tag_hash(&mut self, offset: Offset) -> Result<u32> {
        Ok(self.entry(offset)?.tag_hash)
    }

    /// `offset` must be below [`Self::end_offset`].
    pub fn message(&mut self, offset: Offset) -> Result<MessageRecord> {
        let position = self.entry(offset)?.position;
        let mut record = self.log.read(position)?;
        match (Record { position, bytes: &record }).contents() {
            Some(Contents::Message(slot, payload))
                if slot.queue == self.queue.key && slot.offset == offset =>
            {
                let header_bytes = record.len() - payload.len();
                record.advance(header_bytes);
                Ok(MessageRecord { offset, position, store_time_ms: slot.store_time_ms, payload: record })
            }
            _ => Err(Error::IndexDamaged { path: self.queue.path_of(offset) }),
        }
    }

    /// How many of some offsets have a message, and the room that those take in the log. It reads two entries.
    pub fn extent(&mut self, offsets: Range<Offset>) -> Extent {
        let between = |first: Entry, last: Entry| last.bytes_through().saturating_sub(first.bytes_before);
        let survivors = self.head.survivors_in(&offsets);
        let bytes =
            survivors.first().zip(survivors.last()).map_or(0, |(first, last)| between(first.1, last.1));
        let mut extent = Extent { messages: survivors.len() as u64, bytes };
        let (start, end) = (offsets.start.max(self.head.first), offsets.end.min(self.end));
        if start < end {
            let ends = self.entry(start).ok().zip(self.entry(Offset(end.0 - 1)).ok());
            extent +=
                Extent { messages: end - start, bytes: ends.map_or(0, |(first, last)| between(first, last)) };
        }
        extent
    }

    /// Of the messages at some offsets, those that an earlier trim has moved to `position` or beyond.
    pub fn extent_moved_to(&self, offsets: &Range<Offset>, position: Position) -> Extent {
        let head = self.log.log.head();
        let entries = self.head.survivors_in(offsets).iter().map(|(_, entry)| entry);
        let moved = entries.filter(|entry| head.moved_to(entry.position) >= Some(position));
        moved.map(|entry| Extent { messages: 1, bytes: entry.record_bytes.into() }).sum()
    }

    /// The first message that `is_before` is false of, or the end.
    fn partition_point(
        &mut self,
        mut is_before: impl FnMut(&mut Self, Offset) -> Result<bool>,
    ) -> Result<Offset> {
        let head = Arc::clone(&self.head);
        let survivors = head.survivors();
        let nth = |index: u64| {
            survivors
                .get(index as usize)
                .map_or_else(|| head.first + (index - survivors.len() as u64), |kept| kept.0)
        };
        let (mut low, mut high) = (0, survivors.len() as u64 + (self.end - head.first));
        // Most often it is the first, so that is tried first.
        let mut next = 0;
        while low < high {
            match is_before(self, nth(next)) {
                Ok(true) | Err(Error::Trimmed) => low = next + 1,
                Ok(false) => high = next,
                Err(error) => return Err(error),
            }
            next = low + (high - low) / 2;
        }
        Ok(nth(low).min(self.end))
    }

    /// The first message whose time is at or after `time_ms`, or the end if there is none. The times that `time_of`
    /// gives must not fall along the queue.
    pub fn offset_at_time(
        &mut self,
        time_ms: i64,
        time_of: impl Fn(&MessageRecord) -> i64,
    ) -> Result<Offset> {
        let last = self.end.0.checked_sub(1).and_then(|last| self.message(Offset(last)).ok());
        if last.is_some_and(|last| time_of(&last) < time_ms) {
            return Ok(self.end);
        }
        self.partition_point(|queue, offset| Ok(time_of(&queue.message(offset)?) < time_ms))
    }

    /// The first message written at or after `position`, or the end. A damaged entry counts as being after it.
    pub fn offset_at_position(&mut self, position: Position) -> Offset {
        let is_before = |queue: &mut Self, offset| match queue.entry(offset) {
            Err(Error::IndexDamaged { .. }) => Ok(false),
            entry => Ok(entry?.position < position),
        };
        self.partition_point(is_before).unwrap_or_default()
    }
}

/// An amount of log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub messages: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for Extent {
    fn add_assign(&mut self, other: Self) {
        (self.messages, self.bytes) = (self.messages + other.messages, self.bytes + other.bytes);
    }
}

impl std::ops::Sub for Extent {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            messages: self.messages.saturating_sub(other.messages),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }
}

impl std::iter::Sum for Extent {
    fn sum<I: Iterator<Item = Self>>(extents: I) -> Self {
        let mut sum = Self::default();
        extents.for_each(|extent| sum += extent);
        sum
    }
}
