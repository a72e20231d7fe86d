//! Setting a stopped store's tail aside in a file, and reading such a file, or a whole log, back.
//!
//! ```text
//! file = magic, format version u32, store id, (position u64, record)...
//! ```

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use bytes::Buf;
use uuid::Uuid;

use crate::copy::check_segment_bytes;
use crate::error::while_trying;
use crate::format::{Contents, Record, Salt, SegmentHeader};
use crate::mapping::map_read_only;
use crate::recovery::{LogEnd, cut, remove_checkpoint, segment_index, walk};
use crate::segment::{LogDir, SegmentFile};
use crate::watermark::Watermark;
use crate::{Error, FORMAT_VERSION, LOG_START, Offset, Options, Position, QueueKey, Result};

const MAGIC: &[u8; 8] = b"mrmq-set";

/// A record, as [`dump`] finds it.
pub enum Dumped<'a> {
    Message { queue: QueueKey, offset: Offset, store_time_ms: i64, payload: &'a [u8] },
    Event(&'a [u8]),
}

/// Cuts the log at `from`, where a unit must begin, after saving what follows in a new file. The file begins with
/// the events of `preface`, which should say what is needed to understand the rest. Returns its path, unless
/// there was nothing to save.
pub fn set_aside(options: &Options, from: Position, preface: &[Vec<u8>]) -> Result<Option<PathBuf>> {
    let dir = LogDir::lock(&options.dir)?;
    cut_and_save(options, &dir, &dir.segments()?, from, preface)
}

/// Sets the whole log aside, and starts one that can take a copy of another store's.
pub fn adopt(
    options: &Options,
    store_id: Uuid,
    first_segment_bytes: u64,
    preface: &[Vec<u8>],
) -> Result<Option<PathBuf>> {
    let (dir, len_bytes) = (LogDir::lock(&options.dir)?, check_segment_bytes(first_segment_bytes)?);
    let saved = cut_and_save(options, &dir, &dir.segments()?, LOG_START, preface)?;
    crate::partial::mark(options)?;
    dir.create(&*options.disk, SegmentHeader { store_id, base: Position(0), len_bytes })?;
    Ok(saved)
}

fn cut_and_save(
    options: &Options,
    dir: &LogDir,
    segments: &[SegmentFile],
    from: Position,
    preface: &[Vec<u8>],
) -> Result<Option<PathBuf>> {
    let (disk, Some(first)) = (&*options.disk, segments.first()) else { return Ok(None) };
    let path = options.dir.join(format!("set-aside-{}.log", Uuid::now_v7().simple()));
    let (file, mut records) = (File::create(&path).map_err(while_trying("create", &path))?, 0);
    let mut out = BufWriter::new(&file);
    let mut head = [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), first.header.store_id.as_bytes()].concat();
    for event in preface {
        head.extend(0u64.to_le_bytes());
        Record::write(&mut head, Salt::of(first.header.store_id), Position(0), None, |log| log.extend(event));
    }
    out.write_all(&head).map_err(while_trying("write", &path))?;
    let saved = walk(segments, from, |header, position, bytes| {
        let mut save = |record: Record<'_>| {
            records += 1;
            out.write_all(&record.position.0.to_le_bytes()).and_then(|()| out.write_all(record.bytes))
        };
        header.records(position, bytes).try_for_each(&mut save).map_err(while_trying("write", &path))
    });
    let mut make_durable =
        || out.flush().and_then(|()| disk.sync(&path, &file)).and_then(|()| disk.sync_dir(&options.dir));
    let saved = saved.and_then(|_| make_durable().map_err(while_trying("write", &path)));
    if saved.is_err() || records == 0 {
        drop(fs::remove_file(&path));
    }
    saved?;

    Watermark::create(disk, &options.dir, from)?;
    remove_checkpoint(disk, &options.dir)?;
    cut(
        dir,
        disk,
        segments,
        LogEnd {
            segment: segment_index(segments, from),
            position: from,
            flushed: from,
            is_dangling_seal: false,
        },
    )?;
    Ok((records > 0).then_some(path))
}

/// Visits the intact records of a file that was set aside, or of the log in a stopped broker's data directory.
/// Those of a preface are at position 0.
pub fn dump(path: &Path, mut visit: impl FnMut(Position, Dumped<'_>) -> io::Result<()>) -> Result<()> {
    let mut visit = |record: Record<'_>| {
        let dumped = match record.contents() {
            Some(Contents::Event(event)) => Dumped::Event(event),
            Some(Contents::Message(slot, payload)) => Dumped::Message {
                queue: slot.queue,
                offset: slot.offset,
                store_time_ms: slot.store_time_ms,
                payload,
            },
            None => {
                return Err(Error::UnknownRecord {
                    position: record.position,
                    cause: "its kind is unknown".into(),
                });
            }
        };
        visit(record.position, dumped).map_err(while_trying("dump", path))
    };
    if path.is_dir() {
        let dir = LogDir::lock(path)?;
        let segments = dir.segments()?;
        if !segments.is_empty() {
            walk(&segments, LOG_START, |header, position, bytes| {
                header.records(position, bytes).try_for_each(&mut visit)
            })?;
        }
        return Ok(());
    }
    let map = File::open(path).and_then(|file| map_read_only(&file)).map_err(while_trying("read", path))?;
    let unreadable = |cause: &str| while_trying("read", path)(io::Error::other(cause));
    let mut rest = map
        .strip_prefix(MAGIC)
        .filter(|rest| rest.len() >= 20)
        .ok_or_else(|| unreadable("it is not a set-aside file"))?;
    let (version, salt) = (rest.get_u32_le(), Salt::of(Uuid::from_u128(rest.get_u128())));
    if version > FORMAT_VERSION {
        return Err(Error::NewerFormat { path: path.to_owned(), found: version });
    }
    while !rest.is_empty() {
        let record = rest.try_get_u64_le().ok().and_then(|position| Record::at(Position(position), rest));
        let record = record
            .filter(|record| record.is_intact(salt))
            .ok_or_else(|| unreadable("the rest of it is damaged"))?;
        rest = &rest[record.bytes.len()..];
        visit(record)?;
    }
    Ok(())
}
