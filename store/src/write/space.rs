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
use crate::snapshot::replay::StateMachine;
use crate::write::writer::Writer;

const MAX_SPARE_BYTES: u64 = 64 << 20;
/// How often a store that is short looks for room again.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Whether there is room for new data.
#[derive(Clone, Copy, Default)]
pub(crate) enum FreeSpace {
    /// The spare has yet to be made, or making it failed for a reason other than a full disk.
    #[default]
    Unchecked,
    Enough,
    /// The disk was full when it was last checked, at this time.
    Short {
        checked_at: Instant,
    },
}

impl Options {
    fn spare_bytes(&self) -> u64 {
        self.segment_bytes
            .min(MAX_SPARE_BYTES)
            .next_multiple_of(SEGMENT_GRAIN_BYTES)
    }

    pub(crate) fn disk_space(&self) -> Result<DiskSpace> {
        self.disk
            .space(&self.dir)
            .map_err(while_trying("measure", &self.dir))
    }

    /// Data may take another segment only if that leaves room to trim one that is all survivors, and some for the
    /// indexes and the checkpoint.
    fn check_room_for(&self, segment_bytes: u64) -> Result<()> {
        let needed_bytes = segment_bytes + self.segment_bytes + self.spare_bytes();
        if self.disk_space()?.available_bytes >= needed_bytes {
            Ok(())
        } else {
            Err(self.disk_full())
        }
    }

    fn disk_full(&self) -> Error {
        Error::DiskFull {
            dir: self.dir.clone(),
        }
    }
}

impl<M: StateMachine> Writer<M> {
    /// Makes this job one that adds data: it is refused while space is short, and never takes the spare.
    pub fn require_room(&mut self) -> Result<()> {
        self.adds_data = true;
        let is_short = self.is_short_of_space()?;
        if is_short {
            Err(self.options.disk_full())
        } else {
            Ok(())
        }
    }

    /// Whether new data is being refused for lack of space. While it is, a call looks for room again, at most every
    /// 100 ms, and ends the refusal if there is some.
    pub fn is_short_of_space(&mut self) -> Result<bool> {
        let checked = match self.free_space {
            FreeSpace::Enough => return Ok(false),
            FreeSpace::Short { checked_at } if checked_at.elapsed() < RECHECK_INTERVAL => {
                return Ok(true);
            }
            FreeSpace::Short { .. } => self
                .make_spare()
                .and_then(|()| self.options.check_room_for(self.options.segment_bytes)),
            FreeSpace::Unchecked => self.make_spare(),
        };
        match self.note_shortage(checked) {
            Ok(()) => {
                self.free_space = FreeSpace::Enough;
                Ok(false)
            }
            Err(Error::DiskFull { .. }) => Ok(true),
            Err(error) => {
                self.free_space = FreeSpace::Unchecked;
                Err(error)
            }
        }
    }

    /// About how much can still be appended by writes that add no data, the spare included.
    pub fn room_bytes(&self) -> Result<u64> {
        let segments = self.options.disk_space()?.available_bytes / self.options.segment_bytes;
        let allocated_bytes =
            (self.tail.segment_end() - self.tail.end) + self.tail.dir.spare_bytes();
        Ok(allocated_bytes + segments * self.options.segment_bytes)
    }

    fn make_spare(&self) -> Result<()> {
        self.tail.dir.make_spare(self.options.spare_bytes())
    }

    /// Passes an outcome on. If it shows that the disk is full, new data is refused from now on, and the error becomes
    /// [`Error::DiskFull`].
    pub(crate) fn note_shortage<T>(&mut self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if error.is_disk_full() => {
                self.free_space = FreeSpace::Short {
                    checked_at: Instant::now(),
                };
                Err(self.options.disk_full())
            }
            other => other,
        }
    }

    /// Makes the segment that will follow the present one, with room for a unit. On a full disk, a job that adds no
    /// data falls back on the spare.
    pub(crate) fn make_next_for(&mut self, unit_bytes: usize) -> Result<OpenSegment> {
        let len_bytes = self.tail.segment_bytes_for(unit_bytes);
        let spare_bytes = self.options.spare_bytes();
        let room = if self.adds_data {
            self.options.check_room_for(len_bytes)
        } else {
            Ok(())
        };
        let made = room.and_then(|()| self.tail.make_next(len_bytes, Blocks::Fresh));
        match self.note_shortage(made) {
            Err(Error::DiskFull { .. })
                if !self.adds_data && (unit_bytes as u64) < spare_bytes / 2 =>
            {
                let made = self.tail.make_next(spare_bytes, Blocks::Spare);
                self.note_shortage(made)
            }
            made => made,
        }
    }
}
