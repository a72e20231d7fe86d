//! The checkpoint: derived state as of one unit, so that start-up replays only what came after.
//! Losing it costs time and nothing else.
//!
//! ```text
//! magic, format version u32, store id, last unit u64, last store time i64,
//! queue count u32, (topic u32, queue u32, end u64)..., (length u32, event)..., CRC-32 of all before
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut};
use uuid::Uuid;

use crate::error::while_trying;
use crate::mapping::map_read_only;
use crate::queue::ConsumeQueue;
use crate::replay::Derived;
use crate::{Disk, FORMAT_VERSION, Indexer, Machine, Offset, Position, QueueKey, Result, TopicId};

const MAGIC: &[u8; 8] = b"mrmq-ckp";
const WRITE_BYTES: usize = 256 << 10;

pub(crate) fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("checkpoint")
}

fn prefix(store_id: Uuid) -> Vec<u8> {
    [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), store_id.as_bytes()].concat()
}

/// What a checkpoint will say, taken on the writer's thread and saved on another.
pub(crate) struct Snapshot<M> {
    state: M,
    last_unit: Position,
    last_store_time_ms: i64,
    index_dir: Arc<Path>,
    queues: Vec<(Arc<ConsumeQueue>, Offset)>,
    removed: Vec<Arc<ConsumeQueue>>,
}

impl<M: Machine> Snapshot<M> {
    /// `None` while the log is empty.
    pub(crate) fn take(derived: &mut Derived<M>) -> Option<Self> {
        Some(Self {
            last_unit: derived.last_unit?,
            state: derived.state.clone(),
            last_store_time_ms: derived.indexer.last_store_time_ms,
            index_dir: Arc::clone(&derived.indexer.dir),
            queues: derived.indexer.queues(),
            removed: std::mem::take(&mut derived.indexer.removed),
        })
    }

    pub(crate) fn sync_indexes(&self, disk: &dyn Disk) -> Result<()> {
        self.queues.iter().try_for_each(|(queue, end)| queue.sync(disk, *end))?;
        disk.sync_dir(&self.index_dir).map_err(while_trying("sync", &self.index_dir))
    }

    /// Replaces the checkpoint. The log and the indexes must be durable as far as this snapshot.
    pub(crate) fn publish(&self, disk: &dyn Disk, data_dir: &Path, store_id: Uuid) -> Result<()> {
        let path = path_in(data_dir);
        let scratch = path.with_extension("tmp");
        let publish = || {
            let file = File::create(&scratch)?;
            self.write(store_id, |bytes, at_byte| disk.write_at(&scratch, &file, bytes, at_byte))?;
            disk.sync(&scratch, &file)?;
            fs::rename(&scratch, &path)?;
            disk.sync_dir(data_dir)?;
            self.removed.iter().flat_map(|queue| queue.files()).try_for_each(fs::remove_file)
        };
        publish().map_err(while_trying("write", &path))
    }

    fn write(&self, store_id: Uuid, write_at: impl Fn(&[u8], u64) -> io::Result<()>) -> io::Result<()> {
        let mut buffer = prefix(store_id);
        buffer.put_u64_le(self.last_unit.0);
        buffer.put_i64_le(self.last_store_time_ms);
        buffer.put_u32_le(self.queues.len() as u32);
        for (queue, end) in &self.queues {
            buffer.put_u32_le(queue.key().topic.0);
            buffer.put_u32_le(queue.key().queue);
            buffer.put_u64_le(end.0);
        }
        let (mut checksum, mut written_bytes, mut result) = (crc32fast::Hasher::new(), 0, Ok(()));
        self.state.snapshot(&mut |event| {
            buffer.put_u32_le(event.len() as u32);
            buffer.put_slice(event);
            if buffer.len() >= WRITE_BYTES {
                checksum.update(&buffer);
                if result.is_ok() {
                    result = write_at(&buffer, written_bytes);
                }
                written_bytes += buffer.len() as u64;
                buffer.clear();
            }
        });
        result?;
        checksum.update(&buffer);
        buffer.put_u32_le(checksum.finalize());
        write_at(&buffer, written_bytes)
    }
}

/// A checkpoint file that is intact and is this store's.
pub(crate) struct Checkpoint {
    map: memmap2::Mmap,
    body: std::ops::Range<usize>,
    /// The log was durable to the end of the unit that begins here.
    pub last_unit: Position,
}

impl Checkpoint {
    pub(crate) fn open(data_dir: &Path, store_id: Uuid) -> io::Result<Self> {
        let map = map_read_only(&File::open(path_in(data_dir))?)?;
        let intact = map
            .split_last_chunk()
            .filter(|(covered, checksum)| crc32fast::hash(covered).to_le_bytes() == **checksum);
        let (covered, _) = intact.ok_or_else(|| io::Error::other("it fails its checksum"))?;
        let ours = covered.strip_prefix(&*prefix(store_id));
        let mut rest = ours.ok_or_else(|| io::Error::other("it is of another store or format"))?;
        let last_unit = Position(rest.try_get_u64_le()?);
        Ok(Self { body: covered.len() - rest.len()..covered.len(), map, last_unit })
    }

    pub(crate) fn restore<M: Machine>(&self, indexer: Indexer) -> io::Result<Derived<M>> {
        let mut derived = Derived::<M> { last_unit: Some(self.last_unit), ..Derived::new(indexer) };
        let mut rest = &self.map[self.body.clone()];
        derived.indexer.last_store_time_ms = rest.try_get_i64_le()?;
        for _ in 0..rest.try_get_u32_le()? {
            let queue = QueueKey { topic: TopicId(rest.try_get_u32_le()?), queue: rest.try_get_u32_le()? };
            derived.indexer.restore(queue, Offset(rest.try_get_u64_le()?))?;
        }
        while !rest.is_empty() {
            let len = rest.try_get_u32_le()? as usize;
            let event = rest.split_off(..len).ok_or(io::ErrorKind::UnexpectedEof)?;
            derived.state.apply(Position(0), event, &mut derived.indexer).map_err(io::Error::other)?;
        }
        Ok(derived)
    }
}
