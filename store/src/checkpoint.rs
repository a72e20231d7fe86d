//! The checkpoint: derived state as of one unit, so that start-up replays only what came after.
//! Losing it costs time and nothing else.
//!
//! ```text
//! magic, format version u32, store id, last unit u64, (length u32, item of an image)..., CRC-32 of all before
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut};
use uuid::Uuid;

use crate::error::while_trying;
use crate::image::{Image, Item};
use crate::mapping::map_read_only;
use crate::queue::Unsynced;
use crate::replay::Derived;
use crate::{Disk, FORMAT_VERSION, Machine, Position, Result};

const MAGIC: &[u8; 8] = b"mrmq-ckp";
const WRITE_BYTES: usize = 256 << 10;

pub(crate) fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("checkpoint")
}

fn prefix(version: u32, store_id: Uuid) -> Vec<u8> {
    [&MAGIC[..], &version.to_le_bytes(), store_id.as_bytes()].concat()
}

/// What a checkpoint will say, taken on the writer's thread and saved on another.
pub(crate) struct Snapshot<M> {
    pub image: Image<M>,
    last_unit: Position,
    index_dir: Arc<Path>,
    unsynced: Vec<Unsynced>,
    pub obsolete_files: Vec<PathBuf>,
}

impl<M: Machine> Snapshot<M> {
    /// Its indexes must then be synced, or no later checkpoint may be published.
    pub(crate) fn take(derived: &mut Derived<M>) -> Option<Self> {
        Some(Self {
            last_unit: derived.last_unit?,
            image: derived.image()?,
            index_dir: Arc::clone(&derived.indexer.dir),
            unsynced: derived.indexer.take_unsynced(),
            obsolete_files: std::mem::take(&mut derived.indexer.obsolete_files),
        })
    }

    pub(crate) fn sync_indexes(&self, disk: &dyn Disk) -> Result<()> {
        self.unsynced.iter().try_for_each(|file| file.sync(disk))?;
        disk.sync_dir(&self.index_dir).map_err(while_trying("sync", &self.index_dir))
    }

    /// Replaces the checkpoint. The log and the indexes must be durable as far as this snapshot.
    pub(crate) fn publish(&self, disk: &dyn Disk, data_dir: &Path, store_id: Uuid) -> Result<()> {
        let path = path_in(data_dir);
        let write = |scratch: &Path, file: &File| {
            self.write(store_id, |bytes, at| disk.write_at(scratch, file, bytes, at))
        };
        replace_durably(disk, &path, write).map_err(while_trying("write", &path))
    }

    fn write(&self, store_id: Uuid, write_at: impl Fn(&[u8], u64) -> io::Result<()>) -> io::Result<()> {
        let mut buffer = prefix(FORMAT_VERSION, store_id);
        buffer.put_u64_le(self.last_unit.0);
        let (mut checksum, mut written_bytes, mut result) = (crc32fast::Hasher::new(), 0, Ok(()));
        self.image.emit(&mut |item| {
            let start = buffer.len() + size_of::<u32>();
            buffer.put_u32_le(0);
            item.encode(&mut buffer);
            let len = (buffer.len() - start) as u32;
            buffer[start - size_of::<u32>()..start].copy_from_slice(&len.to_le_bytes());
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

/// Writes a file under another name first, so that one with its real name is always whole.
pub(crate) fn replace_durably(
    disk: &dyn Disk,
    path: &Path,
    write: impl FnOnce(&Path, &File) -> io::Result<()>,
) -> io::Result<()> {
    let scratch = path.with_extension("tmp");
    let file = File::create(&scratch)?;
    let written = write(&scratch, &file).and_then(|()| disk.sync(&scratch, &file));
    written.inspect_err(|_| drop(fs::remove_file(&scratch)))?;
    fs::rename(&scratch, path)?;
    path.parent().into_iter().try_for_each(|dir| disk.sync_dir(dir))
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
        let ours = (1..=FORMAT_VERSION).find_map(|version| covered.strip_prefix(&*prefix(version, store_id)));
        let mut rest = ours.ok_or_else(|| io::Error::other("it is of another store or format"))?;
        let last_unit = Position(rest.try_get_u64_le()?);
        Ok(Self { body: covered.len() - rest.len()..covered.len(), map, last_unit })
    }

    /// `derived` must be new. `end` is that of the last unit.
    pub(crate) fn restore<M: Machine>(
        &self,
        mut derived: Derived<M>,
        end: Position,
    ) -> io::Result<Derived<M>> {
        let (mut image, mut rest) = (Image::<M>::default(), &self.map[self.body.clone()]);
        while !rest.is_empty() {
            let len = rest.try_get_u32_le()? as usize;
            match Item::decode(rest.split_off(..len).ok_or(io::ErrorKind::UnexpectedEof)?)? {
                Item::Event(event) => {
                    derived.state.apply(Position(0), event, &mut derived.indexer).map_err(io::Error::other)?
                }
                item if item.is_within(end) => image.add(item),
                _ => return Err(io::Error::other("it points beyond the log")),
            }
        }
        image.queues.into_iter().try_for_each(|queue| derived.indexer.restore(queue))?;
        (derived.last_unit, derived.indexer.last_store_time_ms) =
            (Some(self.last_unit), image.last_store_time_ms);
        *derived.head.write() = image.head;
        Ok(derived)
    }
}
