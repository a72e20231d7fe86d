//! A log that its source has trimmed past, and that must make way for a fresh copy. Until that copy is whole, this is
//! the only second one of what it holds, so it is kept as a data directory of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::error::while_trying;
use crate::segment::{DIR_NAME, SegmentFile};
use crate::{Disk, Options, RealDisk, Result};

fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join("superseded")
}

/// The caller may then cut the first segment, and must only remove the others. On a full disk, nothing is kept.
pub(crate) fn keep(options: &Options, segments: &[SegmentFile]) -> Result<()> {
    let (disk, kept) = (&*options.disk, path_in(&options.dir));
    let dir = kept.join(DIR_NAME);
    discard(options);
    let keep = || {
        fs::create_dir_all(&dir)?;
        for (index, segment) in segments.iter().enumerate() {
            let path = dir.join(segment.path.file_name().unwrap_or_default());
            match index {
                0 => fs::copy(&segment.path, &path).and_then(|_| File::open(&path)?.sync_all())?,
                _ => fs::hard_link(&segment.path, &path)?,
            }
        }
        [&dir, &kept].into_iter().try_for_each(|dir| RealDisk.sync_dir(dir))?;
        disk.sync_dir(&options.dir)
    };
    match keep().map_err(while_trying("keep the old log in", &kept)) {
        Err(error) if error.is_disk_full() => {
            discard(options);
            Ok(())
        }
        outcome => outcome,
    }
}

/// Once the copy is whole, or cannot become so without the room.
pub(crate) fn discard(options: &Options) {
    drop(fs::remove_dir_all(path_in(&options.dir)));
}
