//! Checks for numbers that no sound writer puts in a log. A checksum cannot catch them, and acting on one would delete
//! the segment that is being written, or index without end.
//!
//! A message takes up room in the log, so no offset is ever as high as the position that the log has reached.

use crate::format::Contents;
use crate::ids::Position;
use crate::snapshot::Item;

impl Contents<'_> {
    /// Whether these contents can be what the record at `position` holds.
    pub(crate) fn is_within(&self, position: Position) -> bool {
        match self {
            Self::Message(message, _) => message.offset.0 < position.0,
            Self::Trim(item) => Item::decode(item)
                .ok()
                .is_none_or(|item| item.is_within(position)),
            _ => true,
        }
    }
}

impl Item<'_> {
    /// Whether this item can be part of the snapshot of a log that ends at `log_end`.
    pub(crate) fn is_within(&self, log_end: Position) -> bool {
        match self {
            Self::Start { start, .. } => *start <= log_end,
            Self::Queue { first, end, .. } => first.max(end).0 <= log_end.0,
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::bare_writer::{Stateless, open};
    use crate::format::{Kind, MessageHeader};
    use crate::log::commitlog::LogHead;
    use crate::snapshot::Item;
    use crate::snapshot::checkpoint::PendingCheckpoint;
    use crate::*;

    const FAR: u64 = 1 << 20;

    /// One unit with right checksums, for the end of the writer's log.
    fn forge(writer: &Writer<Stateless>, build: impl FnOnce(&mut Unit<'_>)) -> LogChunk {
        let mut bytes = Vec::new();
        let mut unit = Unit::begin(&mut bytes, &writer.tail, &writer.derived.indexer, 0);
        build(&mut unit);
        unit.finish(Position(0));
        LogChunk {
            start: writer.end(),
            bytes: bytes.into(),
            next_segment_bytes: None,
        }
    }

    fn message_at(unit: &mut Unit<'_>, offset: u64) {
        let message = MessageHeader {
            queue: QueueKey::default(),
            offset: Offset(offset),
            store_time_ms: 0,
            tag_hash: 0,
        };
        unit.record(Kind::Message(message), |_| ());
    }

    #[test]
    fn a_record_that_points_beyond_the_log_is_neither_copied_nor_replayed() {
        let trim = |unit: &mut Unit<'_>, item: Item<'_>| {
            _ = unit.record(Kind::Trim, |log| item.encode(log))
        };
        let forgeries: [&dyn Fn(&mut Unit<'_>); 3] = [
            &|unit| message_at(unit, u64::MAX),
            &|unit| {
                trim(
                    unit,
                    Item::Start {
                        start: Position(FAR),
                        last_store_time_ms: 0,
                    },
                )
            },
            &|unit| {
                trim(
                    unit,
                    Item::Queue {
                        key: QueueKey::default(),
                        first: Offset(0),
                        end: Offset(FAR),
                    },
                )
            },
        ];
        for forgery in forgeries {
            let dir = tempfile::tempdir().unwrap();
            let mut writer = open(&dir).unwrap();
            let chunk = forge(&writer, forgery);
            assert!(matches!(writer.append_copy(&chunk), Err(Error::BadCopy(_))));
            writer.tail.append(&chunk.bytes).unwrap();
            drop(writer);
            assert!(matches!(open(&dir), Err(Error::UnknownRecord { .. })));
        }
    }

    #[test]
    fn a_chunk_does_not_reserve_more_of_an_index_than_it_can_fill() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = open(&dir).unwrap();
        writer
            .append(0, |unit, _| unit.event(|log| log.extend([0; 2000])))
            .unwrap();
        let chunk = forge(&writer, |unit| {
            message_at(unit, 0);
            message_at(unit, 1000);
        });
        assert!(matches!(writer.append_copy(&chunk), Err(Error::BadCopy(_))));
    }

    #[test]
    fn a_checkpoint_that_starts_the_log_beyond_its_end_is_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = open(&dir).unwrap();
        writer.append(0, |_, _| ()).unwrap();
        let mut checkpoint = PendingCheckpoint::take(&mut writer.derived).unwrap();
        checkpoint.snapshot.head = Arc::new(LogHead {
            start: Position(FAR),
            moved: Vec::new(),
        });
        checkpoint
            .publish(&RealDisk, dir.path(), writer.tail.log.store_id)
            .unwrap();
        drop(writer);
        assert_eq!(open(&dir).unwrap().tail.log.head().start, Position(0));
    }
}
