//! The writer: the one thread that decides, appends and applies.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::{Error, Result, while_trying};
use crate::ids::{Offset, Position, QueueKey};
use crate::log::tail::Tail;
use crate::options::Options;
use crate::snapshot::checkpoint::PendingCheckpoint;
use crate::snapshot::replay::{DerivedState, Machine};
use crate::write::confirm::{Completion, Confirmer, Replica, WriteBatch};
use crate::write::space::FreeSpace;
use crate::write::unit::Unit;

/// A batch is handed on at this size, so that the flusher has work while more is written.
const BATCH_BYTES: u64 = 1 << 20;
/// The unit buffer shrinks back to this after a large unit.
const KEPT_BUFFER_BYTES: usize = 2 << 20;
/// A checkpoint syncs a file for each queue, so it waits for this much more log for each beyond the first 1,024.
const CHECKPOINT_BYTES_PER_QUEUE: u64 = 128 << 10;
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
    pub(crate) derived: DerivedState<M>,
    pub(crate) confirmer: Arc<Confirmer<M>>,
    /// Of the job that is running.
    pub(crate) requires_replica: bool,
    pub(crate) adds_data: bool,
    pub(crate) room: FreeSpace,
    buffer: Vec<u8>,
    /// The end of the last unit with records, until a later unit has noted that it was flushed.
    unnoted_end: Option<Position>,
    checkpointed: (Position, Instant),
    /// The start of the log at the last checkpoint, which also removes the segments before it.
    checkpointed_start: Position,
    checkpointing: Option<JoinHandle<()>>,
}

impl<M: Machine> Writer<M> {
    pub(crate) fn new(
        options: Options,
        tail: Tail,
        derived: DerivedState<M>,
        confirmer: Arc<Confirmer<M>>,
    ) -> Self {
        let checkpointed = (Position(0), Instant::now());
        let checkpointed_start = tail.log.segment_at(Position(0)).file.header.base;
        Self {
            options,
            tail,
            derived,
            confirmer,
            requires_replica: false,
            adds_data: false,
            room: FreeSpace::default(),
            checkpointed_start,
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

    /// That of the last message, or 0 if there has been none since store times were restarted.
    pub fn last_store_time_ms(&self) -> i64 {
        self.derived.indexer.last_store_time_ms
    }

    /// Appends and applies the unit that `build` fills. After an error, none of it is in the log.
    ///
    /// `build` runs again if the unit has to move to a new segment, so it must have no other effects.
    pub fn append<T>(&mut self, now_ms: i64, mut build: impl FnMut(&mut Unit<'_>, &M) -> T) -> Result<T> {
        let flushed = self.confirmer.flushed();
        let (unit, output) = loop {
            // Store times fall only where the machine has restarted them, so a queue can be searched by time.
            let store_time_ms = now_ms.max(self.derived.indexer.last_store_time_ms);
            let mut unit = Unit::begin(&mut self.buffer, &self.tail, &self.derived.indexer, store_time_ms);
            let output = build(&mut unit, &self.derived.state);
            let unit = unit.finish(flushed);
            if self.tail.fits(self.buffer.len()) {
                break (unit, output);
            }
            self.roll_for(self.buffer.len())?;
        };
        for (queue, end) in unit.queue_ends {
            let reserved = self.derived.indexer.reserve(queue, self.end_offset(queue)..end);
            self.note_shortage(reserved)?;
        }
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

    /// Moves to a new segment that has room for a unit.
    pub(crate) fn roll_for(&mut self, unit_bytes: usize) -> Result<()> {
        let next = self.make_next_for(unit_bytes)?;
        self.tail.seal(self.confirmer.flushed()).inspect_err(|error| self.confirmer.fail(error))?;
        self.tail.move_to(next);
        Ok(())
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
            let for_queues =
                self.derived.indexer.queue_count().saturating_sub(1024) as u64 * CHECKPOINT_BYTES_PER_QUEUE;
            if new_bytes >= self.options.checkpoint_bytes + for_queues
                || self.tail.log.head().start > self.checkpointed_start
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
            self.adds_data = false;
            if self.tail.end - start >= BATCH_BYTES {
                break;
            }
        }
        let flush_bytes = self.tail.end - self.confirmer.flushed();
        self.end_batch(completions);
        if self.confirmer.failure().is_none() {
            self.tail.write_ahead(flush_bytes).unwrap_or_else(|error| self.confirmer.fail(&error));
        }
        go_on
    }

    fn end_batch(&mut self, completions: Vec<Completion>) {
        let (state, queue_ends) = (Arc::new(self.derived.state.clone()), self.derived.indexer.take_touched());
        self.confirmer.add(WriteBatch { end: self.tail.end, queue_ends, completions }, state);
    }

    /// Adds an empty unit after the last real one, once that is flushed. Without it, damage to that
    /// unit would pass for a torn tail.
    fn note_flush(&mut self) {
        let is_due = self.unnoted_end.is_some_and(|end| end <= self.confirmer.flushed());
        if is_due && self.confirmer.failure().is_none() && self.append(0, |_, _| ()).is_ok() {
            self.end_batch(Vec::new());
        }
    }

    fn start_checkpoint(&mut self) {
        if self.checkpointing.as_ref().is_some_and(|thread| !thread.is_finished())
            || self.confirmer.failure().is_some()
        {
            return;
        }
        self.checkpointed = (self.tail.end, Instant::now());
        let Some(snapshot) = PendingCheckpoint::take(&mut self.derived) else { return };
        self.checkpointed_start = snapshot.snapshot.head.start;
        let (data_dir, log, dir) =
            (self.options.dir.clone(), Arc::clone(&self.tail.log), Arc::clone(&self.tail.dir));
        let confirmer = Arc::clone(&self.confirmer);
        let save = move || {
            if let Err(error) = confirmer.flush().and_then(|()| snapshot.sync_indexes(&*log.disk)) {
                return confirmer.fail(&error);
            }
            // First, since that may be what makes room for the checkpoint.
            if let Err(error) = log.remove_before(&dir, snapshot.snapshot.head.start) {
                return confirmer.fail(&error);
            }
            if let Err(error) = snapshot.publish(&*log.disk, &data_dir, log.store_id) {
                tracing::warn!("no checkpoint was written, so the next start will take longer: {error}");
            }
            snapshot.obsolete_files.iter().for_each(|path| drop(log.disk.remove_file(path)));
        };
        match thread::Builder::new().name("mrmq-checkpoint".into()).spawn(save) {
            Ok(thread) => self.checkpointing = Some(thread),
            Err(cause) => self.confirmer.fail(&while_trying("checkpoint", &self.options.dir)(cause)),
        }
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
