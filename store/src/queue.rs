//! ConsumeQueues: for each queue, where in the log the message at each offset is.
//!
//! A queue is a row of files, each of up to [`CHUNK_ENTRIES`] entries. The last starts small and doubles as it
//! fills. Entries are written through maps that hold no descriptor. What a trim leaves of the offsets before those
//! files is in the queue's [`QueueHead`].

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use parking_lot::RwLock;

use crate::error::while_trying;
use crate::mapping::WordMap;
use crate::{Disk, Offset, Position, QueueKey, Result};

pub(crate) const CHUNK_ENTRIES: u64 = 1 << 18;
const FIRST_ENTRIES: u64 = 128;
const ENTRY_WORDS: usize = 3;
pub(crate) const ENTRY_BYTES: u64 = 8 * ENTRY_WORDS as u64;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry {
    /// Where the message was first written. It keeps this when it is moved.
    pub position: Position,
    pub tag_hash: u32,
    pub record_bytes: u32,
    /// A running total over the entries before it, so that the size of any range is one subtraction.
    pub bytes_before: u64,
}

impl Entry {
    pub(crate) fn bytes_through(&self) -> u64 {
        self.bytes_before.wrapping_add(self.record_bytes.into())
    }
}

/// One file of a queue, as it was mapped.
#[derive(Clone)]
pub(crate) struct Chunk {
    first: Offset,
    map: Arc<WordMap>,
}

impl Chunk {
    fn end(&self) -> Offset {
        self.first + (self.map.words().len() / ENTRY_WORDS) as u64
    }

    pub(crate) fn covers(&self, offsets: &Range<Offset>) -> bool {
        self.first <= offsets.start && offsets.end <= self.end()
    }

    fn words(&self, offset: Offset) -> Option<&[AtomicU64; ENTRY_WORDS]> {
        let index = usize::try_from(offset.0.checked_sub(self.first.0)?).ok()?;
        self.map.words().as_chunks().0.get(index)
    }

    /// `None` if this chunk does not reach that far, or the entry has been wiped: no record is at position 0.
    pub(crate) fn get(&self, offset: Offset) -> Option<Entry> {
        let [position, both, bytes_before] =
            self.words(offset)?.each_ref().map(|word| u64::from_le(word.load(Ordering::Relaxed)));
        let (tag_hash, record_bytes) = (both as u32, (both >> 32) as u32);
        (position != 0).then_some(Entry {
            position: Position(position),
            tag_hash,
            record_bytes,
            bytes_before,
        })
    }

    /// Returns whether this chunk reaches that far.
    pub(crate) fn set(&self, offset: Offset, entry: Entry) -> bool {
        let Some(words) = self.words(offset) else { return false };
        let both = u64::from(entry.record_bytes) << 32 | u64::from(entry.tag_hash);
        for (word, value) in words.iter().zip([entry.position.0, both, entry.bytes_before]) {
            word.store(value.to_le(), Ordering::Relaxed);
        }
        true
    }
}

/// Where a queue begins.
#[derive(Clone, Default)]
pub(crate) struct QueueHead {
    /// Every message from here on is in the files.
    pub first: Offset,
    /// The messages before that which a trim has kept, in order.
    survivors: Vec<(Offset, Entry)>,
    /// Their offsets.
    runs: Vec<Range<Offset>>,
}

impl QueueHead {
    pub(crate) fn at(first: Offset) -> Self {
        Self { first, ..Self::default() }
    }

    pub(crate) fn add_survivor(&mut self, offset: Offset, entry: Entry) {
        let bytes_before = self.survivors.last().map_or(0, |(_, last)| last.bytes_through());
        self.survivors.push((offset, Entry { bytes_before, ..entry }));
        match self.runs.last_mut() {
            Some(run) if run.end == offset => run.end = offset + 1,
            _ => self.runs.push(offset..offset + 1),
        }
    }

    pub(crate) fn survivors(&self) -> &[(Offset, Entry)] {
        &self.survivors
    }

    pub(crate) fn survivors_in(&self, offsets: &Range<Offset>) -> &[(Offset, Entry)] {
        let index = |offset| self.survivors.partition_point(|(kept, _)| *kept < offset);
        self.survivors.get(index(offsets.start)..index(offsets.end)).unwrap_or(&[])
    }

    /// The offsets whose messages have been removed.
    pub(crate) fn gone(&self) -> Vec<Range<Offset>> {
        let starts = [Offset(0)].into_iter().chain(self.runs.iter().map(|run| run.end));
        let ends = self.runs.iter().map(|run| run.start).chain([self.first]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect()
    }
}

pub(crate) struct ConsumeQueue {
    pub key: QueueKey,
    dir: Arc<Path>,
    head: RwLock<Arc<QueueHead>>,
    /// By their number in the row.
    chunks: RwLock<BTreeMap<u64, Chunk>>,
    /// Readers stop here. Storing it publishes the entries below it.
    confirmed_end: AtomicU64,
    /// The entries below this are filled in, whether or not they are confirmed.
    indexed_end: AtomicU64,
    /// The entries below this are on the disk, or will be once the checkpoint under way is.
    synced_end: AtomicU64,
}

/// The queues that readers can find.
pub(crate) type QueueTable = DashMap<QueueKey, Arc<ConsumeQueue>>;

/// A file that a checkpoint must sync.
pub(crate) struct Unsynced(PathBuf, Chunk);

impl Unsynced {
    pub(crate) fn sync(&self, disk: &dyn Disk) -> Result<()> {
        let Self(path, chunk) = self;
        let sync = || chunk.map.prepare_sync().and_then(|()| disk.sync(path, &File::open(path)?));
        sync().map_err(while_trying("sync", path))
    }
}

impl ConsumeQueue {
    pub(crate) fn new(key: QueueKey, dir: &Arc<Path>) -> Self {
        let (head, chunks, confirmed_end, indexed_end, synced_end) = Default::default();
        Self { key, dir: Arc::clone(dir), head, chunks, confirmed_end, indexed_end, synced_end }
    }

    pub(crate) fn path_of(&self, offset: Offset) -> PathBuf {
        self.dir.join(format!("{}-{}-{}", self.key.topic.0, self.key.queue, offset.0 / CHUNK_ENTRIES))
    }

    pub(crate) fn chunk_of(&self, offset: Offset) -> Option<Chunk> {
        self.chunks.read().get(&(offset.0 / CHUNK_ENTRIES)).cloned()
    }

    pub(crate) fn head(&self) -> Arc<QueueHead> {
        Arc::clone(&self.head.read())
    }

    /// Returns the files that are no longer needed.
    pub(crate) fn set_head(&self, head: Arc<QueueHead>) -> Vec<PathBuf> {
        let first_needed = head.first.0 / CHUNK_ENTRIES;
        *self.head.write() = head;
        let mut chunks = self.chunks.write();
        chunks.extract_if(..first_needed, |_, _| true).map(|(_, chunk)| self.path_of(chunk.first)).collect()
    }

    pub(crate) fn confirmed_end(&self) -> Offset {
        Offset(self.confirmed_end.load(Ordering::Acquire))
    }

    pub(crate) fn confirm(&self, end: Offset) {
        self.confirmed_end.store(end.0, Ordering::Release);
    }

    pub(crate) fn indexed_end(&self) -> Offset {
        Offset(self.indexed_end.load(Ordering::Acquire))
    }

    pub(crate) fn set_indexed_end(&self, end: Offset) {
        self.indexed_end.store(end.0, Ordering::Release);
    }

    /// Makes room for some entries, allocating blocks before it maps them.
    pub(crate) fn grow(&self, disk: &dyn Disk, offsets: Range<Offset>) -> Result<()> {
        for (first, entries) in chunks_for(offsets) {
            let index = first.0 / CHUNK_ENTRIES;
            if self.chunks.read().get(&index).is_some_and(|chunk| chunk.end() >= first + entries) {
                continue;
            }
            let (path, len_bytes) =
                (self.path_of(first), entries.next_power_of_two().max(FIRST_ENTRIES) * ENTRY_BYTES);
            let map = || {
                let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
                // A file left by an earlier run may be longer, and all of it will be mapped.
                disk.allocate(&path, &file, file.metadata()?.len().max(len_bytes))?;
                WordMap::open(&file)
            };
            let map = Arc::new(map().map_err(while_trying("extend", &path))?);
            self.chunks.write().insert(index, Chunk { first, map });
        }
        Ok(())
    }

    /// The files with entries below `end` that no earlier call has returned.
    pub(crate) fn take_unsynced(&self, end: Offset) -> Vec<Unsynced> {
        let start = Offset(self.synced_end.swap(end.0, Ordering::Relaxed)).max(self.head().first);
        let unsynced = |(first, _)| Some(Unsynced(self.path_of(first), self.chunk_of(first)?));
        chunks_for(start..end).filter_map(unsynced).collect()
    }

    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.chunks.read().values().map(|chunk| self.path_of(chunk.first)).collect()
    }
}

/// The first offset of each chunk that some offsets fall in, and how many entries it needs for them.
pub(crate) fn chunks_for(offsets: Range<Offset>) -> impl Iterator<Item = (Offset, u64)> {
    let Range { start, end } = offsets;
    let firsts = (start.0 / CHUNK_ENTRIES * CHUNK_ENTRIES..end.0).step_by(CHUNK_ENTRIES as usize);
    firsts.filter(move |_| start < end).map(move |first| (Offset(first), (end.0 - first).min(CHUNK_ENTRIES)))
}
