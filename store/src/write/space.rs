//! Running short of disk, whoever fills it.
//!
//! The store holds a spare segment that is allocated and unused. When no other can be made, writes that add data are
//! refused, and the rest have what is left of the present segment and then the spare. So consumers can go on
//! acknowledging, and a trim can free what they are done with.

use std::time::{Duration, Instant};

use crate::disk::DiskSpace;
use crate::error::{Error, Result, while_trying};
use crate::log::commitlog::OpenSegment;
use crate::log::segment::Blocks;
use crate::log::tail::SEGMENT_GRAIN_BYTES;
use crate::options::Options;
use crate::snapshot::replay::Machine;
use crate::write::writer::Writer;

const MAX_SPARE_BYTES: u64 = 64 << 20;
/// How often a store that is short looks for room again.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Whether there is room for new data.
#[derive(Clone, Copy, Default)]
pub(crate) enum FreeSpace {
    /// There may be no spare.
    #[default]
    Unchecked,
    Enough,
    ShortSince(Instant),
}

impl Options {
    fn spare_bytes(&self) -> u64 {
        self.segment_bytes.min(MAX_SPARE_BYTES).next_multiple_of(SEGMENT_GRAIN_BYTES)
    }

    pub(crate) fn disk_space(&self) -> Result<DiskSpace> {
        self.disk.space(&self.dir).map_err(while_trying("measure", &self.dir))
    }

    /// Data may take another segment only if that leaves room to trim one that is all survivors, and some for the
    /// indexes and the checkpoint.
    fn check_room_for(&self, segment_bytes: u64) -> Result<()> {
        let needed_bytes = segment_bytes + self.segment_bytes + self.spare_bytes();
        if self.disk_space()?.available_bytes >= needed_bytes { Ok(()) } else { Err(self.disk_full()) }
    }

    fn disk_full(&self) -> Error {
        Error::DiskFull { dir: self.dir.clone() }
    }
}

impl<M: Machine> Writer<M> {
    /// Makes this job one that adds data: it is refused while space is short, and never takes the spare.
    pub fn require_room(&mut self) -> Result<()> {
        self.adds_data = true;
        if self.is_short()? { Err(self.options.disk_full()) } else { Ok(()) }
    }

    /// Whether new data is being refused. If there is room again, this ends that.
    pub fn is_short(&mut self) -> Result<bool> {
        let room = match self.room {
            FreeSpace::Enough => return Ok(false),
            FreeSpace::ShortSince(checked) if checked.elapsed() < RECHECK_INTERVAL => return Ok(true),
            FreeSpace::ShortSince(_) => {
                self.make_spare().and_then(|()| self.options.check_room_for(self.options.segment_bytes))
            }
            FreeSpace::Unchecked => self.make_spare(),
        };
        self.room = FreeSpace::Enough;
        match self.note_shortage(room) {
            Err(Error::DiskFull { .. }) => Ok(true),
            other => other.map(|()| false).inspect_err(|_| self.room = FreeSpace::Unchecked),
        }
    }

    /// About how much can still be appended by writes that add no data, the spare included.
    pub fn room_bytes(&self) -> Result<u64> {
        let segments = self.options.disk_space()?.available_bytes / self.options.segment_bytes;
        let made = (self.tail.segment_end() - self.tail.end) + self.tail.dir.spare_bytes();
        Ok(made + segments * self.options.segment_bytes)
    }

    fn make_spare(&self) -> Result<()> {
        self.tail.dir.make_spare(self.options.spare_bytes())
    }

    /// Passes an outcome on, having noted if it shows that the disk is full.
    pub(crate) fn note_shortage<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            if !error.is_disk_full() {
                return error;
            }
            self.room = FreeSpace::ShortSince(Instant::now());
            self.options.disk_full()
        })
    }

    /// Makes the segment that will follow the present one, with room for a unit.
    pub(crate) fn make_next_for(&mut self, unit_bytes: usize) -> Result<OpenSegment> {
        let (len_bytes, spare_bytes) = (self.tail.segment_bytes_for(unit_bytes), self.options.spare_bytes());
        let room = if self.adds_data { self.options.check_room_for(len_bytes) } else { Ok(()) };
        let made = room.and_then(|()| self.tail.make_next(len_bytes, Blocks::Fresh));
        match self.note_shortage(made) {
            Err(Error::DiskFull { .. }) if !self.adds_data && (unit_bytes as u64) < spare_bytes / 2 => {
                let made = self.tail.make_next(spare_bytes, Blocks::Spare);
                self.note_shortage(made)
            }
            made => made,
        }
    }
}
