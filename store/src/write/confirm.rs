//! The way from written to confirmed, and the flusher thread that drives it.
//!
//! A batch passes two gates. Once it is safe here, its state is published. Once the replica has it too, if
//! one is needed, its messages become visible and its jobs are answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::ids::{Offset, Position, QueueKey};
use crate::index::queue::ConsumeQueue;
use crate::log::commitlog::CommitLog;
use crate::options::{FlushMode, Options};

/// Whether confirmation waits for a replica, and how far that replica holds the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replica {
    Unneeded,
    Present(Position),
    /// New messages stay hidden. A job that requires the replica fails, and any other is answered without it.
    Away(Position),
}

/// Gives a job's caller its answer.
pub(crate) struct Completion {
    pub answer: Box<dyn FnOnce(Result<()>) + Send>,
    pub requires_replica: bool,
}

/// Told of each step: the newest state, and the queues that have grown.
pub(crate) type Listener<M> = Box<dyn FnMut(&M, &mut dyn Iterator<Item = QueueKey>) + Send>;

/// All that the writer did in one turn.
pub(crate) struct WriteBatch {
    pub end: Position,
    pub queue_ends: Vec<(Arc<ConsumeQueue>, Offset)>,
    pub completions: Vec<Completion>,
}

struct Progress<M> {
    written: Position,
    /// The flusher syncs at once while this is ahead of `flushed`.
    wanted: Position,
    flushed: Position,
    /// Every message below this is visible.
    revealed: Position,
    replica: Replica,
    /// Both are bounded by the store's queue, whose room a job keeps until it is answered.
    unflushed: VecDeque<(WriteBatch, Arc<M>)>,
    unreplicated: VecDeque<WriteBatch>,
    listener: Listener<M>,
    closed: bool,
}

pub(crate) struct Confirmer<M> {
    mode: FlushMode,
    progress: Mutex<Progress<M>>,
    flush_wanted: Condvar,
    flush_done: Condvar,
    pub state: Mutex<Arc<M>>,

    /// How far a replica may be sent the log.
    pub copyable: watch::Sender<Position>,
    /// Why the store has stopped taking writes. It is set once, for good.
    pub failure: watch::Sender<Option<String>>,
}

impl<M> Confirmer<M> {
    /// The log must be durable up to `end`.
    pub(crate) fn new(mode: FlushMode, end: Position, state: M, listener: Listener<M>) -> Self {
        let (unflushed, unreplicated, flush_wanted, flush_done, failure) = Default::default();
        let (revealed, replica) = (Position(0), Replica::Unneeded);
        let progress = Progress {
            written: end,
            wanted: end,
            flushed: end,
            revealed,
            replica,
            unflushed,
            unreplicated,
            listener,
            closed: false,
        };
        let (state, copyable) = (Mutex::new(Arc::new(state)), watch::Sender::new(end));
        Self { mode, progress: Mutex::new(progress), flush_wanted, flush_done, state, copyable, failure }
    }

    pub(crate) fn written(&self) -> Position {
        self.progress.lock().written
    }

    pub(crate) fn flushed(&self) -> Position {
        self.progress.lock().flushed
    }

    pub(crate) fn revealed(&self) -> Position {
        self.progress.lock().revealed
    }

    pub(crate) fn replica(&self) -> Replica {
        self.progress.lock().replica
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    pub(crate) fn set_replica(&self, replica: Replica) {
        let mut progress = self.progress.lock();
        progress.replica = replica;
        self.advance(&mut progress);
    }

    pub(crate) fn add(&self, batch: WriteBatch, state: Arc<M>) {
        let (mut progress, end) = (self.progress.lock(), batch.end);
        let was_clean = progress.written == progress.flushed;
        progress.written = end;
        if self.mode == FlushMode::Sync {
            progress.wanted = end;
        }
        progress.unflushed.push_back((batch, state));
        self.advance(&mut progress);
        drop(progress);
        if was_clean {
            self.flush_wanted.notify_one();
        }
    }

    /// Answers every batch that can be answered, in order.
    fn advance(&self, progress: &mut Progress<M>) {
        if let Some(failure) = self.failure() {
            let batches =
                progress.unreplicated.drain(..).chain(progress.unflushed.drain(..).map(|(batch, _)| batch));
            return batches
                .flat_map(|batch| batch.completions)
                .for_each(|job| (job.answer)(Err(Error::Unconfirmed(failure.clone()))));
        }
        // Held until the queues have grown, so that whoever sees a timer gone sees the message that it became,
        // unless that has yet to reach the replica.
        let mut published = self.state.lock();
        let safe = if self.mode == FlushMode::Sync { progress.flushed } else { progress.written };
        while let Some((batch, state)) = progress.unflushed.pop_front_if(|(batch, _)| batch.end <= safe) {
            *published = state;
            progress.unreplicated.push_back(batch);
        }
        let held = match progress.replica {
            Replica::Unneeded => safe,
            Replica::Present(held) | Replica::Away(held) => held,
        };
        let confirmed = progress.unreplicated.partition_point(|batch| batch.end <= held);
        for batch in progress.unreplicated.range(..confirmed).filter(|batch| !batch.queue_ends.is_empty()) {
            batch.queue_ends.iter().for_each(|(queue, end)| queue.confirm(*end));
            progress.revealed = batch.end;
        }
        let state = Arc::clone(&published);
        drop(published);
        // A replica may come to serve what it has. Unless nothing is confirmed without it, this store could lose that
        // meanwhile, and give the same offsets to other messages.
        let copyable = if progress.replica == Replica::Unneeded { safe } else { progress.written };
        self.copyable.send_if_modified(|known| std::mem::replace(known, copyable.max(*known)) < copyable);
        let mut grown = progress
            .unreplicated
            .range(..confirmed)
            .flat_map(|batch| &batch.queue_ends)
            .map(|(queue, _)| queue.key);
        (progress.listener)(&state, &mut grown);
        progress
            .unreplicated
            .drain(..confirmed)
            .flat_map(|batch| batch.completions)
            .for_each(|job| (job.answer)(Ok(())));
        if matches!(progress.replica, Replica::Away(_)) {
            progress.unreplicated =
                answer_without_replica(progress.unreplicated.drain(..)).into_iter().collect();
        }
    }

    /// Stops the store from confirming anything, ever again.
    pub(crate) fn fail(&self, cause: &dyn std::fmt::Display) {
        let mut progress = self.progress.lock();
        if self.failure().is_none() {
            let failure = format!("{cause}. Check the disk, then restart the broker");
            tracing::error!("the store has stopped taking writes: {failure}");
            self.failure.send_replace(Some(failure));
        }
        self.advance(&mut progress);
        self.flush_done.notify_all();
    }

    /// Blocks until everything written so far is durable.
    pub(crate) fn flush(&self) -> Result<()> {
        let mut progress = self.progress.lock();
        let end = progress.written;
        progress.wanted = end;
        self.flush_wanted.notify_one();
        self.flush_done
            .wait_while(&mut progress, |progress| progress.flushed < end && self.failure().is_none());
        self.failure().map_or(Ok(()), |failure| Err(Error::Unconfirmed(failure)))
    }

    /// Ends [`Self::run_flusher`].
    pub(crate) fn close(&self) {
        self.progress.lock().closed = true;
        self.flush_wanted.notify_one();
    }

    /// Syncs whatever has been written: at once if it is wanted, and otherwise at its interval.
    pub(crate) fn run_flusher(&self, log: &CommitLog, options: &Options) {
        let mut last_sync = Instant::now();
        loop {
            let mut progress = self.progress.lock();
            self.flush_wanted.wait_while(&mut progress, |progress| {
                progress.written == progress.flushed && !progress.closed
            });
            let can_wait =
                |progress: &mut Progress<M>| progress.wanted <= progress.flushed && !progress.closed;
            self.flush_wanted.wait_while_until(&mut progress, can_wait, last_sync + options.flush_interval);
            if progress.closed {
                return;
            }
            let end = progress.written;
            drop(progress);

            last_sync = Instant::now();
            if let Err(error) = log.sync(end) {
                // The kernel may have dropped the pages, so a second sync could succeed without them.
                return self.fail(&error);
            }
            options.observer.iter().for_each(|observer| observer.on_flush(last_sync.elapsed()));
            let mut progress = self.progress.lock();
            progress.flushed = end;
            self.advance(&mut progress);
            self.flush_done.notify_all();
        }
    }
}

/// Answers the batches' jobs, and returns their hidden messages as one batch, however long the wait lasts.
fn answer_without_replica(batches: impl Iterator<Item = WriteBatch>) -> Option<WriteBatch> {
    let mut hidden: Option<WriteBatch> = None;
    for mut batch in batches {
        for job in batch.completions.drain(..) {
            (job.answer)(if job.requires_replica { Err(Error::ReplicaTimeout) } else { Ok(()) });
        }
        if !batch.queue_ends.is_empty() {
            if let Some(earlier) = hidden {
                batch.queue_ends.extend(earlier.queue_ends);
                batch.queue_ends.sort_by_key(|(queue, _)| queue.key);
                batch.queue_ends.dedup_by_key(|(queue, _)| queue.key);
            }
            hidden = Some(batch);
        }
    }
    hidden
}
