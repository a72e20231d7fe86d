//! The way from written to confirmed, and the flusher thread that drives it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use crate::commitlog::CommitLog;
use crate::queue::ConsumeQueue;
use crate::{Error, FlushMode, Offset, Position, QueueKey, Result};

/// Gives a job's caller its answer.
pub(crate) type Completion = Box<dyn FnOnce(Result<()>) + Send>;

/// Told of each confirmed batch: the state after it, and the queues that it added to.
pub(crate) type Listener<M> = Box<dyn FnMut(&M, &mut dyn Iterator<Item = QueueKey>) + Send>;

/// All that the writer did in one turn.
pub(crate) struct Batch<M> {
    pub end: Position,
    pub state: Arc<M>,
    pub queue_ends: Vec<(Arc<ConsumeQueue>, Offset)>,
    pub completions: Vec<Completion>,
}

struct Marks<M> {
    written: Position,
    /// The flusher syncs at once while this is ahead of `flushed`.
    wanted: Position,
    flushed: Position,
    confirmed: Position,
    /// Bounded by the store's queue, whose room a job keeps until it is answered.
    unconfirmed: VecDeque<Batch<M>>,
    listener: Listener<M>,
    closed: bool,
}

pub(crate) struct Confirmer<M> {
    mode: FlushMode,
    marks: Mutex<Marks<M>>,
    flush_wanted: Condvar,
    flush_done: Condvar,
    pub state: Mutex<Arc<M>>,
    /// Why the store has stopped taking writes. It is set once, for good.
    pub failure: watch::Sender<Option<String>>,
}

impl<M> Confirmer<M> {
    /// The log must be durable up to `end`.
    pub(crate) fn new(mode: FlushMode, end: Position, state: M, listener: Listener<M>) -> Self {
        let unconfirmed = VecDeque::new();
        let marks = Marks {
            written: end,
            wanted: end,
            flushed: end,
            confirmed: end,
            unconfirmed,
            listener,
            closed: false,
        };
        let (flush_wanted, flush_done, failure) = Default::default();
        Self {
            mode,
            marks: Mutex::new(marks),
            flush_wanted,
            flush_done,
            state: Mutex::new(Arc::new(state)),
            failure,
        }
    }

    pub(crate) fn flushed(&self) -> Position {
        self.marks.lock().flushed
    }

    pub(crate) fn confirmed(&self) -> Position {
        self.marks.lock().confirmed
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    pub(crate) fn add(&self, batch: Batch<M>) {
        let mut marks = self.marks.lock();
        let was_clean = marks.written == marks.flushed;
        marks.written = batch.end;
        if self.mode == FlushMode::Sync {
            marks.wanted = batch.end;
        }
        marks.unconfirmed.push_back(batch);
        self.settle(&mut marks);
        drop(marks);
        if was_clean {
            self.flush_wanted.notify_one();
        }
    }

    /// Answers every batch that can be answered, in order.
    fn settle(&self, marks: &mut Marks<M>) {
        if let Some(failure) = self.failure() {
            let completions = marks.unconfirmed.drain(..).flat_map(|batch| batch.completions);
            return completions.for_each(|complete| complete(Err(Error::Unconfirmed(failure.clone()))));
        }
        let safe = if self.mode == FlushMode::Sync { marks.flushed } else { marks.written };
        while let Some(batch) = marks.unconfirmed.pop_front_if(|batch| batch.end <= safe) {
            marks.confirmed = batch.end;
            batch.queue_ends.iter().for_each(|(queue, end)| queue.confirm(*end));
            *self.state.lock() = Arc::clone(&batch.state);
            (marks.listener)(&batch.state, &mut batch.queue_ends.iter().map(|(queue, _)| queue.key()));
            batch.completions.into_iter().for_each(|complete| complete(Ok(())));
        }
    }

    /// Stops the store from confirming anything, ever again.
    pub(crate) fn fail(&self, cause: &dyn std::fmt::Display) {
        let mut marks = self.marks.lock();
        if self.failure().is_none() {
            let failure = format!("{cause}. Check the disk, then restart the broker");
            tracing::error!("the store has stopped taking writes: {failure}");
            self.failure.send_replace(Some(failure));
        }
        self.settle(&mut marks);
        self.flush_done.notify_all();
    }

    /// Blocks until everything written so far is durable.
    pub(crate) fn flush(&self) -> Result<()> {
        let mut marks = self.marks.lock();
        let end = marks.written;
        marks.wanted = end;
        self.flush_wanted.notify_one();
        self.flush_done.wait_while(&mut marks, |marks| marks.flushed < end && self.failure().is_none());
        self.failure().map_or(Ok(()), |failure| Err(Error::Unconfirmed(failure)))
    }

    /// Ends [`Self::run_flusher`].
    pub(crate) fn close(&self) {
        self.marks.lock().closed = true;
        self.flush_wanted.notify_one();
    }

    /// Syncs whatever has been written: at once if it is wanted, and otherwise every `interval`.
    pub(crate) fn run_flusher(&self, log: &CommitLog, interval: Duration) {
        let mut last_sync = Instant::now();
        loop {
            let mut marks = self.marks.lock();
            self.flush_wanted.wait_while(&mut marks, |marks| marks.written == marks.flushed && !marks.closed);
            let can_wait = |marks: &mut Marks<M>| marks.wanted <= marks.flushed && !marks.closed;
            self.flush_wanted.wait_while_until(&mut marks, can_wait, last_sync + interval);
            if marks.closed {
                return;
            }
            let end = marks.written;
            drop(marks);

            last_sync = Instant::now();
            if let Err(error) = log.sync(end) {
                // The kernel may have dropped the pages, so a second sync could succeed without them.
                return self.fail(&error);
            }
            let mut marks = self.marks.lock();
            marks.flushed = end;
            self.settle(&mut marks);
            self.flush_done.notify_all();
        }
    }
}
