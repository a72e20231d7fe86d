//! The end of the CommitLog, where units are added.

use std::sync::Arc;

use crate::error::{Result, while_trying};
use crate::format::{SEGMENT_HEADER_BYTES, SegmentHeader, UNIT_HEADER_BYTES, UnitHeader};
use crate::ids::Position;
use crate::log::commitlog::{CommitLog, OpenSegment};
use crate::log::segment::{Blocks, LogDir};
use crate::options::FlushMode;

/// Segments are whole multiples of this, which no platform's page size exceeds.
pub(crate) const SEGMENT_GRAIN_BYTES: u64 = 64 << 10;

/// Zeros are written ahead only of flushes smaller than this. For larger ones, writing each block twice costs more
/// than it saves.
const SMALL_FLUSH_BYTES: u64 = 128 << 10;
/// Zeros are written for about this many flushes at a time.
const FLUSHES_AHEAD: u64 = 16;
const LEAST_AHEAD_BYTES: u64 = 256 << 10;
pub(crate) static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// The means to append to the log. The writer owns it, which is why nothing else can append.
pub(crate) struct Tail {
    pub dir: Arc<LogDir>,
    pub log: Arc<CommitLog>,
    pub open: OpenSegment,
    /// Where the next unit goes.
    pub end: Position,
    /// How far [`Self::write_ahead`] has written zeros.
    pub zeroed_end: Position,
    pub flush: FlushMode,
    pub new_segment_bytes: u64,
}

/// The header of a segment at `base` with room for a unit of `unit_bytes`.
pub(crate) fn plan_segment(
    store_id: uuid::Uuid,
    base: Position,
    usual_bytes: u64,
    unit_bytes: usize,
) -> SegmentHeader {
    let needed_bytes = (SEGMENT_HEADER_BYTES + unit_bytes + UNIT_HEADER_BYTES) as u64;
    SegmentHeader {
        store_id,
        base,
        len_bytes: usual_bytes
            .max(needed_bytes)
            .next_multiple_of(SEGMENT_GRAIN_BYTES),
    }
}

impl Tail {
    pub(crate) fn segment_end(&self) -> Position {
        self.open.segment.file.header.end()
    }

    /// Whether the segment has room for a unit, and for a seal after it.
    pub(crate) fn fits(&self, unit_bytes: usize) -> bool {
        (unit_bytes + UNIT_HEADER_BYTES) as u64 <= self.segment_end() - self.end
    }

    /// Adds whole units to the end of the log. After an error, any part of them may be in the file, so nothing more may
    /// be appended.
    pub(crate) fn append(&mut self, unit: &[u8]) -> Result<()> {
        let OpenSegment {
            segment,
            file,
            appender,
        } = &mut self.open;
        match self.flush {
            FlushMode::Async => appender.append(unit),
            // Each sync write-protects the mapped pages that it cleans, so with many syncs, writing through
            // the map is mostly page faults.
            FlushMode::Sync => {
                let path = &segment.file.path;
                let at_byte = self.end.distance_from(segment.file.header.base);
                self.log
                    .disk
                    .write_at(path, file, unit, at_byte)
                    .map_err(while_trying("write", path))?;
                appender.advance(unit.len());
            }
        }
        self.end = self.end + unit.len() as u64;
        Ok(())
    }

    /// While flushes are small, keeps zeros written just beyond the end. A sync of blocks that were never written must
    /// also store the file's metadata, which can double its time; this way few syncs do.
    pub(crate) fn write_ahead(&mut self, flush_bytes: u64) -> Result<()> {
        let is_worthwhile =
            self.flush == FlushMode::Sync && (1..SMALL_FLUSH_BYTES).contains(&flush_bytes);
        if !is_worthwhile || self.zeroed_end >= self.end + 2 * flush_bytes {
            return Ok(());
        }
        let path = &self.open.segment.file.path;
        let base = self.open.segment.file.header.base;
        let block_bytes = ZEROS.len() as u64;
        let mut at_byte = self.end.max(self.zeroed_end).distance_from(base);
        let ahead_bytes = (FLUSHES_AHEAD * flush_bytes).max(LEAST_AHEAD_BYTES);
        let goal_byte = (at_byte + ahead_bytes).min(self.segment_end().distance_from(base));
        while at_byte < goal_byte {
            let zeros = &ZEROS[(at_byte % block_bytes) as usize..];
            self.log
                .disk
                .write_at(path, &self.open.file, zeros, at_byte)
                .map_err(while_trying("write", path))?;
            at_byte += zeros.len() as u64;
        }
        self.zeroed_end = base + at_byte;
        Ok(())
    }

    /// The size of a new segment that has room for a unit.
    pub(crate) fn segment_bytes_for(&self, unit_bytes: usize) -> u64 {
        plan_segment(
            self.log.store_id,
            self.segment_end(),
            self.new_segment_bytes,
            unit_bytes,
        )
        .len_bytes
    }

    /// Makes the segment that will follow this one. If that fails, nothing has changed. The segment is made before the
    /// seal is written, so recovery knows that a seal with nothing after it is damage.
    pub(crate) fn make_next(&self, len_bytes: u64, blocks: Blocks) -> Result<OpenSegment> {
        let header = SegmentHeader {
            store_id: self.log.store_id,
            base: self.segment_end(),
            len_bytes,
        };
        let (segment, file) = self.dir.create(header, blocks)?;
        self.log.add_last(segment, file, header.first_unit())
    }

    pub(crate) fn seal(&mut self, flushed: Position) -> Result<()> {
        let seal = UnitHeader {
            is_seal: true,
            records_bytes: 0,
            records_checksum: 0,
            flushed,
        };
        self.append(&seal.encode(self.log.salt, self.end))
    }

    /// Makes `next` the segment that is appended to. The present segment must be sealed.
    pub(crate) fn move_to(&mut self, next: OpenSegment) {
        self.open.segment.map.set_read_ahead(true);
        self.end = next.segment.file.header.first_unit();
        self.open = next;
        self.advise();
    }

    /// Sets read-ahead for the open segment. Only appends through the map gain from it.
    pub(crate) fn advise(&self) {
        self.open
            .segment
            .map
            .set_read_ahead(self.flush == FlushMode::Async);
    }
}
