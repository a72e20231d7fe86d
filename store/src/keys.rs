//! The key index: for a hash, the records that have it.
//!
//! It is made by reading the log, behind the writer, so that no write waits for it. The log is cut into spans, none
//! longer than a segment. The last is in memory, and each of the others is a sorted file:
//!
//! ```text
//! DIR/keys/STOREID-START-END    (hash << 32 | distance of the record from START) u64...
//! ```

use std::fs::{self, File};
use std::io;
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;

use bytes::Bytes;
use memmap2::Advice;
use parking_lot::Mutex;

use crate::checkpoint::replace_durably;
use crate::commitlog::CommitLog;
use crate::error::while_trying;
use crate::format::{Contents, Record, UnitHeader};
use crate::mapping::map_read_only;
use crate::reader::LogCursor;
use crate::{Logged, MessageRecord, Position, QueueKey, Reader, Result};

/// A span ends early at this many, which bounds the memory.
const MAX_SPAN_ENTRIES: usize = 1 << 20;
/// A search for more than this many reads so much of each file that read-ahead pays.
const FEW_HASHES: usize = 4;

type Extract = fn(Logged<'_>, &mut dyn FnMut(u32));

/// A record that has a hash. Another key may have the same hash, so look at it.
pub enum Found {
    Message(QueueKey, MessageRecord),
    /// With the position where it was written.
    Event(Position, Bytes),
}

pub(crate) struct KeyIndex {
    dir: PathBuf,
    extract: Extract,
    /// Makes the log durable, and returns how far.
    flush: Box<dyn Fn() -> Result<Position> + Send + Sync>,
    spans: Mutex<Spans>,
}

#[derive(Default)]
struct Spans {
    /// Each ends where the next begins.
    in_files: Vec<Range<Position>>,
    last: Range<Position>,
    entries: Vec<u64>,
    /// The last span has reached the end of its segment.
    is_sealed: bool,
}

impl KeyIndex {
    /// Keeps the files that follow on from the start of the log, as far as the log still reaches.
    pub(crate) fn open(
        data_dir: &std::path::Path,
        log: &CommitLog,
        end: Position,
        extract: Extract,
        flush: Box<dyn Fn() -> Result<Position> + Send + Sync>,
    ) -> Result<Self> {
        let (dir, mut in_files) = (data_dir.join("keys"), Vec::new());
        let mut next = log.segment_at(log.head().start).file.header.first_unit();
        let mut sort_out = || -> io::Result<()> {
            fs::create_dir_all(&dir)?;
            let mut paths =
                fs::read_dir(&dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
            paths.sort();
            for path in paths {
                let span_end =
                    path.to_str().and_then(|path| path.rsplit('-').next()?.parse().ok()).map(Position);
                match span_end.filter(|to| *to <= end && path.ends_with(file_name(log, &(next..*to)))) {
                    Some(to) => in_files.push(std::mem::replace(&mut next, to)..to),
                    None => fs::remove_file(path)?,
                }
            }
            Ok(())
        };
        sort_out().map_err(while_trying("read", &dir))?;
        let spans = Spans { in_files, last: next..next, ..Spans::default() };
        Ok(Self { dir, extract, flush, spans: Mutex::new(spans) })
    }

    /// Reads on to the end of the log, or of the last span. Returns whether there may be more.
    fn advance(&self, log: &CommitLog) -> Result<bool> {
        let (spans, first) =
            (&mut *self.spans.lock(), log.segment_at(log.head().start).file.header.first_unit());
        for span in spans.in_files.extract_if(.., |span| span.start < first) {
            drop(fs::remove_file(self.dir.join(file_name(log, &span))));
        }
        if spans.last.start < first {
            spans.begin_at(first);
        }
        if !spans.is_full() {
            self.scan(log, spans);
        }
        // A file must not outlive the log that it tells of.
        if !spans.is_full() || (self.flush)()? < spans.last.end {
            return Ok(false);
        }
        spans.entries.sort_unstable();
        let path = self.dir.join(file_name(log, &spans.last));
        let bytes: Vec<_> = spans.entries.iter().flat_map(|entry| entry.to_le_bytes()).collect();
        replace_durably(&*log.disk, &path, |scratch, file| log.disk.write_at(scratch, file, &bytes, 0))
            .map_err(while_trying("write", &path))?;
        spans.in_files.push(spans.last.clone());
        spans.begin_at(spans.last.end);
        Ok(true)
    }

    fn scan(&self, log: &CommitLog, spans: &mut Spans) {
        let segment = log.segment_at(spans.last.end);
        let (bytes, header) = (segment.map.filled(), segment.file.header);
        while let Some(rest) = bytes
            .get((spans.last.end - header.base) as usize..)
            .filter(|rest| !rest.is_empty() && !spans.is_full())
        {
            // Nothing in a segment can be found beyond a damaged header.
            let Some(unit) = UnitHeader::decode(log.salt, spans.last.end, rest).filter(|unit| !unit.is_seal)
            else {
                let next = log.segment_at(header.end()).file.header;
                if next.base > header.base {
                    (spans.last.end, spans.is_sealed) = (next.first_unit(), true);
                }
                return;
            };
            for record in unit.records(spans.last.end, rest) {
                let distance = record.position - spans.last.start;
                let mut add = |hash| spans.entries.push(u64::from(hash) << 32 | distance);
                record.logged().into_iter().for_each(|(_, logged)| (self.extract)(logged, &mut add));
            }
            spans.last.end = spans.last.end + unit.unit_bytes() as u64;
        }
    }
}

impl Spans {
    fn is_full(&self) -> bool {
        self.is_sealed || self.entries.len() >= MAX_SPAN_ENTRIES
    }

    fn begin_at(&mut self, start: Position) {
        (self.last, self.entries, self.is_sealed) = (start..start, Vec::new(), false);
    }
}

fn file_name(log: &CommitLog, span: &Range<Position>) -> String {
    format!("{}-{:020}-{:020}", log.store_id.simple(), span.start.0, span.end.0)
}

fn hash_of(entry: u64) -> u32 {
    (entry >> 32) as u32
}

/// Where `hash` is, or would be, among a file's entries. Hashes are spread evenly, unless a key repeats, so looking
/// outwards from its share of the file touches a page or two where halving would touch ten.
fn place_of(hash: u32, entries: &[[u8; 8]]) -> usize {
    let is_before = |entry: &[u8; 8]| hash_of(u64::from_le_bytes(*entry)) < hash;
    let guess = ((u128::from(hash) * entries.len() as u128) >> 32) as usize;
    let (mut from, mut to, mut step) = (guess, guess, 64);
    while from > 0 && !is_before(&entries[from - 1]) {
        (to, from, step) = (from, from.saturating_sub(step), step * 2);
    }
    while entries.get(to).is_some_and(is_before) {
        (from, to, step) = (to, entries.len().min(to + step), step * 2);
    }
    from + entries[from..to].partition_point(is_before)
}

impl Reader {
    /// Brings the key index a step nearer to the end of the log. Returns whether there is more to do.
    pub fn index_keys(&self) -> Result<bool> {
        self.keys.advance(&self.log)
    }

    /// Visits the records that have any of some hashes, from the end of the log back. One that a trim has moved may
    /// come twice. An event may be one that no longer matters.
    pub fn find(&self, hashes: &[u32], mut visit: impl FnMut(Found) -> ControlFlow<()>) -> Result<()> {
        // What cannot be indexed, as on a full disk, is read through below.
        while matches!(self.index_keys(), Ok(true)) {}
        let mut hashes = hashes.to_vec();
        hashes.sort_unstable();
        hashes.dedup();
        let matches = |spans: &Spans| {
            let has_hash = |entry: &u64| hashes.binary_search(&hash_of(*entry)).is_ok();
            (spans.last.start, spans.entries.iter().copied().filter(has_hash).collect::<Vec<_>>())
        };
        let spans = self.keys.spans.lock();
        let (in_files, mut in_memory) = (spans.in_files.clone(), vec![matches(&spans)]);
        let mut unindexed =
            Spans { last: spans.last.clone(), is_sealed: spans.is_full(), ..Spans::default() };
        drop(spans);
        while unindexed.is_full() {
            unindexed.begin_at(unindexed.last.end);
            self.keys.scan(&self.log, &mut unindexed);
            in_memory.push(matches(&unindexed));
        }
        let from_file =
            |span: Range<Position>| self.search(&span, &hashes).map(|entries| (span.start, entries));
        let mut cursor = LogCursor::new(&self.log);
        for span in in_memory.into_iter().rev().map(Ok).chain(in_files.into_iter().rev().map(from_file)) {
            let (start, mut entries) = span?;

            entries.sort_unstable_by_key(|entry| std::cmp::Reverse(*entry as u32));
            for entry in entries {
                if self
                    .found_at(&mut cursor, start + u64::from(entry as u32))?
                    .is_some_and(|found| visit(found).is_break())
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn search(&self, span: &Range<Position>, hashes: &[u32]) -> Result<Vec<u64>> {
        let path = self.keys.dir.join(file_name(&self.log, span));
        let map = match File::open(&path).and_then(|file| map_read_only(&file)) {
            Err(_) if span.start < self.log.head().start => return Ok(Vec::new()),
            map => map.map_err(while_trying("read", &path))?,
        };
        if hashes.len() <= FEW_HASHES {
            // It is only advice.
            drop(map.advise(Advice::Random));
        }
        let entries = map.as_chunks::<8>().0;
        let places = Vec::from_iter(hashes.iter().map(|hash| (*hash, place_of(*hash, entries))));
        // A key that repeats fills many pages in a row, which are better read ahead.
        drop(map.advise(Advice::Normal));
        let with_hash = |(hash, place): (u32, usize)| {
            entries[place..]
                .iter()
                .copied()
                .map(u64::from_le_bytes)
                .take_while(move |entry| hash_of(*entry) == hash)
        };
        Ok(places.into_iter().flat_map(with_hash).collect())
    }

    /// `None` for a message that is not confirmed, or is no longer in its queue.
    fn found_at(&self, cursor: &mut LogCursor, position: Position) -> Result<Option<Found>> {
        let Some(bytes) = cursor.read_in_place(position)? else { return Ok(None) };
        let record = Record { position, bytes: &bytes }.unwrapped();
        Ok(match record.contents() {
            Some(Contents::Event(payload)) => Some(Found::Event(record.position, bytes.slice_ref(payload))),
            Some(Contents::Message(slot, _)) => {
                let message = self.queue(slot.queue).and_then(|mut queue| queue.message(slot.offset).ok());
                message.map(|message| Found::Message(slot.queue, message))
            }
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_placed_before_its_first_entry_however_the_hashes_are_spread() {
        let even = || (0..5000u32).map(|number| crc32fast::hash(&number.to_le_bytes()));
        let repeated = [0, 1 << 31, u32::MAX].map(|hash| even().chain([hash; 20_000]).collect());
        for mut hashes in [vec![], vec![7], (0..5000).collect(), even().collect()].into_iter().chain(repeated)
        {
            hashes.sort_unstable();
            let entries =
                Vec::from_iter(hashes.iter().map(|hash| (u64::from(*hash) << 32 | 9).to_le_bytes()));
            for wanted in even().chain([0, 7, 8, 4999, 1 << 31, u32::MAX]) {
                assert_eq!(place_of(wanted, &entries), hashes.partition_point(|hash| *hash < wanted));
            }
        }
    }
}
