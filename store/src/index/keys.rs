//! The key index: for a hash, the records that have it.
//!
//! It is made by reading the log, behind the writer, so that no write waits for it. The log is cut into spans, none
//! longer than a segment. The last is in memory, and each of the others is a sorted file:
//!
//! ```text
//! DIR/keys/STOREID-START-END    (hash << 32 | distance of the record from START) u64...
//! ```

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Advice;
use parking_lot::Mutex;

use crate::disk::durable::replace_durably;
use crate::error::{Result, while_trying};
use crate::format::{Logged, UnitHeader};
use crate::ids::Position;
use crate::log::commitlog::CommitLog;

/// A span ends early at this many entries, which bounds the memory.
const MAX_SPAN_ENTRIES: usize = 1 << 20;
/// A search for more than this many hashes reads so much of each file that read-ahead pays.
const FEW_HASHES: usize = 4;

/// Emits the hashes under which a record is to be found.
type Extract = fn(Logged<'_>, &mut dyn FnMut(u32));

pub(crate) struct KeyIndex {
    dir: PathBuf,
    extract: Extract,
    /// Makes the log durable, and returns how far.
    flush: Box<dyn Fn() -> Result<Position> + Send + Sync>,
    spans: Mutex<Spans>,
}

#[derive(Default)]
struct Spans {
    /// The spans that have files, oldest first. Each ends where the next begins.
    in_files: Vec<Range<Position>>,
    /// The span that is in memory, as far as it has been scanned.
    last: Range<Position>,
    /// The entries of `last`.
    entries: Vec<u64>,
    /// The last span has reached the end of its segment.
    is_sealed: bool,
}

impl KeyIndex {
    /// Adopts the files that cover the log without a gap from its start up to at most `end`, and deletes all others.
    pub(crate) fn open(
        data_dir: &Path,
        log: &CommitLog,
        end: Position,
        extract: Extract,
        flush: Box<dyn Fn() -> Result<Position> + Send + Sync>,
    ) -> Result<Self> {
        let dir = data_dir.join("keys");
        let spans = Spans::adopt_files(&dir, log, end).map_err(while_trying("read", &dir))?;
        Ok(Self {
            dir,
            extract,
            flush,
            spans: Mutex::new(spans),
        })
    }

    /// Indexes on to the end of the log, or until the last span is full, and then writes that span's file. Returns
    /// whether there may be more to index.
    pub(crate) fn advance(&self, log: &CommitLog) -> Result<bool> {
        let spans = &mut *self.spans.lock();
        let first = log_first_unit(log);
        // Forget what a trim has removed. A file that cannot be deleted now goes at the next start.
        for span in spans.in_files.extract_if(.., |span| span.start < first) {
            let _ = log.disk.remove_file(&self.dir.join(file_name(log, &span)));
        }
        if spans.last.start < first {
            spans.begin_at(first);
        }
        if !spans.is_full() {
            self.scan(log, spans);
        }
        if !spans.is_full() {
            return Ok(false);
        }
        // The log is made durable first. Otherwise a crash could leave a file that points at records that were lost.
        let flushed = (self.flush)()?;
        if flushed < spans.last.end {
            return Ok(false);
        }
        spans.entries.sort_unstable();
        let path = self.dir.join(file_name(log, &spans.last));
        let bytes: Vec<_> = spans
            .entries
            .iter()
            .flat_map(|entry| entry.to_le_bytes())
            .collect();
        replace_durably(&*log.disk, &path, |scratch, file| {
            log.disk.write_at(scratch, file, &bytes, 0)
        })
        .map_err(while_trying("write", &path))?;
        spans.in_files.push(spans.last.clone());
        spans.begin_at(spans.last.end);
        Ok(true)
    }

    /// The positions of the records that have any of `hashes`, from the end of the log back. Each item is one span's,
    /// so that a caller who has found enough does not pay for reading the older files. `hashes` must be sorted.
    pub(crate) fn search<'a>(
        &'a self,
        log: &'a CommitLog,
        hashes: &'a [u32],
    ) -> impl Iterator<Item = Result<Vec<Position>>> + 'a {
        let search_memory = |spans: &Spans| {
            let has_hash = |entry: &u64| hashes.binary_search(&hash_of(*entry)).is_ok();
            (
                spans.last.start,
                spans
                    .entries
                    .iter()
                    .copied()
                    .filter(has_hash)
                    .collect::<Vec<_>>(),
            )
        };
        let spans = self.spans.lock();
        let in_files = spans.in_files.clone();
        let mut in_memory = vec![search_memory(&spans)];
        let mut unindexed = Spans {
            last: spans.last.clone(),
            is_sealed: spans.is_full(),
            ..Spans::default()
        };
        drop(spans);

        // A full span stays in memory when its file cannot be written, as on a full disk. The log after that span is
        // then in no index, and is scanned for this search alone.
        while unindexed.is_full() {
            unindexed.begin_at(unindexed.last.end);
            self.scan(log, &mut unindexed);
            in_memory.push(search_memory(&unindexed));
        }

        let from_memory = in_memory
            .into_iter()
            .rev()
            .map(|(start, entries)| Ok(newest_first(start, entries)));
        let from_files = in_files.into_iter().rev().map(move |span| {
            let entries = self.search_file(log, &span, hashes)?;
            Ok(newest_first(span.start, entries))
        });
        from_memory.chain(from_files)
    }

    /// The entries in one span's file that have any of `hashes`.
    fn search_file(
        &self,
        log: &CommitLog,
        span: &Range<Position>,
        hashes: &[u32],
    ) -> Result<Vec<u64>> {
        let path = self.dir.join(file_name(log, span));
        let map = match log.disk.open_mapped(&path) {
            Ok(map) => map,
            // A trim has removed the span since the search began.
            Err(_) if span.start < log.head().start => return Ok(Vec::new()),
            Err(cause) => return Err(while_trying("read", &path)(cause)),
        };
        // Advice that is refused costs only speed.
        if hashes.len() <= FEW_HASHES {
            let _ = map.advise(Advice::Random);
        }
        let entries = map.as_chunks::<8>().0;
        let starts: Vec<usize> = hashes
            .iter()
            .map(|hash| lower_bound(*hash, entries))
            .collect();
        // A key that repeats fills many pages in a row, which are better read ahead.
        let _ = map.advise(Advice::Normal);
        let mut found = Vec::new();
        for (hash, start) in hashes.iter().zip(starts) {
            let from_start = entries[start..].iter().copied().map(u64::from_le_bytes);
            found.extend(from_start.take_while(|entry| hash_of(*entry) == *hash));
        }
        Ok(found)
    }

    /// Extends the last span over the units that follow it in its segment, until the span is full.
    fn scan(&self, log: &CommitLog, spans: &mut Spans) {
        let segment = log.segment_at(spans.last.end);
        let bytes = segment.map.filled();
        let header = segment.file.header;
        while !spans.is_full() {
            let rest = bytes
                .get((spans.last.end - header.base) as usize..)
                .unwrap_or(&[]);
            if rest.is_empty() {
                return;
            }
            // A damaged header ends the segment as a seal does, since no unit beyond it can be found.
            let Some(unit) =
                UnitHeader::decode(log.salt, spans.last.end, rest).filter(|unit| !unit.is_seal)
            else {
                let next = log.segment_at(header.end()).file.header;
                if next.base > header.base {
                    spans.last.end = next.first_unit();
                    spans.is_sealed = true;
                }
                return;
            };
            for record in unit.records(spans.last.end, rest) {
                let distance = record.position - spans.last.start;
                if let Some((_, logged)) = record.logged() {
                    (self.extract)(logged, &mut |hash| {
                        spans.entries.push(u64::from(hash) << 32 | distance)
                    });
                }
            }
            spans.last.end = spans.last.end + unit.unit_bytes() as u64;
        }
    }
}

impl Spans {
    /// See [`KeyIndex::open`].
    fn adopt_files(dir: &Path, log: &CommitLog, log_end: Position) -> io::Result<Self> {
        log.disk.create_dir_all(dir)?;
        let mut paths: Vec<_> = log
            .disk
            .list(dir)?
            .into_iter()
            .map(|entry| entry.path)
            .collect();
        paths.sort();
        let mut in_files = Vec::new();
        let mut next = log_first_unit(log);
        for path in paths {
            let span_end = path
                .to_str()
                .and_then(|path| path.rsplit('-').next()?.parse().ok())
                .map(Position);
            match span_end {
                Some(end) if end <= log_end && path.ends_with(file_name(log, &(next..end))) => {
                    in_files.push(next..end);
                    next = end;
                }
                _ => log.disk.remove_file(&path)?,
            }
        }
        Ok(Self {
            in_files,
            last: next..next,
            ..Self::default()
        })
    }

    fn is_full(&self) -> bool {
        self.is_sealed || self.entries.len() >= MAX_SPAN_ENTRIES
    }

    fn begin_at(&mut self, start: Position) {
        self.last = start..start;
        self.entries = Vec::new();
        self.is_sealed = false;
    }
}

fn file_name(log: &CommitLog, span: &Range<Position>) -> String {
    format!(
        "{}-{:020}-{:020}",
        log.store_id.simple(),
        span.start.0,
        span.end.0
    )
}

fn hash_of(entry: u64) -> u32 {
    (entry >> 32) as u32
}

/// The index of the first of a file's entries whose hash is at least `hash`.
///
/// Hashes are spread evenly, unless a key repeats, so the hash itself gives a good guess. The window around the guess
/// moves outwards in doubling steps until it holds the answer, and is then bisected. That touches a page or two, where
/// bisecting the whole file would touch ten.
fn lower_bound(hash: u32, entries: &[[u8; 8]]) -> usize {
    let is_before = |entry: &[u8; 8]| hash_of(u64::from_le_bytes(*entry)) < hash;
    let guess = ((u128::from(hash) * entries.len() as u128) >> 32) as usize;
    let mut from = guess;
    let mut to = guess;
    let mut step = 64;
    while from > 0 && !is_before(&entries[from - 1]) {
        to = from;
        from = from.saturating_sub(step);
        step *= 2;
    }
    while entries.get(to).is_some_and(is_before) {
        from = to;
        to = entries.len().min(to + step);
        step *= 2;
    }
    from + entries[from..to].partition_point(is_before)
}

/// The positions that the entries of the span at `span_start` stand for, highest first.
fn newest_first(span_start: Position, entries: Vec<u64>) -> Vec<Position> {
    let mut positions: Vec<_> = entries
        .into_iter()
        .map(|entry| span_start + u64::from(entry as u32))
        .collect();
    positions.sort_unstable_by_key(|position| std::cmp::Reverse(*position));
    positions
}

/// Where the first unit that has not been trimmed begins.
fn log_first_unit(log: &CommitLog) -> Position {
    log.segment_at(log.head().start).file.header.first_unit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_placed_before_its_first_entry_however_the_hashes_are_spread() {
        let even = || (0..5000u32).map(|number| crc32fast::hash(&number.to_le_bytes()));
        let repeated = [0, 1 << 31, u32::MAX].map(|hash| even().chain([hash; 20_000]).collect());
        for mut hashes in [vec![], vec![7], (0..5000).collect(), even().collect()]
            .into_iter()
            .chain(repeated)
        {
            hashes.sort_unstable();
            let entries = Vec::from_iter(
                hashes
                    .iter()
                    .map(|hash| (u64::from(*hash) << 32 | 9).to_le_bytes()),
            );
            for wanted in even().chain([0, 7, 8, 4999, 1 << 31, u32::MAX]) {
                assert_eq!(
                    lower_bound(wanted, &entries),
                    hashes.partition_point(|hash| *hash < wanted)
                );
            }
        }
    }
}
