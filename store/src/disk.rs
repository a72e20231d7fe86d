//! The seam between the store and the disk, where tests inject faults.

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The calls that decide what survives a crash. Each provided method is the real one, so a test
/// overrides only what it wants to watch or fail. `path` names `file`.
pub trait Disk: Debug + Send + Sync + 'static {
    /// Grows `file` to `len_bytes`, all of it backed by blocks, so that a later write or a touch
    /// through a map cannot find the disk full.
    fn allocate(&self, _path: &Path, file: &File, len_bytes: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len_bytes)?)
    }

    fn write_at(&self, _path: &Path, file: &File, bytes: &[u8], at_byte: u64) -> io::Result<()> {
        file.write_all_at(bytes, at_byte)
    }

    /// Makes the contents of `file` durable.
    fn sync(&self, _path: &Path, file: &File) -> io::Result<()> {
        file.sync_data()
    }

    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        let rustix::fs::StatVfs { f_frsize, f_blocks, f_bavail, .. } = rustix::fs::statvfs(dir)?;
        Ok(DiskSpace {
            total_bytes: f_blocks.saturating_mul(f_frsize),
            available_bytes: f_bavail.saturating_mul(f_frsize),
        })
    }

    /// Makes the names in a directory durable.
    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }
}

/// Of the file system that holds a store.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

/// The disk as it is.
#[derive(Debug)]
pub struct RealDisk;

impl Disk for RealDisk {}
