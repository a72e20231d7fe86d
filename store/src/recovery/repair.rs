//! Checking a stopped broker's CommitLog from end to end, and cutting it at the first damage.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use uuid::Uuid;

use crate::disk::{Disk, OpenMode, RealDisk};
use crate::error::{Error, Result, while_trying};
use crate::format::{Contents, Logged, Record};
use crate::ids::Position;
use crate::log::scan::{LogEnd, cut, salvage, walk};
use crate::log::segment::{DIR_NAME, LogDir, SegmentFile};
use crate::log::watermark::Watermark;
use crate::recovery::check_end;
use crate::recovery::dump::{PREFACE_NAME, encode_preface};
use crate::snapshot::Item;
use crate::snapshot::checkpoint::{Checkpoint, remove_checkpoint};

/// What a check of the whole log found.
#[derive(Debug)]
pub struct Findings {
    /// The log is intact up to here. At 0, a repair keeps nothing: no state can be made of what precedes the damage.
    pub intact_end: Position,
    pub intact_messages: u64,
    pub damage: Option<Error>,
    /// How many messages can still be read beyond the damage. A repair drops them too.
    pub dropped_messages: u64,
    /// The files that a repair would cut short or remove.
    pub affected: Vec<PathBuf>,
    /// Where a repair put copies of those files.
    pub set_aside: Option<PathBuf>,
}

/// The outcome of [`examine`].
struct Examination {
    findings: Findings,
    /// The run of sound segments from the first on.
    segments: Vec<SegmentFile>,
    /// Where a repair cuts the log. `None` if it can keep nothing.
    end: Option<LogEnd>,
}

/// What a walk over the intact units has seen.
#[derive(Default)]
struct Tally {
    messages: u64,
    /// Where the latest trim, whole or not, starts the log.
    last_trim_start: Position,
    /// The furthest that a whole trim starts the log.
    trimmed_to: Position,
}

impl Tally {
    fn add(&mut self, record: Record<'_>, log_start: Position) {
        self.messages += u64::from(is_message(record, log_start));
        if let Some(Contents::Trim(item)) = record.contents() {
            match Item::decode(item) {
                Ok(Item::Start { start, .. }) => self.last_trim_start = start,
                Ok(Item::End) => self.trimmed_to = self.trimmed_to.max(self.last_trim_start),
                _ => {}
            }
        }
    }
}

/// Reads the whole log, and judges it by the same rules as a start does.
fn examine(disk: &dyn Disk, dir: &LogDir, data_dir: &Path) -> Result<Examination> {
    let (segments, mut damage) = dir.segments_until_problem()?;
    let log_start = dir.bases()?.first().copied().unwrap_or_default();
    let mut end = None;
    let mut intact_messages = 0;
    if let Some(first) = segments.first() {
        let mut tally = Tally::default();
        let walked = walk(
            &segments,
            first.header.first_unit(),
            |header, position, bytes| {
                for record in header.records(position, bytes) {
                    tally.add(record, log_start);
                }
                Ok(())
            },
        )?;
        let checkpoint = Checkpoint::open(disk, data_dir, first.header.store_id).ok();
        let checkpointed_unit = checkpoint.map(|checkpoint| checkpoint.last_unit);
        match check_end(
            dir,
            &segments,
            walked,
            checkpointed_unit,
            Watermark::read(disk, data_dir),
        ) {
            Ok(()) => {}
            // The seal dangles because the next segment is unsound, and `damage` already says how.
            Err(Error::Damaged { .. }) if damage.is_some() && walked.is_dangling_seal => {}
            Err(found @ Error::Damaged { .. }) => damage = Some(found),
            Err(other) => return Err(other),
        }
        if tally.trimmed_to >= first.header.base {
            end = Some(walked);
            intact_messages = tally.messages;
        } else if damage.is_none() {
            // Without the trim that accounts for the log's start, none of the log can be understood.
            damage = Some(dir.missing(tally.trimmed_to));
        }
    }

    let intact_end = end.map_or(Position(0), |end| end.position);
    let readable = dir.readable_segments()?;
    let mut affected = Vec::new();
    let mut dropped_messages = 0;
    if damage.is_some() {
        let first_affected = end.map_or(Position(0), |end| segments[end.segment].header.base);
        let bases = dir
            .bases()?
            .into_iter()
            .filter(|base| *base >= first_affected);
        affected.extend(bases.map(|base| dir.segment_path(base)));
        for segment in readable
            .iter()
            .filter(|segment| segment.header.end() > intact_end)
        {
            salvage(segment, intact_end, |record| {
                dropped_messages += u64::from(is_message(record, log_start));
                Ok(())
            })?;
        }
    }
    let findings = Findings {
        intact_end,
        intact_messages,
        damage,
        affected,
        dropped_messages,
        set_aside: None,
    };
    Ok(Examination {
        findings,
        segments,
        end,
    })
}

/// Whether a record counts as a message. The copy that a trim has made of one counts only once the original is deleted.
fn is_message(record: Record<'_>, log_start: Position) -> bool {
    match record.logged() {
        Some((first, Logged::Message { .. })) => first == record.position || first < log_start,
        _ => false,
    }
}

/// Checks every unit, and changes nothing. A torn tail is not damage.
pub fn verify(data_dir: &Path) -> Result<Findings> {
    let disk: Arc<dyn Disk> = Arc::new(RealDisk);
    let dir = LogDir::lock(data_dir, &disk)?;
    Ok(examine(&*disk, &dir, data_dir)?.findings)
}

/// Drops everything from the first damage on, after copying the files that it changes to a new folder in `data_dir`.
/// [`dump`](super::dump::dump) reads that folder, beginning with the events of `preface`.
pub fn repair(data_dir: &Path, preface: &[Vec<u8>]) -> Result<Findings> {
    let disk: Arc<dyn Disk> = Arc::new(RealDisk);
    let dir = LogDir::lock(data_dir, &disk)?;
    let Examination {
        mut findings,
        segments,
        end,
    } = examine(&*disk, &dir, data_dir)?;
    if findings.damage.is_none() {
        return Ok(findings);
    }
    let folder = data_dir.join(format!("set-aside-{}", Uuid::now_v7().simple()));
    back_up(&*disk, &findings.affected, preface, &folder)
        .and_then(|()| disk.sync_dir(data_dir))
        .map_err(while_trying("set the damaged files aside in", &folder))?;
    remove_checkpoint(&*disk, data_dir)?;
    Watermark::remove(&*disk, data_dir)?;
    if let Some(end) = end {
        cut(&dir, &segments, end)?;
    } else {
        for path in &findings.affected {
            disk.remove_file(path)
                .map_err(while_trying("empty", &dir.path))?;
        }
    }
    findings.set_aside = Some(folder);
    Ok(findings)
}

/// Makes `folder`, with a preface and durable copies of some segments, laid out like a data directory.
fn back_up(
    disk: &dyn Disk,
    segments: &[PathBuf],
    preface: &[Vec<u8>],
    folder: &Path,
) -> io::Result<()> {
    let copies = folder.join(DIR_NAME);
    disk.create_dir_all(&copies)?;
    let preface_path = folder.join(PREFACE_NAME);
    let file = disk.open(&preface_path, OpenMode::CreateOrEmpty)?;
    disk.append(&preface_path, &file, &encode_preface(Uuid::nil(), preface))?;
    disk.sync_backup(&preface_path)?;
    for path in segments {
        let copy = copies.join(path.file_name().unwrap_or_default());
        disk.copy(path, &copy)?;
        disk.sync_backup(&copy)?;
    }
    disk.sync_backup(&copies)?;
    disk.sync_backup(folder)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Kind;
    use crate::{Options, adopt, bare_writer};

    #[test]
    fn a_trim_that_a_start_passes_over_is_no_damage() {
        let dir = tempfile::tempdir().unwrap();
        let base = Position(64 << 10);
        drop(bare_writer::open(&dir).unwrap());
        adopt(
            &Options::new(dir.path()),
            Uuid::nil(),
            base..base + base.0,
            &[],
        )
        .unwrap();
        let mut writer = bare_writer::open(&dir).unwrap();
        for start in [base, Position(0)] {
            for item in [
                Item::Start {
                    start,
                    last_store_time_ms: 0,
                },
                Item::End,
            ] {
                writer
                    .append(0, |unit, _| unit.record(Kind::Trim, |log| item.encode(log)))
                    .unwrap();
            }
        }
        drop(writer);
        assert!(verify(dir.path()).unwrap().damage.is_none());
    }
}
