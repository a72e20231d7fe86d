//! The writer: the one thread that decides, appends and applies.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::checkpoint::Snapshot;
use crate::confirm::{Batch, Completion, Confirmer};
use crate::error::while_trying;
use crate::replay::Derived;
use crate::tail::Tail;
use crate::{Error, Machine, Offset, Options, Position, QueueKey, Replica, Result, Unit};

/// A batch is handed on at this size, so that the flusher has work while more is written.
const BATCH_BYTES: u64 = 1 << 20;
/// The unit buffer shrinks back to this after a large unit.
const KEPT_BUFFER_BYTES: usize = 2 << 20;
const IDLE_TICK: Duration = Duration::from_secs(1);

/// Runs on the writer, or learns why it cannot. It returns its completion if it ran.
pub(crate) type Job<M> = Box<dyn FnOnce(Result<&mut Writer<M>>) -> Option<Completion> + Send>;

pub(crate) enum Command<M> {
    Run(Job<M>),
    Close,
}

/// What a job has to work with. Its state includes every earlier job's units, confirmed or not.
pub struct Writer<M> {
    pub(crate) options: Options,
    pub(crate) tail: Tail,
    pub(crate) derived: Derived<M>,
    pub(crate) confirmer: Arc<Confirmer<M>>,
    /// Of the job that is running.
    pub(crate) requires_replica: bool,
    buffer: Vec<u8>,
    /// The end of the last unit with records, until a later unit has noted that it was flushed.
    unnoted_end: Option<Position>,
    checkpointed: (Position, Instant),
    checkpointing: Option<JoinHandle<()>>,
}

impl<M: Machine> Writer<M> {
    pub(crate) fn new(
        options: Options,
        tail: Tail,
        derived: Derived<M>,
        confirmer: Arc<Confirmer<M>>,
    ) -> Self {
        let checkpointed = (Position(0), Instant::now());
        Self {
            options,
            tail,
            derived,
            confirmer,
            requires_replica: false,
            buffer: Vec::new(),
            unnoted_end: None,
            checkpointed,
            checkpointing: None,
        }
    }

    pub fn state(&self) -> &M {
        &self.derived.state
    }

    /// Where the next unit goes, unless it has to move to a new segment.
    pub fn end(&self) -> Position {
        self.tail.end
    }

    /// Makes this job fail rather than be answered without the replica, if one is needed.
    pub fn require_replica(&mut self) -> Result<()> {
        self.requires_replica = !matches!(self.confirmer.replica(), Replica::Away(_));
        if self.requires_replica { Ok(()) } else { Err(Error::ReplicaAway) }
    }

    /// The offset that a queue's next message will get.
    pub fn end_offset(&self, queue: QueueKey) -> Offset {
        self.derived.indexer.end_offset(queue)
    }

    /// Appends and applies the unit that `build` fills. After an error, none of it is in the log.
    ///
    /// `build` runs again if the unit has to move to a new segment, so it must have no other effects.
    pub fn append<T>(&mut self, now_ms: i64, mut build: impl FnMut(&mut Unit<'_>, &M) -> T) -> Result<T> {
        let flushed = self.confirmer.flushed();
        let (unit, output) = loop {
            // Store times never fall, so a queue can be searched by time even after the clock has stepped back.
            let store_time_ms = now_ms.max(self.derived.indexer.last_store_time_ms);
            let mut unit = Unit::begin(&mut self.buffer, &self.tail, &self.derived.indexer, store_time_ms);
            let output = build(&mut unit, &self.derived.state);
            let unit = unit.finish(flushed);
            if self.tail.fits(self.buffer.len()) {
                break (unit, output);
            }
            let next = self.tail.make_next(self.tail.segment_bytes_for(self.buffer.len()))?;
            self.tail.seal(flushed).inspect_err(|error| self.confirmer.fail(error))?;
            self.tail.move_to(next);
        };
        unit.queue_ends.iter().try_for_each(|(queue, end)| self.derived.indexer.reserve(*queue, *end))?;
        let applied = self.derived.apply(unit.header, self.tail.end, &self.buffer);
        // The state may be half changed, so nothing more can be built on it.
        applied
            .and_then(|()| self.tail.append(&self.buffer))
            .inspect_err(|error| self.confirmer.fail(error))?;
        self.unnoted_end = (unit.header.records_bytes > 0).then_some(self.tail.end);
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BUFFER_BYTES);
        Ok(output)
    }

    pub(crate) fn run(mut self, commands: &Receiver<Command<M>>) -> Result<()> {
        loop {
            match commands.recv_timeout(IDLE_TICK) {
                Ok(first) => {
                    if !self.run_batch(std::iter::once(first).chain(commands.try_iter())) {
                        break;
                    }
                }
                Err(RecvTimeoutError::Timeout) => self.note_flush(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
            let (position, time) = self.checkpointed;
            let new_bytes = self.tail.end - position;
            if new_bytes >= self.options.checkpoint_bytes
                || new_bytes > 0 && time.elapsed() >= self.options.checkpoint_interval
            {
                self.start_checkpoint();
            }
        }
        self.close()
    }

    /// Returns whether to go on.
    fn run_batch(&mut self, commands: impl Iterator<Item = Command<M>>) -> bool {
        let (start, mut completions, mut go_on) = (self.tail.end, Vec::new(), true);
        for command in commands {
            let Command::Run(job) = command else {
                go_on = false;
                break;
            };
            completions.extend(job(self.confirmer.failure().map(Error::Stopped).map_or(Ok(self), Err)));
            if self.tail.end - start >= BATCH_BYTES {
                break;
            }
        }
        self.hand_on(completions);
        go_on
    }

    fn hand_on(&mut self, completions: Vec<Completion>) {
        let (state, queue_ends) = (Arc::new(self.derived.state.clone()), self.derived.indexer.take_touched());
        self.confirmer.add(Batch { end: self.tail.end, queue_ends, completions }, state);
    }

    /// Adds an empty unit after the last real one, once that is flushed. Without it, damage to that
    /// unit would pass for a torn tail.
    fn note_flush(&mut self) {
        let is_due = self.unnoted_end.is_some_and(|end| end <= self.confirmer.flushed());
        if is_due && self.confirmer.failure().is_none() && self.append(0, |_, _| ()).is_ok() {
            self.hand_on(Vec::new());
        }
    }

    fn start_checkpoint(&mut self) {
        if self.checkpointing.as_ref().is_some_and(|thread| !thread.is_finished())
            || self.confirmer.failure().is_some()
        {
            return;
        }
        self.checkpointed = (self.tail.end, Instant::now());
        let Some(snapshot) = Snapshot::take(&mut self.derived) else { return };
        let (Options { dir, disk, .. }, store_id) = (self.options.clone(), self.tail.log.store_id);
        let confirmer = Arc::clone(&self.confirmer);
        let save = move || match confirmer.flush().and_then(|()| snapshot.sync_indexes(&*disk)) {
            Ok(()) => snapshot.publish(&*disk, &dir, store_id).unwrap_or_else(warn_of_checkpoint),
            Err(error) => confirmer.fail(&error),
        };
        let thread = thread::Builder::new().name("mrmq-checkpoint".into()).spawn(save);
        self.checkpointing =
            thread.map_err(while_trying("checkpoint", &self.options.dir)).map_err(warn_of_checkpoint).ok();
    }

    fn finish_checkpoint(&mut self) {
        drop(self.checkpointing.take().map(JoinHandle::join));
    }

    fn close(mut self) -> Result<()> {
        self.finish_checkpoint();
        self.confirmer.flush()?;
        self.note_flush();
        self.start_checkpoint();
        self.finish_checkpoint();
        self.confirmer.flush()
    }
}

/// The old checkpoint still stands, so the only cost is a longer replay.
fn warn_of_checkpoint(error: Error) {
    tracing::warn!("no checkpoint was written: {error}");
}
