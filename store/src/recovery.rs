//! Opening a store, whatever state it was left in.
//!
//! | What is found | What is done |
//! |---|---|
//! | No checkpoint, a bad one, or index files missing | Replay the whole log |
//! | A unit that is not intact, with no sign that it was ever flushed | A torn tail: cut there |
//! | The same, but a later unit or the checkpoint says that it was flushed | Damage: refuse to start |
//! | A `watermark` | It says what was flushed, in place of the units |
//! | A segment after one with no seal | The roll did not finish, so it is part of the tail |
//! | A seal with no segment after it, or a segment missing | Damage |
//! | The first segment is not at 0 | Events count from the trim that accounts for that. With none, damage, unless the log is `partial` |
//!
//! Pages reach the disk in any order, so intact units may lie beyond a cut. They are cleared, or they
//! would come back once the log had grown up to them.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{SeekFrom, seek};
use uuid::Uuid;

use crate::checkpoint::{self, Checkpoint};
use crate::commitlog::CommitLog;
use crate::error::while_trying;
use crate::format::{Salt, UNIT_ALIGNMENT, UnitHeader};
use crate::mapping::map_read_only;
use crate::replay::Derived;
use crate::segment::{LogDir, SegmentFile};
use crate::tail::{Tail, ZEROS, plan_segment};
use crate::watermark::Watermark;
use crate::{Disk, Indexer, Machine, Options, Position, Result, partial};

const COPY_BYTES: usize = ZEROS.len();

/// Where a run of intact units stops.
#[derive(Clone, Copy)]
pub(crate) struct LogEnd {
    /// An index into the segments.
    pub segment: usize,
    pub position: Position,
    /// The highest flushed position that those units noted.
    pub flushed: Position,
    /// The unit there is a seal, and the segment that should follow it is missing.
    pub is_dangling_seal: bool,
}

pub(crate) fn recover<M: Machine>(options: &Options) -> Result<(Tail, Derived<M>)> {
    let disk = &*options.disk;
    let dir = LogDir::create_and_lock(&options.dir, disk)?;
    let mut segments = dir.segments()?;
    if segments.is_empty() {
        segments
            .push(dir.create(disk, plan_segment(Uuid::new_v4(), Position(0), options.segment_bytes, 0))?.0);
    }
    let store_id = segments[0].header.store_id;

    let checkpoint = Checkpoint::open(&options.dir, store_id).inspect_err(ignore_checkpoint).ok();
    let (mut derived, start) = starting_point(options, &segments, checkpoint.as_ref())?;
    let end = walk(&segments, start, |header, position, bytes| derived.apply(header, position, bytes))?;
    let watermark = Watermark::read(&options.dir);
    check_end(&dir, &segments, end, checkpoint.map(|checkpoint| checkpoint.last_unit), watermark)?;
    if derived.is_headless() && !partial::is_marked(options) {
        return Err(dir.missing(derived.head.read().start));
    }
    derived.indexer.sweep()?;

    cut(&dir, disk, &segments, end)?;
    segments.truncate(end.segment + 1);
    let known_durable = watermark.unwrap_or(end.flushed).max(start);
    segments.iter().try_for_each(|segment| rewrite(disk, segment, known_durable..end.position))?;
    Watermark::remove(disk, &options.dir)?;

    let log = Arc::new(CommitLog::new(store_id, Arc::clone(&options.disk), Arc::clone(&derived.head)));
    let last = segments.remove(end.segment);
    segments.into_iter().try_for_each(|segment| log.add_sealed(segment))?;
    let file = last.open()?;
    let open = log.add_last(last, file, end.position)?;
    Ok((
        Tail {
            dir: Arc::new(dir),
            log,
            open,
            end: end.position,
            zeroed_end: end.position,
            flush: options.flush,
            new_segment_bytes: options.segment_bytes,
        },
        derived,
    ))
}

fn ignore_checkpoint(cause: &io::Error) {
    if cause.kind() != io::ErrorKind::NotFound {
        tracing::warn!("rebuilding from the CommitLog, because the checkpoint cannot be used: {cause}");
    }
}

/// The state to replay onto, and the position to replay from.
fn starting_point<M: Machine>(
    options: &Options,
    segments: &[SegmentFile],
    checkpoint: Option<&Checkpoint>,
) -> Result<(Derived<M>, Position)> {
    let empty = || {
        Indexer::new(&options.dir, Arc::clone(&options.disk))
            .map(|indexer| Derived::new(indexer, segments[0].header.base))
    };
    if let Some(checkpoint) = checkpoint {
        let position = checkpoint.last_unit;
        let segment = &segments[segment_index(segments, position)];
        let map = map(segment)?;
        let bytes = map.get((position - segment.header.base) as usize..).unwrap_or(&[]);
        // If the log does not have that unit, a full replay will find where it falls short.
        if let Some(header) = UnitHeader::decode_whole(Salt::of(segment.header.store_id), position, bytes) {
            let end = position + header.unit_bytes() as u64;
            match checkpoint.restore(empty()?, end) {
                Ok(derived) => return Ok((derived, end)),
                Err(cause) => {
                    ignore_checkpoint(&cause);
                    // It vouches for index files that are about to be rewritten, so it must go first.
                    remove_checkpoint(&*options.disk, &options.dir)?;
                }
            }
        }
    }
    Ok((empty()?, segments[0].header.first_unit()))
}

pub(crate) fn remove_checkpoint(disk: &dyn Disk, data_dir: &Path) -> Result<()> {
    remove_durably(disk, data_dir, &checkpoint::path_in(data_dir))
}

pub(crate) fn remove_durably(disk: &dyn Disk, data_dir: &Path, path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.and_then(|()| disk.sync_dir(data_dir)).map_err(while_trying("remove", path)),
    }
}

pub(crate) fn segment_index(segments: &[SegmentFile], position: Position) -> usize {
    segments.partition_point(|segment| segment.header.base <= position).saturating_sub(1)
}

pub(crate) fn map(segment: &SegmentFile) -> Result<memmap2::Mmap> {
    map_read_only(&segment.open()?).map_err(while_trying("map", &segment.path))
}

/// Visits the intact units from `start` on, seals aside.
pub(crate) fn walk(
    segments: &[SegmentFile],
    start: Position,
    mut visit: impl FnMut(UnitHeader, Position, &[u8]) -> Result<()>,
) -> Result<LogEnd> {
    let salt = Salt::of(segments[0].header.store_id);
    let segment = segment_index(segments, start);
    let mut end = LogEnd { segment, position: start, flushed: Position(0), is_dangling_seal: false };
    let mut bytes = map(&segments[segment])?;
    loop {
        let rest = bytes.get((end.position - segments[end.segment].header.base) as usize..).unwrap_or(&[]);
        let Some(header) = UnitHeader::decode_whole(salt, end.position, rest) else { return Ok(end) };
        end.flushed = end.flushed.max(header.flushed);
        if !header.is_seal {
            visit(header, end.position, rest)?;
            end.position = end.position + header.unit_bytes() as u64;
        } else if let Some(next) = segments.get(end.segment + 1) {
            (end.segment, end.position, bytes) = (end.segment + 1, next.header.first_unit(), map(next)?);
        } else {
            return Ok(LogEnd { is_dangling_seal: true, ..end });
        }
    }
}

/// Succeeds if whatever lies beyond `end` may be a torn tail.
pub(crate) fn check_end(
    dir: &LogDir,
    segments: &[SegmentFile],
    end: LogEnd,
    checkpointed_unit: Option<Position>,
    watermark: Option<Position>,
) -> Result<()> {
    let segment = &segments[end.segment];
    if end.is_dangling_seal {
        return Err(dir.missing(segment.header.end()));
    }
    let mut was_flushed = checkpointed_unit.is_some_and(|unit| unit >= end.position);
    was_flushed |= watermark.is_some_and(|flushed| flushed > end.position);
    for later in segments[end.segment..].iter().filter(|_| watermark.is_none()) {
        was_flushed = was_flushed || notes_flush_beyond(later, end.position)?;
    }
    if was_flushed {
        return Err(segment.damage(end.position, "data that had been flushed is no longer intact"));
    }
    Ok(())
}

/// Whether any unit header in the segment, after `position`, says that the log was flushed past it.
fn notes_flush_beyond(segment: &SegmentFile, position: Position) -> Result<bool> {
    let (salt, base) = (Salt::of(segment.header.store_id), segment.header.base);
    let ranges = written_ranges(segment, &segment.open()?, position)?;
    let bytes = map(segment)?;
    let mut candidates = ranges.into_iter().flat_map(|range| range.step_by(UNIT_ALIGNMENT));
    Ok(candidates.any(|at| {
        UnitHeader::decode(salt, base + at as u64, &bytes[at..]).is_some_and(|h| h.flushed > position)
    }))
}

/// The parts of the file, from `position` on, that may hold anything but zeros. Asking the file system
/// saves reading the unused part of a segment, which is most of the time of a start.
pub(crate) fn written_ranges(
    segment: &SegmentFile,
    file: &File,
    position: Position,
) -> Result<Vec<Range<usize>>> {
    let (mut ranges, mut at) = (Vec::new(), position - segment.header.base);
    loop {
        match seek(file, SeekFrom::Data(at)).and_then(|start| Ok((start, seek(file, SeekFrom::Hole(start))?)))
        {
            Ok((start, end)) => {
                ranges.push(start as usize..end as usize);
                at = end;
            }
            Err(rustix::io::Errno::NXIO) => return Ok(ranges),
            Err(cause) => return Err(while_trying("read", &segment.path)(cause.into())),
        }
    }
}

/// Durably removes everything from `end` on.
pub(crate) fn cut(dir: &LogDir, disk: &dyn Disk, segments: &[SegmentFile], end: LogEnd) -> Result<()> {
    let segment = &segments[end.segment];
    let file = segment.open()?;
    let ranges = written_ranges(segment, &file, end.position)?;
    let clear = || {
        let (mut buffer, mut was_torn) = (vec![0; COPY_BYTES], false);
        for (at, len) in ranges.into_iter().flat_map(pieces) {
            file.read_exact_at(&mut buffer[..len], at)?;
            if buffer[..len] != ZEROS[..len] {
                disk.write_at(&segment.path, &file, &ZEROS[..len], at)?;
                was_torn = true;
            }
        }
        // A copy of the file may be short or sparse.
        disk.allocate(&segment.path, &file, segment.header.len_bytes)?;
        disk.sync(&segment.path, &file).map(|()| was_torn)
    };
    if clear().map_err(while_trying("clear the tail of", &segment.path))? {
        tracing::info!(position = %end.position, "cut off the unfinished tail of the CommitLog");
    }
    // Last first and one at a time, so that a crash here leaves no gap.
    let mut later = dir.bases()?.into_iter().rev().take_while(|base| *base > segment.header.base);
    later.try_for_each(|base| dir.remove(disk, base))
}

/// Makes the segment's part of `span` durable. It is written again first: after a failed sync, the
/// kernel may keep pages that never reached the disk and yet count them as clean.
fn rewrite(disk: &dyn Disk, segment: &SegmentFile, span: Range<Position>) -> Result<()> {
    let base = segment.header.base;
    let span = (span.start - base) as usize..(span.end.min(segment.header.end()) - base) as usize;
    if span.is_empty() {
        return Ok(());
    }
    let file = segment.open()?;
    let rewrite = || {
        let mut buffer = vec![0; COPY_BYTES];
        for (at, len) in pieces(span) {
            file.read_exact_at(&mut buffer[..len], at)?;
            disk.write_at(&segment.path, &file, &buffer[..len], at)?;
        }
        disk.sync(&segment.path, &file)
    };
    rewrite().map_err(while_trying("sync", &segment.path))
}

/// Splits a range of a file into (start, length) pieces of at most [`COPY_BYTES`].
fn pieces(range: Range<usize>) -> impl Iterator<Item = (u64, usize)> {
    range.clone().step_by(COPY_BYTES).map(move |at| (at as u64, COPY_BYTES.min(range.end - at)))
}
