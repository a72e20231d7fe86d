//! The store of mini-RocketMQ: one CommitLog, and everything else derived from it.
//!
//! The log holds two kinds of record. A *message* has a slot in a queue, and the store indexes it
//! in that queue's ConsumeQueue. An *event* means nothing to the store; it is handed to a
//! [`Machine`], whose state is the sum of all events so far. Both are applied by the same code when
//! they are written and when they are replayed.
//!
//! A write goes through three owners:
//!
//! 1. [`Store::submit`] queues a job, waiting while the queue is full.
//! 2. The writer thread runs every job that is waiting. Each sees the state and appends units.
//! 3. The flusher thread syncs that batch while the writer fills the next. The batch is then
//!    *confirmed*, once a [`Replica`] has it too if one is needed: its jobs get their answers, and readers
//!    see its messages.

mod aside;
#[cfg(test)]
mod bare_writer;
mod bounds;
mod checkpoint;
mod commitlog;
mod confirm;
mod copy;
mod disk;
mod error;
mod format;
mod ids;
mod image;
mod indexer;
mod keys;
mod mapping;
mod partial;
mod queue;
mod reader;
mod recovery;
mod repair;
mod replay;
mod segment;
mod space;
mod store;
mod superseded;
mod tail;
mod trim;
mod unit;
mod watermark;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use aside::{adopt, dump, set_aside};
pub use confirm::Replica;
pub use copy::{Piece, first_unit};
pub use disk::{Disk, DiskSpace, RealDisk};
pub use error::{Error, Result};
pub use format::{FORMAT_VERSION, Logged};
pub use ids::{Offset, Position, QueueKey, TopicId};
pub use indexer::Indexer;
pub use keys::Found;
pub use reader::{Extent, MessageRecord, QueueReader, Reader};
pub use repair::{Findings, repair, verify};
pub use replay::Machine;
pub use store::{Confirmation, Store};
pub use trim::Trim;
pub use unit::Unit;
pub use writer::Writer;

/// When a write is confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushMode {
    /// Once it is on the disk.
    Sync,
    /// Once it is in the page cache. It reaches the disk within [`Options::flush_interval`].
    Async,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub dir: PathBuf,
    /// The size of new segments. A unit that is larger gets a segment of its own size.
    pub segment_bytes: u64,
    pub flush: FlushMode,
    /// How long a caller waits for confirmation.
    pub flush_timeout: Duration,
    pub flush_interval: Duration,
    /// A checkpoint is written after this much new log, which bounds the replay at start-up.
    pub checkpoint_bytes: u64,
    /// And after this long, if anything has changed.
    pub checkpoint_interval: Duration,
    pub disk: Arc<dyn Disk>,
    pub observer: Option<Arc<dyn Observer>>,
}

/// Is told how the store is doing. It must be quick.
pub trait Observer: std::fmt::Debug + Send + Sync {
    fn on_flush(&self, took: Duration);
}

impl Options {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            segment_bytes: 256 << 20,
            flush: FlushMode::Sync,
            flush_timeout: Duration::from_secs(5),
            flush_interval: Duration::from_millis(500),
            checkpoint_bytes: 256 << 20,
            checkpoint_interval: Duration::from_secs(30),
            disk: Arc::new(RealDisk),
            observer: None,
        }
    }
}
