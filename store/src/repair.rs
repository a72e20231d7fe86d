//! Checking a stopped broker's CommitLog from end to end, and cutting it at the first damage.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::aside::{PREFACE_NAME, head};
use crate::checkpoint::Checkpoint;
use crate::error::while_trying;
use crate::format::{Contents, Record, Salt, UNIT_ALIGNMENT, UnitHeader};
use crate::image::Item;
use crate::recovery::{LogEnd, check_end, cut, map, remove_checkpoint, walk, written_ranges};
use crate::segment::{DIR_NAME, LogDir, SegmentFile};
use crate::watermark::Watermark;
use crate::{Disk, Error, Logged, Position, RealDisk, Result};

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

fn examine(dir: &LogDir, data_dir: &Path) -> Result<(Findings, Vec<SegmentFile>, Option<LogEnd>)> {
    let (segments, mut damage) = dir.segments_until_problem()?;
    let (mut end, mut intact_messages) = (None, 0);
    let log_start = dir.bases()?.first().copied().unwrap_or_default();
    if let Some(first) = segments.first() {
        let (mut begun, mut trimmed_to) = (Position(0), Position(0));
        let note_trims = |header: UnitHeader, position, bytes: &[u8]| {
            for record in header.records(position, bytes) {
                intact_messages += u64::from(is_message(record, log_start));
                if let Some(Contents::Trim(item)) = record.contents() {
                    match Item::decode(item) {
                        Ok(Item::Start { start, .. }) => begun = start,
                        Ok(Item::End) => trimmed_to = trimmed_to.max(begun),
                        _ => {}
                    }
                }
            }
            Ok(())
        };
        let walked = walk(&segments, first.header.first_unit(), note_trims)?;
        let checkpointed_unit = Checkpoint::open(data_dir, first.header.store_id).ok().map(|c| c.last_unit);
        match check_end(dir, &segments, walked, checkpointed_unit, Watermark::read(data_dir)) {
            Err(found @ Error::Damaged { .. }) if damage.is_none() || !walked.is_dangling_seal => {
                damage = Some(found)
            }
            Err(Error::Damaged { .. }) | Ok(()) => {}
            Err(other) => return Err(other),
        }
        // Without the trim that accounts for the log's start, none of it can be understood.
        if trimmed_to < first.header.base {
            damage.get_or_insert_with(|| dir.missing(trimmed_to));
            intact_messages = 0;
        } else {
            end = Some(walked);
        }
    }
    let first_affected = end.map_or(Position(0), |end| segments[end.segment].header.base);
    let bases = dir.bases()?.into_iter().filter(|base| damage.is_some() && *base >= first_affected);
    let affected = bases.map(|base| dir.segment_path(base)).collect();
    let intact_end = end.map_or(Position(0), |end| end.position);
    let mut dropped_messages = 0;
    for segment in dir
        .readable_segments()?
        .iter()
        .filter(|segment| damage.is_some() && segment.header.end() > intact_end)
    {
        salvage(segment, intact_end, |record| {
            dropped_messages += u64::from(is_message(record, log_start));
            Ok(())
        })?;
    }
    Ok((
        Findings { intact_end, intact_messages, damage, affected, dropped_messages, set_aside: None },
        segments,
        end,
    ))
}

/// Visits the records of a segment's intact units from `position` on, whatever lies between those.
pub(crate) fn salvage(
    segment: &SegmentFile,
    position: Position,
    mut visit: impl FnMut(Record<'_>) -> Result<()>,
) -> Result<()> {
    let (header, mut position) = (segment.header, position.max(segment.header.first_unit()));
    let written_bytes =
        written_ranges(segment, &segment.open()?, position)?.last().map_or(0, |last| last.end);
    let (bytes, salt) = (map(segment)?, Salt::of(header.store_id));
    while position - header.base < written_bytes as u64 {
        let rest = bytes.get((position - header.base) as usize..).unwrap_or(&[]);
        let unit = UnitHeader::decode_whole(salt, position, rest);
        unit.into_iter().flat_map(|unit| unit.records(position, rest)).try_for_each(&mut visit)?;
        position = position + unit.map_or(UNIT_ALIGNMENT, |unit| unit.unit_bytes()) as u64;
    }
    Ok(())
}

/// The copy that a trim makes counts only once the original is gone.
fn is_message(record: Record<'_>, log_start: Position) -> bool {
    matches!(record.logged(), Some((first, Logged::Message { .. })) if first == record.position || first < log_start)
}

/// Checks every unit, and changes nothing. A torn tail is not damage.
pub fn verify(data_dir: &Path) -> Result<Findings> {
    Ok(examine(&LogDir::lock(data_dir)?, data_dir)?.0)
}

/// Drops everything from the first damage on, after copying the files that it changes to a new folder in `data_dir`.
/// [`dump`](crate::dump) reads that, beginning with the events of `preface`.
pub fn repair(data_dir: &Path, preface: &[Vec<u8>]) -> Result<Findings> {
    let dir = LogDir::lock(data_dir)?;
    let (mut findings, segments, end) = examine(&dir, data_dir)?;
    if findings.damage.is_none() {
        return Ok(findings);
    }
    let aside = data_dir.join(format!("set-aside-{}", uuid::Uuid::now_v7().simple()));
    let copy = || {
        let copies = aside.join(DIR_NAME);
        fs::create_dir_all(&copies)?;
        let preface_path = aside.join(PREFACE_NAME);
        fs::write(&preface_path, head(uuid::Uuid::nil(), preface))?;
        File::open(preface_path)?.sync_all()?;
        for path in &findings.affected {
            let copy = copies.join(path.file_name().unwrap_or_default());
            fs::copy(path, &copy)?;
            File::open(copy)?.sync_all()?;
        }
        [&copies, &aside, data_dir].into_iter().try_for_each(|dir| RealDisk.sync_dir(dir))
    };
    copy().map_err(while_trying("set the damaged files aside in", &aside))?;
    remove_checkpoint(&RealDisk, data_dir)?;
    Watermark::remove(&RealDisk, data_dir)?;
    match end {
        Some(end) => cut(&dir, &RealDisk, &segments, end)?,
        None => findings
            .affected
            .iter()
            .try_for_each(fs::remove_file)
            .map_err(while_trying("empty", &dir.path))?,
    }
    findings.set_aside = Some(aside);
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Kind;
    use crate::{Options, adopt, bare_writer};

    #[test]
    fn a_trim_that_a_start_passes_over_is_no_damage() {
        let (dir, base) = (tempfile::tempdir().unwrap(), Position(64 << 10));
        drop(bare_writer::open(&dir).unwrap());
        adopt(&Options::new(dir.path()), uuid::Uuid::nil(), base..base + base.0, &[]).unwrap();
        let mut writer = bare_writer::open(&dir).unwrap();
        for start in [base, Position(0)] {
            for item in [Item::Start { start, last_store_time_ms: 0 }, Item::End] {
                writer.append(0, |unit, _| unit.record(Kind::Trim, |log| item.encode(log))).unwrap();
            }
        }
        drop(writer);
        assert!(verify(dir.path()).unwrap().damage.is_none());
    }
}
