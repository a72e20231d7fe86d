//! How far this store's own disk holds the log, for when the log cannot say.
//!
//! A unit notes how far its *writer* had flushed. That means nothing for a copy, nor for a tail that is being
//! cut off, and recovery would take a torn tail there for damage. While this file exists, recovery believes
//! it instead. It is updated after a sync and never synced itself, so it may be behind but is never ahead.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::while_trying;
use crate::recovery::remove_durably;
use crate::{Disk, Position, Result};

pub(crate) struct Watermark {
    path: PathBuf,
    file: File,
}

fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("flushed")
}

fn encode(position: Position) -> Vec<u8> {
    let bytes = position.0.to_le_bytes();
    [&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat()
}

impl Watermark {
    pub(crate) fn create(disk: &dyn Disk, data_dir: &Path, flushed: Position) -> Result<Self> {
        let path = path_in(data_dir);
        let create = || -> io::Result<File> {
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            disk.write_at(&path, &file, &encode(flushed), 0)?;
            disk.sync(&path, &file).and_then(|()| disk.sync_dir(data_dir)).map(|()| file)
        };
        Ok(Self { file: create().map_err(while_trying("write", &path))?, path })
    }

    pub(crate) fn raise(&self, disk: &dyn Disk, flushed: Position) {
        // If this fails, the mark is only further behind.
        drop(disk.write_at(&self.path, &self.file, &encode(flushed), 0));
    }

    /// One that is unreadable vouches for nothing.
    pub(crate) fn read(data_dir: &Path) -> Option<Position> {
        let bytes = fs::read(path_in(data_dir)).ok()?;
        let position = bytes.first_chunk().map(|first| Position(u64::from_le_bytes(*first)));
        Some(position.filter(|position| encode(*position) == bytes).unwrap_or_default())
    }

    /// The whole log must be durable.
    pub(crate) fn remove(disk: &dyn Disk, data_dir: &Path) -> Result<()> {
        remove_durably(disk, data_dir, &path_in(data_dir))
    }
}
