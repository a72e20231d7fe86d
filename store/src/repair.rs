//! Checking a stopped broker's CommitLog from end to end, and cutting it at the first damage.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::checkpoint::Checkpoint;
use crate::error::while_trying;
use crate::recovery::{LogEnd, check_end, cut, remove_checkpoint, walk};
use crate::segment::{LogDir, SegmentFile};
use crate::watermark::Watermark;
use crate::{Disk, Error, Position, RealDisk, Result};

/// What a check of the whole log found.
#[derive(Debug)]
pub struct Findings {
    /// The log is intact up to here.
    pub intact_end: Position,
    pub damage: Option<Error>,
    /// The files that a repair would cut short or remove.
    pub affected: Vec<PathBuf>,
    /// Where a repair put copies of those files.
    pub set_aside: Option<PathBuf>,
}

fn examine(dir: &LogDir, data_dir: &Path) -> Result<(Findings, Vec<SegmentFile>, Option<LogEnd>)> {
    let (segments, mut damage) = dir.segments_until_problem()?;
    let mut end = None;
    if let Some(first) = segments.first() {
        let walked = *end.insert(walk(&segments, first.header.first_unit(), |_, _, _| Ok(()))?);
        let checkpointed_unit = Checkpoint::open(data_dir, first.header.store_id).ok().map(|c| c.last_unit);
        match check_end(dir, &segments, walked, checkpointed_unit, Watermark::read(data_dir)) {
            Err(found @ Error::Damaged { .. }) if damage.is_none() || !walked.is_dangling_seal => {
                damage = Some(found)
            }
            Err(Error::Damaged { .. }) | Ok(()) => {}
            Err(other) => return Err(other),
        }
    }
    let first_affected = end.map_or(Position(0), |end| segments[end.segment].header.base);
    let bases = dir.bases()?.into_iter().filter(|base| damage.is_some() && *base >= first_affected);
    let affected = bases.map(|base| dir.segment_path(base)).collect();
    let intact_end = end.map_or(Position(0), |end| end.position);
    Ok((Findings { intact_end, damage, affected, set_aside: None }, segments, end))
}

/// Checks every unit, and changes nothing. A torn tail is not damage.
pub fn verify(data_dir: &Path) -> Result<Findings> {
    Ok(examine(&LogDir::lock(data_dir)?, data_dir)?.0)
}

/// Drops everything from the first damage on, after copying the files that it changes to a new
/// folder in `data_dir`.
pub fn repair(data_dir: &Path) -> Result<Findings> {
    let dir = LogDir::lock(data_dir)?;
    let (mut findings, segments, end) = examine(&dir, data_dir)?;
    if findings.damage.is_none() {
        return Ok(findings);
    }
    let aside = data_dir.join(format!("set-aside-{}", uuid::Uuid::now_v7().simple()));
    let copy = || {
        fs::create_dir(&aside)?;
        for path in &findings.affected {
            let copy = aside.join(path.file_name().unwrap_or_default());
            fs::copy(path, &copy)?;
            File::open(copy)?.sync_all()?;
        }
        RealDisk.sync_dir(&aside).and_then(|()| RealDisk.sync_dir(data_dir))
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
