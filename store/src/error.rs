//! What can go wrong in the store. An error that a job's caller can get says whether the job's writes are stored.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::format::FORMAT_VERSION;
use crate::ids::Position;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },

    #[error(
        "the data directory {} is locked by another process; stop that one, or choose another --data-dir",
        dir.display()
    )]
    Locked { dir: PathBuf },

    #[error(
        "{} has store format {found}, and this version reads up to format {FORMAT_VERSION}; run a newer mrmq",
        path.display()
    )]
    NewerFormat { path: PathBuf, found: u32 },

    #[error(
        "the record at position {position} is not one that this version knows ({cause}); run a newer mrmq"
    )]
    UnknownRecord { position: Position, cause: String },

    #[error(
        "the CommitLog is damaged in {} at position {position}: {cause}. Restore it from a backup, or stop the \
         broker and run `mrmq store repair`",
        path.display()
    )]
    Damaged {
        path: PathBuf,
        position: Position,
        cause: &'static str,
    },

    #[error("the index {} disagrees with the CommitLog; stop the broker and delete it, and it will be rebuilt", path.display())]
    IndexDamaged { path: PathBuf },

    #[error("that message has been removed, because it was past its retention")]
    Trimmed,

    /// The job was run, and wrote nothing.
    #[error("the disk that holds {} is full", dir.display())]
    DiskFull { dir: PathBuf },

    /// The job was not run.
    #[error("the store is too far behind its disk to take more; try again")]
    Busy,

    /// The job was not run.
    #[error("the broker takes no writes: {0}")]
    Stopped(String),

    /// The job's writes may yet be confirmed.
    #[error(
        "FLUSH_DISK_TIMEOUT: the write was not confirmed within {0:?}, and may or may not be stored"
    )]
    FlushTimeout(Duration),

    /// The job was run, and wrote nothing.
    #[error("SLAVE_NOT_AVAILABLE: this sync master's slave is away")]
    ReplicaAway,

    /// The job's writes are confirmed if the replica comes back.
    #[error(
        "FLUSH_SLAVE_TIMEOUT: the slave did not confirm the write, which may or may not be stored"
    )]
    ReplicaTimeout,

    #[error("a piece of the log cannot be copied: {0}")]
    BadCopy(&'static str),

    /// The job's writes may or may not be there after a restart.
    #[error("the write may or may not be stored: {0}")]
    Unconfirmed(String),
}

impl Error {
    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Io { cause, .. } => {
                matches!(
                    cause.kind(),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                )
            }
            other => matches!(other, Self::DiskFull { .. }),
        }
    }
}

/// For `map_err`: says what was being done, and to which file.
pub(crate) fn while_trying(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io {
        action,
        path: path.to_owned(),
        cause,
    }
}
