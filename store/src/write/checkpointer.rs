//! When to write a checkpoint, and the thread that saves one while the writer goes on.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::thread::JoinHandle;
use std::time::Instant;

use crate::error::{Result, while_trying};
use crate::ids::Position;
use crate::log::commitlog::CommitLog;
use crate::log::segment::LogDir;
use crate::log::tail::Tail;
use crate::options::Options;
use crate::snapshot::checkpoint::PendingCheckpoint;
use crate::snapshot::replay::{DerivedState, StateMachine};
use crate::write::confirm::Confirmer;

/// A checkpoint syncs a file for each queue. So for each queue beyond [`FREE_QUEUES`], it waits for this much more log.
const CHECKPOINT_BYTES_PER_QUEUE: u64 = 128 << 10;
const FREE_QUEUES: usize = 1024;

/// Starts checkpoints for the writer, one at a time.
pub(crate) struct Checkpointer {
    /// The end of the log at the last attempt.
    last_end: Position,
    last_time: Instant,
    /// The start of the log at the last checkpoint, which also deleted the segments before that start.
    last_log_start: Position,
    thread: Option<JoinHandle<()>>,
}

impl Checkpointer {
    pub(crate) fn new(log: &CommitLog) -> Self {
        Self {
            last_end: Position(0),
            last_time: Instant::now(),
            last_log_start: log.segment_at(Position(0)).file.header.base,
            thread: None,
        }
    }

    pub(crate) fn is_due(&self, options: &Options, tail: &Tail, queue_count: usize) -> bool {
        let new_bytes = tail.end - self.last_end;
        let extra_bytes =
            queue_count.saturating_sub(FREE_QUEUES) as u64 * CHECKPOINT_BYTES_PER_QUEUE;
        let has_grown = new_bytes >= options.checkpoint_bytes + extra_bytes;
        let has_been_trimmed = tail.log.head().start > self.last_log_start;
        let is_stale = new_bytes > 0 && self.last_time.elapsed() >= options.checkpoint_interval;
        has_grown || has_been_trimmed || is_stale
    }

    /// Captures the state and starts a thread to save it, unless one is still running or the store has failed.
    pub(crate) fn start<M: StateMachine>(
        &mut self,
        data_dir: &Path,
        tail: &Tail,
        derived: &mut DerivedState<M>,
        confirmer: &Arc<Confirmer<M>>,
    ) {
        let is_running = self
            .thread
            .as_ref()
            .is_some_and(|thread| !thread.is_finished());
        if is_running || confirmer.failure().is_some() {
            return;
        }
        self.last_end = tail.end;
        self.last_time = Instant::now();
        let Some(checkpoint) = PendingCheckpoint::take(derived) else {
            return;
        };
        self.last_log_start = checkpoint.snapshot.head.start;

        let run = {
            let data_dir = data_dir.to_owned();
            let log = Arc::clone(&tail.log);
            let dir = Arc::clone(&tail.dir);
            let confirmer = Arc::clone(confirmer);
            move || {
                let outcome = confirmer.fail_on_panic("checkpoint", || {
                    save(checkpoint, &data_dir, &log, &dir, &confirmer)
                });
                if let Ok(Err(error)) = outcome {
                    confirmer.fail(&error);
                }
            }
        };
        match thread::Builder::new()
            .name("mrmq-checkpoint".into())
            .spawn(run)
        {
            Ok(thread) => self.thread = Some(thread),
            Err(cause) => confirmer.fail(&while_trying("checkpoint", data_dir)(cause)),
        }
    }

    /// Waits for the checkpoint that is being saved, if one is.
    pub(crate) fn wait(&mut self) {
        if let Some(thread) = self.thread.take() {
            // The thread reports its errors and its panics itself, by failing the store.
            let _ = thread.join();
        }
    }
}

/// Makes the log and the indexes durable, deletes what a trim has made obsolete, and writes the checkpoint file. An
/// error must fail the store. Failing to write the checkpoint file itself is no error, since that costs only time.
fn save<M: StateMachine>(
    checkpoint: PendingCheckpoint<M>,
    data_dir: &Path,
    log: &CommitLog,
    dir: &LogDir,
    confirmer: &Confirmer<M>,
) -> Result<()> {
    confirmer.flush()?;
    checkpoint.sync_indexes(&*log.disk)?;
    // Trimmed segments go before the checkpoint is written, since that may be what makes room for it.
    log.remove_before(dir, checkpoint.snapshot.head.start)?;
    if let Err(error) = checkpoint.publish(&*log.disk, data_dir, log.store_id) {
        tracing::warn!("no checkpoint was written, so the next start will take longer: {error}");
    }
    for path in &checkpoint.obsolete_files {
        // A file that cannot be deleted now goes at the next start.
        let _ = log.disk.remove_file(path);
    }
    Ok(())
}
