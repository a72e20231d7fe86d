//! Setting a stopped store's tail aside in a file, and reading such a file, or a whole log, back.
//!
//! ```text
//! file = magic, format version u32, store id, (position u64, record)...
//! ```

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Buf;
use uuid::Uuid;

use crate::copy::check_segment_bytes;
use crate::error::while_trying;
use crate::format::{Contents, Kind, Record, Salt, SegmentHeader};
use crate::image::Item;
use crate::mapping::map_read_only;
use crate::recovery::{LogEnd, cut, remove_checkpoint, segment_index};
use crate::repair::salvage;
use crate::segment::{LogDir, SegmentFile};
use crate::watermark::Watermark;
use crate::{Error, FORMAT_VERSION, Logged, Options, Position, Result};

const MAGIC: &[u8; 8] = b"mrmq-set";
/// In a folder that a repair has set aside: a file with only a preface.
pub(crate) const PREFACE_NAME: &str = "preface";

/// Cuts the log at `from`, where a unit must begin, after saving what follows in a new file. The file begins with
/// the events of `preface`, which should say what is needed to understand the rest. Returns its path, unless
/// there was nothing to save.
pub fn set_aside(options: &Options, from: Position, preface: &[Vec<u8>]) -> Result<Option<PathBuf>> {
    let dir = LogDir::lock(&options.dir)?;
    let segments = dir.segments()?;
    let from = segments.first().map_or(from, |first| from.max(first.header.first_unit()));
    let saved = save(options, &segments, from, preface)?;
    give_way(options, &dir, &segments, from).map(|()| saved)
}

/// Empties the log, and starts one that can take a copy of another from its first segment on. What the log held is
/// set aside, or, if it was an older part of the same store, is kept until the copy is whole.
pub fn adopt(
    options: &Options,
    store_id: Uuid,
    first_segment: Range<Position>,
    preface: &[Vec<u8>],
) -> Result<Option<PathBuf>> {
    let (dir, disk) = (LogDir::lock(&options.dir)?, &*options.disk);
    let (segments, len_bytes) =
        (dir.segments()?, check_segment_bytes(first_segment.end - first_segment.start)?);
    let mut saved = None;
    if let Some(first) = segments.first().map(|first| first.header) {
        if first.store_id != store_id {
            saved = save(options, &segments, first.first_unit(), preface)?;
        } else if !crate::partial::is_marked(options) {
            crate::superseded::keep(options, &segments)?;
        }
        give_way(options, &dir, &segments, first.first_unit())?;
        Watermark::remove(disk, &options.dir)?;
        dir.remove(disk, first.base)?;
    }
    dir.create(disk, SegmentHeader { store_id, base: first_segment.start, len_bytes })?;
    Ok(saved)
}

/// Cuts the log, to make way for a copy of a better one.
fn give_way(options: &Options, dir: &LogDir, segments: &[SegmentFile], from: Position) -> Result<()> {
    let disk = &*options.disk;
    crate::partial::mark(options)?;
    Watermark::create(disk, &options.dir, from)?;
    remove_checkpoint(disk, &options.dir)?;
    let end = LogEnd {
        segment: segment_index(segments, from),
        position: from,
        flushed: from,
        is_dangling_seal: false,
    };
    if segments.is_empty() { Ok(()) } else { cut(dir, disk, segments, end) }
}

pub(crate) fn head(store_id: Uuid, preface: &[Vec<u8>]) -> Vec<u8> {
    let mut head = [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), store_id.as_bytes()].concat();
    for event in preface {
        head.extend(0u64.to_le_bytes());
        Record::write(&mut head, Salt::of(store_id), Position(0), Kind::Event, |log| log.extend(event));
    }
    head
}

fn save(
    options: &Options,
    segments: &[SegmentFile],
    from: Position,
    preface: &[Vec<u8>],
) -> Result<Option<PathBuf>> {
    let (disk, Some(first)) = (&*options.disk, segments.first()) else { return Ok(None) };
    let path = options.dir.join(format!("set-aside-{}.log", Uuid::now_v7().simple()));
    let (file, mut records) = (File::create(&path).map_err(while_trying("create", &path))?, 0);
    let mut out = BufWriter::new(&file);
    out.write_all(&head(first.header.store_id, preface)).map_err(while_trying("write", &path))?;
    let mut save = |record: Record<'_>| {
        records += 1;
        let saved =
            out.write_all(&record.position.0.to_le_bytes()).and_then(|()| out.write_all(record.bytes));
        saved.map_err(while_trying("write", &path))
    };
    let saved = segments[segment_index(segments, from)..]
        .iter()
        .try_for_each(|segment| salvage(segment, from, &mut save));
    let mut make_durable =
        || out.flush().and_then(|()| disk.sync(&path, &file)).and_then(|()| disk.sync_dir(&options.dir));
    let saved = saved.and_then(|()| make_durable().map_err(while_trying("write", &path)));
    if saved.is_err() || records == 0 {
        drop(fs::remove_file(&path));
    }
    saved.map(|()| (records > 0).then_some(path))
}

/// Visits the intact records of what was set aside, or of the log in a stopped broker's data directory.
/// The events of a preface or of a trim are at position 0.
pub fn dump(path: &Path, mut visit: impl FnMut(Position, Logged<'_>) -> io::Result<()>) -> Result<()> {
    let mut visit = |record: Record<'_>| {
        let unknown =
            || Error::UnknownRecord { position: record.position, cause: "its kind is unknown".into() };
        let logged = match record.contents().ok_or_else(unknown)? {
            Contents::Trim(item) => match Item::decode(item) {
                Ok(Item::Event(event)) => Some((Position(0), Logged::Event(event))),
                _ => None,
            },
            _ => record.logged(),
        };
        logged
            .map_or(Ok(()), |(position, logged)| visit(position, logged))
            .map_err(while_trying("dump", path))
    };
    if !path.is_dir() {
        return read_file(path, visit);
    }
    let (dir, preface) = (LogDir::lock_for_reading(path)?, path.join(PREFACE_NAME));
    if preface.exists() {
        read_file(&preface, &mut visit)?;
    }
    dir.readable_segments()?.iter().try_for_each(|segment| salvage(segment, Position(0), &mut visit))
}

fn read_file(path: &Path, mut visit: impl FnMut(Record<'_>) -> Result<()>) -> Result<()> {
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
