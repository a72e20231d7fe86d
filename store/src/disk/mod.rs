//! The seam between the store and the file system. Every file call goes through [`Disk`], so a test can watch or fail
//! any of them.

pub(crate) mod durable;
pub(crate) mod mapping;

use std::fmt::Debug;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapRaw};
use rustix::fs::{SeekFrom, seek};

/// The file calls that the store makes. Each provided method is the real call, so a test overrides only what it wants
/// to watch or fail. Where a method takes both, `path` names `file`.
pub trait Disk: Debug + Send + Sync + 'static {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<File> {
        let mut options = File::options();
        match mode {
            OpenMode::Read => options.read(true),
            OpenMode::ReadWrite => options.read(true).write(true),
            OpenMode::CreateOrKeep => options.read(true).write(true).create(true).truncate(false),
            OpenMode::CreateOrEmpty => options.read(true).write(true).create(true).truncate(true),
        };
        options.open(path)
    }

    /// Locks a file or a directory against other processes, without waiting.
    fn try_lock(&self, _path: &Path, file: &File, mode: LockMode) -> Result<(), TryLockError> {
        match mode {
            LockMode::Exclusive => file.try_lock(),
            LockMode::Shared => file.try_lock_shared(),
        }
    }

    fn unlock(&self, _path: &Path, file: &File) -> io::Result<()> {
        file.unlock()
    }

    /// Reads a whole file.
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        fs::read(path)
    }

    /// Fills all of `buffer`, or fails.
    fn read_at(
        &self,
        _path: &Path,
        file: &File,
        buffer: &mut [u8],
        at_byte: u64,
    ) -> io::Result<()> {
        file.read_exact_at(buffer, at_byte)
    }

    /// The first range at or after `from_byte` that is not a hole, and so may hold anything but zeros.
    fn next_data(
        &self,
        _path: &Path,
        file: &File,
        from_byte: u64,
    ) -> io::Result<Option<Range<u64>>> {
        let find = || -> rustix::io::Result<Range<u64>> {
            let start = seek(file, SeekFrom::Data(from_byte))?;
            let end = seek(file, SeekFrom::Hole(start))?;
            Ok(start..end)
        };
        match find() {
            Ok(range) => Ok(Some(range)),
            Err(rustix::io::Errno::NXIO) => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Maps a whole file for reading. The file must not change while the map is read.
    fn map_read_only(&self, _path: &Path, file: &File) -> io::Result<Mmap> {
        mapping::map_read_only(file)
    }

    /// Maps a whole file for reading and writing.
    fn map_writable(&self, _path: &Path, file: &File) -> io::Result<MmapRaw> {
        MmapRaw::map_raw(file)
    }

    /// Grows `file` to `len_bytes`, all of it backed by blocks, so that a later write or a touch
    /// through a map cannot find the disk full.
    fn allocate(&self, _path: &Path, file: &File, len_bytes: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(
            file,
            rustix::fs::FallocateFlags::empty(),
            0,
            len_bytes,
        )?)
    }

    fn set_len(&self, _path: &Path, file: &File, len_bytes: u64) -> io::Result<()> {
        file.set_len(len_bytes)
    }

    fn write_at(&self, _path: &Path, file: &File, bytes: &[u8], at_byte: u64) -> io::Result<()> {
        file.write_all_at(bytes, at_byte)
    }

    /// Writes all of `bytes` where the last such write to `file` ended.
    fn append(&self, _path: &Path, mut file: &File, bytes: &[u8]) -> io::Result<()> {
        file.write_all(bytes)
    }

    /// Makes the contents of `file` durable.
    fn sync(&self, _path: &Path, file: &File) -> io::Result<()> {
        file.sync_data()
    }

    /// Makes the names in a directory durable.
    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    /// Makes a file or a directory durable, with all its metadata. This is for the backups that are made before a log
    /// is cut, which are no part of the running store.
    fn sync_backup(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        fs::metadata(path)
    }

    /// The entries of a directory, in no order.
    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let is_file = entry.file_type().is_ok_and(|kind| kind.is_file());
            entries.push(DirEntry {
                path: entry.path(),
                is_file,
            });
        }
        Ok(entries)
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::copy(from, to)?;
        Ok(())
    }

    fn hard_link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir_all(path)
    }

    /// Measures the file system that holds `dir`.
    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        let rustix::fs::StatVfs {
            f_frsize,
            f_blocks,
            f_bavail,
            ..
        } = rustix::fs::statvfs(dir)?;
        Ok(DiskSpace {
            total_bytes: f_blocks.saturating_mul(f_frsize),
            available_bytes: f_bavail.saturating_mul(f_frsize),
        })
    }
}

impl dyn Disk {
    pub(crate) fn exists(&self, path: &Path) -> bool {
        self.metadata(path).is_ok()
    }

    /// The size of a file, or 0 if there is none.
    pub(crate) fn len_or_zero(&self, path: &Path) -> u64 {
        self.metadata(path).map_or(0, |metadata| metadata.len())
    }

    /// Opens a file and maps it for reading.
    pub(crate) fn open_mapped(&self, path: &Path) -> io::Result<Mmap> {
        let file = self.open(path, OpenMode::Read)?;
        self.map_read_only(path, &file)
    }
}

/// How [`Disk::open`] opens a file. The modes that create one allow reading and writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    Read,
    ReadWrite,
    /// Creates the file, or keeps the contents of one that exists.
    CreateOrKeep,
    /// Creates the file, or empties one that exists.
    CreateOrEmpty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    Exclusive,
    /// Keeps out only an exclusive lock.
    Shared,
}

/// What [`Disk::list`] finds.
#[derive(Clone, Debug)]
pub struct DirEntry {
    pub path: PathBuf,
    /// Whether it is a regular file, and not a link or a directory.
    pub is_file: bool,
}

/// The size of the file system that holds a store, and what is free in it.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

/// The disk as it is.
#[derive(Debug)]
pub struct RealDisk;

impl Disk for RealDisk {}

/// Adapts [`Disk::append`] to [`Write`], so that it can be buffered.
pub(crate) struct FileWriter<'a> {
    pub disk: &'a dyn Disk,
    pub path: &'a Path,
    pub file: &'a File,
}

impl Write for FileWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.append(self.path, self.file, bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
