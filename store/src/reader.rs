//! Reading confirmed records. Every record is checked against its checksum before it is returned.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::commitlog::{CommitLog, Segment};
use crate::format::{Contents, Record};
use crate::queue::{Chunk, ConsumeQueue, QueueTable};
use crate::{Error, Offset, Position, QueueKey, Result};

#[derive(Clone, Debug)]
pub struct MessageRecord {
    pub offset: Offset,
    pub store_time_ms: i64,
    /// Points into the map.
    pub payload: Bytes,
}

/// Reads touch mapped pages, which may have to come from the disk. Except for
/// [`end_offset`](Self::end_offset), call these where blocking is allowed.
#[derive(Clone)]
pub struct Reader {
    pub(crate) log: Arc<CommitLog>,
    pub(crate) queues: Arc<QueueTable>,
}

impl Reader {
    /// The offset after a queue's last confirmed message.
    pub fn end_offset(&self, queue: QueueKey) -> Offset {
        self.queues.get(&queue).map_or(Offset(0), |queue| queue.confirmed_end())
    }

    /// How many of a queue's messages, confirmed or not, lie below a position in the log.
    pub fn offset_at_position(&self, queue: QueueKey, position: Position) -> Offset {
        self.queue(queue).map_or(Offset(0), |reader| reader.queue.offset_at_position(position))
    }

    /// Whether any queue has a message, confirmed or not.
    pub fn has_messages(&self) -> bool {
        self.queues.iter().any(|queue| queue.indexed_end() > Offset(0))
    }

    /// `None` for a queue that never had a message, or has been removed.
    pub fn queue(&self, key: QueueKey) -> Option<QueueReader> {
        let queue = Arc::clone(&*self.queues.get(&key)?);
        Some(QueueReader { end: queue.confirmed_end(), queue, chunk: None, log: LogCursor::new(&self.log) })
    }

    /// The payload of the event at `position`.
    pub fn event(&self, position: Position) -> Result<Bytes> {
        let mut cursor = LogCursor::new(&self.log);
        match cursor.read(position)? {
            (bytes, Contents::Event(payload)) => Ok(bytes.slice_ref(payload)),
            (_, Contents::Message(..)) => {
                Err(self.log.segment_at(position).file.damage(position, "an event is missing"))
            }
        }
    }
}

/// Remembers the segment that it read last, since the next read is most often in it too.
struct LogCursor {
    log: Arc<CommitLog>,
    segment: Option<(Arc<Segment>, Bytes)>,
}

impl LogCursor {
    fn new(log: &Arc<CommitLog>) -> Self {
        Self { log: Arc::clone(log), segment: None }
    }

    fn read(&mut self, position: Position) -> Result<(&Bytes, Contents<'_>)> {
        self.segment.take_if(|(segment, _)| {
            !(segment.file.header.base..segment.file.header.end()).contains(&position)
        });
        let (segment, bytes) = &*self.segment.get_or_insert_with(|| {
            let segment = self.log.segment_at(position);
            let bytes = segment.map.filled();
            (segment, bytes)
        });
        let contents = bytes
            .get((position - segment.file.header.base) as usize..)
            .and_then(|rest| Record::at(position, rest))
            .filter(|record| record.is_intact(self.log.salt))
            .and_then(|record| record.contents());
        Ok((bytes, contents.ok_or_else(|| segment.file.damage(position, "a record fails its checksum"))?))
    }
}

/// One queue, as far as it was confirmed when this was made.
pub struct QueueReader {
    queue: Arc<ConsumeQueue>,
    end: Offset,
    chunk: Option<Chunk>,
    log: LogCursor,
}

impl QueueReader {
    pub fn end_offset(&self) -> Offset {
        self.end
    }

    fn entry(&mut self, offset: Offset) -> Result<(Position, u32)> {
        let find = |chunk: &Option<Chunk>| chunk.as_ref().filter(|_| offset < self.end)?.get(offset);
        let entry = find(&self.chunk).or_else(|| {
            self.chunk = self.queue.chunk_of(offset);
            find(&self.chunk)
        });
        // No record is at position 0, so that is an entry that has been wiped.
        let entry = entry.filter(|(position, _)| *position != Position(0));
        entry.ok_or_else(|| Error::IndexDamaged { path: self.queue.path_of(offset) })
    }

    /// Reads only the index.
    pub fn tag_hash(&mut self, offset: Offset) -> Result<u32> {
        Ok(self.entry(offset)?.1)
    }

    /// `offset` must be below [`Self::end_offset`].
    pub fn message(&mut self, offset: Offset) -> Result<MessageRecord> {
        let (position, _) = self.entry(offset)?;
        match self.log.read(position)? {
            (bytes, Contents::Message(slot, payload))
                if slot.queue == self.queue.key() && slot.offset == offset =>
            {
                Ok(MessageRecord {
                    offset,
                    store_time_ms: slot.store_time_ms,
                    payload: bytes.slice_ref(payload),
                })
            }
            _ => Err(Error::IndexDamaged { path: self.queue.path_of(offset) }),
        }
    }

    /// The first message stored at or after `time_ms`, or the end if there is none.
    pub fn offset_at_time(&mut self, time_ms: i64) -> Result<Offset> {
        let Range { mut start, mut end } = Offset(0)..self.end;
        while start < end {
            let middle = start + (end - start) / 2;
            if self.message(middle)?.store_time_ms < time_ms {
                start = middle + 1;
            } else {
                end = middle;
            }
        }
        Ok(start)
    }
}
