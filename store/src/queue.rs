//! ConsumeQueues: for each queue, the log position and tag hash of the message at each offset.
//!
//! A queue is a row of files, each of up to [`CHUNK_ENTRIES`] entries. The last starts at one page
//! and doubles as it fills. Entries are changed in place, through maps that hold no descriptor.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use parking_lot::RwLock;

use crate::error::while_trying;
use crate::format::Slot;
use crate::mapping::WordMap;
use crate::{Disk, Offset, Position, QueueKey, Result};

const CHUNK_ENTRIES: u64 = 1 << 20;
const FIRST_ENTRIES: u64 = 256;
const ENTRY_BYTES: u64 = 16;

/// One file of a queue, as it was mapped.
#[derive(Clone)]
pub(crate) struct Chunk {
    first: Offset,
    map: Arc<WordMap>,
}

impl Chunk {
    fn end(&self) -> Offset {
        self.first + self.map.words().len() as u64 / 2
    }

    fn entry(&self, offset: Offset) -> Option<&[AtomicU64; 2]> {
        let index = usize::try_from(offset.0.checked_sub(self.first.0)?).ok()?;
        self.map.words().as_chunks().0.get(index)
    }

    /// The position and the tag hash at `offset`, if this chunk reaches that far.
    pub(crate) fn get(&self, offset: Offset) -> Option<(Position, u32)> {
        let [position, tag_hash] =
            self.entry(offset)?.each_ref().map(|word| u64::from_le(word.load(Ordering::Relaxed)));
        Some((Position(position), tag_hash as u32))
    }
}

pub(crate) struct ConsumeQueue {
    key: QueueKey,
    dir: Arc<Path>,
    chunks: RwLock<Vec<Chunk>>,
    /// Readers stop here. Storing it publishes the entries below it.
    confirmed_end: AtomicU64,
    /// The entries below this are filled in, whether or not they are confirmed.
    indexed_end: AtomicU64,
    /// The entries below this are on the disk.
    synced_end: AtomicU64,
}

impl ConsumeQueue {
    fn new(key: QueueKey, dir: &Arc<Path>) -> Self {
        Self {
            key,
            dir: Arc::clone(dir),
            chunks: RwLock::default(),
            confirmed_end: 0.into(),
            indexed_end: 0.into(),
            synced_end: 0.into(),
        }
    }

    pub(crate) fn key(&self) -> QueueKey {
        self.key
    }

    pub(crate) fn path_of(&self, offset: Offset) -> PathBuf {
        self.dir.join(format!("{}-{}-{}", self.key.topic.0, self.key.queue, offset.0 / CHUNK_ENTRIES))
    }

    pub(crate) fn chunk_of(&self, offset: Offset) -> Option<Chunk> {
        self.chunks.read().get((offset.0 / CHUNK_ENTRIES) as usize).cloned()
    }

    pub(crate) fn confirmed_end(&self) -> Offset {
        Offset(self.confirmed_end.load(Ordering::Acquire))
    }

    pub(crate) fn confirm(&self, end: Offset) {
        self.confirmed_end.store(end.0, Ordering::Release);
    }

    /// How many of the queue's messages, confirmed or not, lie below a position in the log.
    pub(crate) fn offset_at_position(&self, position: Position) -> Offset {
        let (mut low, mut high) = (Offset(0), self.indexed_end());
        while low < high {
            let middle = low + (high - low) / 2;
            match self.chunk_of(middle).and_then(|chunk| chunk.get(middle)) {
                Some((found, _)) if found < position => low = middle + 1,
                _ => high = middle,
            }
        }
        low
    }

    pub(crate) fn indexed_end(&self) -> Offset {
        Offset(self.indexed_end.load(Ordering::Acquire))
    }

    fn capacity(&self) -> Offset {
        self.chunks.read().last().map_or(Offset(0), Chunk::end)
    }

    /// Makes room for the entries below `end`, allocating blocks before it maps them.
    fn grow(&self, disk: &dyn Disk, end: Offset) -> Result<()> {
        while self.capacity() < end {
            let index = self.capacity().0 / CHUNK_ENTRIES;
            let first = Offset(index * CHUNK_ENTRIES);
            let entries = (end - first).next_power_of_two().clamp(FIRST_ENTRIES, CHUNK_ENTRIES);
            let path = self.path_of(first);
            let map = || {
                let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
                // A file left by an earlier run may be longer, and all of it will be mapped.
                disk.allocate(&path, &file, file.metadata()?.len().max(entries * ENTRY_BYTES))?;
                WordMap::open(&file)
            };
            let map = Arc::new(map().map_err(while_trying("extend", &path))?);
            let mut chunks = self.chunks.write();
            chunks.truncate(index as usize);
            chunks.push(Chunk { first, map });
        }
        Ok(())
    }

    /// Makes the entries below `end` durable.
    pub(crate) fn sync(&self, disk: &dyn Disk, end: Offset) -> Result<()> {
        let mut next = Offset(self.synced_end.load(Ordering::Relaxed));
        while let Some(chunk) = self.chunk_of(next).filter(|_| next < end) {
            let path = self.path_of(next);
            let sync = || chunk.map.prepare_sync().and_then(|()| disk.sync(&path, &File::open(&path)?));
            sync().map_err(while_trying("sync", &path))?;
            next = chunk.first + CHUNK_ENTRIES;
        }
        self.synced_end.store(end.0, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.chunks.read().iter().map(|chunk| self.path_of(chunk.first)).collect()
    }
}

/// The queues that readers can find.
pub(crate) type QueueTable = DashMap<QueueKey, Arc<ConsumeQueue>>;

struct QueueTail {
    queue: Arc<ConsumeQueue>,
    end: Offset,
    /// The chunk that the last entry went to.
    chunk: Option<Chunk>,
    /// Has entries that no batch has announced yet.
    touched: bool,
}

/// The writing side of the ConsumeQueues.
pub struct Indexer {
    pub(crate) dir: Arc<Path>,
    pub(crate) table: Arc<QueueTable>,
    pub(crate) last_store_time_ms: i64,
    disk: Arc<dyn Disk>,
    tails: BTreeMap<QueueKey, QueueTail>,
    touched: Vec<QueueKey>,
    /// Their files go once a checkpoint no longer names them.
    pub(crate) removed: Vec<Arc<ConsumeQueue>>,
}

impl Indexer {
    pub(crate) fn new(data_dir: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        let dir: Arc<Path> = data_dir.join("consumequeue").into();
        fs::create_dir_all(&dir).map_err(while_trying("create", &dir))?;
        let (table, tails) = Default::default();
        Ok(Self { dir, table, last_store_time_ms: 0, disk, tails, touched: Vec::new(), removed: Vec::new() })
    }

    /// The offset that a queue's next message will get.
    pub fn end_offset(&self, queue: QueueKey) -> Offset {
        self.tails.get(&queue).map_or(Offset(0), |tail| tail.end)
    }

    /// Forgets queues for good. Their keys must not be used again.
    pub fn remove_queues(&mut self, is_removed: impl Fn(QueueKey) -> bool) {
        for (key, tail) in self.tails.extract_if(.., |key, _| is_removed(*key)) {
            self.table.remove(&key);
            self.removed.push(tail.queue);
        }
    }

    fn tail(&mut self, key: QueueKey) -> &mut QueueTail {
        self.tails.entry(key).or_insert_with(|| {
            let queue = Arc::new(ConsumeQueue::new(key, &self.dir));
            self.table.insert(key, Arc::clone(&queue));
            QueueTail { queue, end: Offset(0), chunk: None, touched: false }
        })
    }

    /// Once this succeeds, indexing up to `end` cannot fail.
    pub(crate) fn reserve(&mut self, queue: QueueKey, end: Offset) -> Result<()> {
        let disk = Arc::clone(&self.disk);
        self.tail(queue).queue.grow(&*disk, end)
    }

    /// Points a slot at the record at `position`.
    pub(crate) fn index(&mut self, slot: Slot, position: Position) -> Result<()> {
        self.last_store_time_ms = self.last_store_time_ms.max(slot.store_time_ms);
        loop {
            if let Some(tail) = self.tails.get_mut(&slot.queue)
                && let Some([stored_position, tag_hash]) =
                    tail.chunk.as_ref().and_then(|chunk| chunk.entry(slot.offset))
            {
                stored_position.store(position.0.to_le(), Ordering::Relaxed);
                tag_hash.store(u64::from(slot.tag_hash).to_le(), Ordering::Relaxed);
                tail.end = tail.end.max(slot.offset + 1);
                if !std::mem::replace(&mut tail.touched, true) {
                    self.touched.push(slot.queue);
                }
                return Ok(());
            }
            self.reserve(slot.queue, slot.offset + 1)?;
            let tail = self.tail(slot.queue);
            tail.chunk = tail.queue.chunk_of(slot.offset);
        }
    }

    /// The queues that have grown since the last call, and their ends.
    pub(crate) fn take_touched(&mut self) -> Vec<(Arc<ConsumeQueue>, Offset)> {
        let take = |key| {
            let tail = self.tails.get_mut(&key)?;
            tail.touched = false;
            tail.queue.indexed_end.store(tail.end.0, Ordering::Release);
            Some((Arc::clone(&tail.queue), tail.end))
        };
        self.touched.drain(..).filter_map(take).collect()
    }

    pub(crate) fn queues(&self) -> Vec<(Arc<ConsumeQueue>, Offset)> {
        self.tails.values().map(|tail| (Arc::clone(&tail.queue), tail.end)).collect()
    }

    /// Adopts the files of a queue that a checkpoint says is durable up to `end`.
    pub(crate) fn restore(&mut self, key: QueueKey, end: Offset) -> io::Result<()> {
        let tail = self.tail(key);
        for first in (0..end.0).step_by(CHUNK_ENTRIES as usize).map(Offset) {
            let path = tail.queue.path_of(first);
            if fs::metadata(&path)?.len() < (end - first).min(CHUNK_ENTRIES) * ENTRY_BYTES {
                return Err(io::Error::other(format!("{} is too short", path.display())));
            }
        }
        tail.end = end;
        tail.queue.confirm(end);
        tail.queue.indexed_end.store(end.0, Ordering::Release);
        tail.queue.synced_end.store(end.0, Ordering::Relaxed);
        self.reserve(key, end).map_err(io::Error::other)
    }

    /// Deletes the files that belong to no known queue.
    pub(crate) fn sweep(&self) -> Result<()> {
        let known: std::collections::HashSet<_> =
            self.tails.values().flat_map(|tail| tail.queue.files()).collect();
        let sweep = || {
            fs::read_dir(&self.dir)?.try_for_each(|entry| {
                let entry = entry?;
                let is_stray = entry.file_type()?.is_file() && !known.contains(&entry.path());
                if is_stray { fs::remove_file(entry.path()) } else { Ok(()) }
            })
        };
        sweep().map_err(while_trying("clean", &self.dir))
    }
}
