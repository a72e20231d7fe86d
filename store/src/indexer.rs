//! The writing side of the ConsumeQueues.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::error::while_trying;
use crate::format::{Record, Slot};
use crate::image::QueueImage;
use crate::queue::{Chunk, ConsumeQueue, ENTRY_BYTES, Entry, QueueTable, Unsynced, chunks_for};
use crate::{Disk, Offset, QueueKey, Result};

struct QueueTail {
    queue: Arc<ConsumeQueue>,
    end: Offset,
    /// The next entry's running total.
    bytes: u64,
    /// The chunk that the last entry went to.
    chunk: Option<Chunk>,
    /// Has entries that no batch has announced yet.
    touched: bool,
}

pub struct Indexer {
    pub(crate) dir: Arc<Path>,
    pub(crate) table: Arc<QueueTable>,
    pub(crate) last_store_time_ms: i64,
    disk: Arc<dyn Disk>,
    tails: FxHashMap<QueueKey, QueueTail>,
    touched: Vec<QueueKey>,
    /// They go at the next checkpoint, which will not need them.
    pub(crate) obsolete_files: Vec<PathBuf>,
}

impl Indexer {
    pub(crate) fn new(data_dir: &Path, disk: Arc<dyn Disk>) -> Result<Self> {
        let dir: Arc<Path> = data_dir.join("consumequeue").into();
        fs::create_dir_all(&dir).map_err(while_trying("create", &dir))?;
        let (table, tails, touched, obsolete_files) = Default::default();
        Ok(Self { dir, table, last_store_time_ms: 0, disk, tails, touched, obsolete_files })
    }

    /// The offset that a queue's next message will get.
    pub fn end_offset(&self, queue: QueueKey) -> Offset {
        self.tails.get(&queue).map_or(Offset(0), |tail| tail.end)
    }

    /// Lets the next store time be lower than the last, because the clock has been set.
    pub fn restart_store_times(&mut self) {
        self.last_store_time_ms = 0;
    }

    pub(crate) fn queue_count(&self) -> usize {
        self.tails.len()
    }

    /// Forgets queues for good. Their keys must not be used again.
    pub fn remove_queues(&mut self, is_removed: impl Fn(QueueKey) -> bool) {
        for (key, tail) in self.tails.extract_if(|key, _| is_removed(*key)) {
            self.table.remove(&key);
            self.obsolete_files.extend(tail.queue.files());
        }
    }

    fn tail(&mut self, key: QueueKey) -> &mut QueueTail {
        self.tails.entry(key).or_insert_with(|| {
            let queue = Arc::new(ConsumeQueue::new(key, &self.dir));
            self.table.insert(key, Arc::clone(&queue));
            QueueTail { queue, end: Offset(0), bytes: 0, chunk: None, touched: false }
        })
    }

    /// Once this succeeds, indexing those offsets cannot fail.
    pub(crate) fn reserve(&mut self, queue: QueueKey, offsets: Range<Offset>) -> Result<()> {
        let chunk = self.tails.get(&queue).and_then(|tail| tail.chunk.as_ref());
        if chunk.is_some_and(|chunk| chunk.covers(&offsets)) {
            return Ok(());
        }
        let disk = Arc::clone(&self.disk);
        self.tail(queue).queue.grow(&*disk, offsets)
    }

    /// Points a slot at its record.
    pub(crate) fn index(&mut self, slot: Slot, record: Record<'_>) -> Result<()> {
        self.last_store_time_ms = self.last_store_time_ms.max(slot.store_time_ms);
        let (position, tag_hash, record_bytes) = (record.position, slot.tag_hash, record.bytes.len() as u32);
        loop {
            if let Some(tail) = self.tails.get_mut(&slot.queue)
                && let entry = (Entry { position, tag_hash, record_bytes, bytes_before: tail.bytes })
                && tail.chunk.as_ref().is_some_and(|chunk| chunk.set(slot.offset, entry))
            {
                (tail.end, tail.bytes) = (tail.end.max(slot.offset + 1), entry.bytes_through());
                if !std::mem::replace(&mut tail.touched, true) {
                    self.touched.push(slot.queue);
                }
                return Ok(());
            }
            self.reserve(slot.queue, slot.offset..slot.offset + 1)?;
            let tail = self.tail(slot.queue);
            tail.chunk = tail.queue.chunk_of(slot.offset);
        }
    }

    /// The queues that have grown since the last call, and their ends.
    pub(crate) fn take_touched(&mut self) -> Vec<(Arc<ConsumeQueue>, Offset)> {
        let take = |key| {
            let tail = self.tails.get_mut(&key)?;
            tail.touched = false;
            tail.queue.set_indexed_end(tail.end);
            Some((Arc::clone(&tail.queue), tail.end))
        };
        self.touched.drain(..).filter_map(take).collect()
    }

    pub(crate) fn images(&self) -> Vec<QueueImage> {
        let image = |(key, tail): (&QueueKey, &QueueTail)| QueueImage {
            key: *key,
            head: tail.queue.head(),
            end: tail.end,
        };
        let mut images: Vec<_> = self.tails.iter().map(image).collect();
        images.sort_unstable_by_key(|image| image.key);
        images
    }

    pub(crate) fn take_unsynced(&self) -> Vec<Unsynced> {
        self.tails.values().flat_map(|tail| tail.queue.take_unsynced(tail.end)).collect()
    }

    /// Gives a queue a new head, and its end too if the log has none of its messages left.
    pub(crate) fn trim(&mut self, QueueImage { key, head, end }: QueueImage) {
        let tail = self.tail(key);
        let obsolete = tail.queue.set_head(head);
        // It may be one of those, and would keep its blocks.
        tail.chunk = None;
        if tail.end < end {
            (tail.end, tail.touched) = (end, true);
            self.touched.push(key);
        }
        self.obsolete_files.extend(obsolete);
    }

    /// Adopts the files of a queue that a checkpoint says are durable.
    pub(crate) fn restore(&mut self, image: QueueImage) -> io::Result<()> {
        let (key, offsets) = (image.key, image.head.first..image.end);
        self.trim(image);
        for (first, entries) in chunks_for(offsets.clone()) {
            let path = self.tail(key).queue.path_of(first);
            if fs::metadata(&path)?.len() < entries * ENTRY_BYTES {
                return Err(io::Error::other(format!("{} is too short", path.display())));
            }
        }
        self.reserve(key, offsets.clone()).map_err(io::Error::other)?;
        let (tail, last) = (self.tail(key), Offset(offsets.end - Offset(1)));
        drop(tail.queue.take_unsynced(offsets.end));
        tail.bytes =
            tail.queue.chunk_of(last).and_then(|chunk| chunk.get(last)).unwrap_or_default().bytes_through();
        Ok(())
    }

    /// Deletes the files that belong to no known queue.
    pub(crate) fn sweep(&mut self) -> Result<()> {
        self.obsolete_files.clear();
        let known: HashSet<_> = self.tails.values().flat_map(|tail| tail.queue.files()).collect();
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
