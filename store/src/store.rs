//! The handle through which a running store is used.

use std::sync::{Arc, mpsc};
use std::thread;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use crate::disk::DiskSpace;
use crate::error::{Error, Result, while_trying};
use crate::ids::{Position, QueueKey};
use crate::index::keys::KeyIndex;
use crate::log::partial;
use crate::options::Options;
use crate::read::Reader;
use crate::recovery::recover;
use crate::snapshot::checkpoint::checkpoint_path;
use crate::snapshot::replay::Machine;
use crate::write::confirm::{Completion, Confirmer, Replica, WriteBatch};
use crate::write::trim::{SurvivorPage, Trim};
use crate::write::writer::{Command, Writer};

/// The most that can be queued or waiting for confirmation.
const QUEUE_BYTES: usize = 32 << 20;
/// What a job counts for at least, so that small ones are bounded in number too.
const JOB_OVERHEAD_BYTES: usize = 512;

pub struct Store<M> {
    commands: mpsc::Sender<Command<M>>,
    room: Arc<Semaphore>,
    confirmer: Arc<Confirmer<M>>,
    reader: Reader,
    options: Options,
    writer: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl<M: Machine> Store<M> {
    /// Recovers the store in `options.dir`, or makes a new one. It blocks while it does.
    ///
    /// `on_confirm` is told the state after each confirmed batch and the queues that the batch added
    /// to, before any of its jobs is answered. It must be quick, and must not call the store.
    pub fn open(
        options: Options,
        on_confirm: impl FnMut(&M, &mut dyn Iterator<Item = QueueKey>) + Send + 'static,
    ) -> Result<Self> {
        let (tail, mut derived) = recover::<M>(&options)?;
        tail.advise();
        derived.indexer.take_touched().iter().for_each(|(queue, end)| queue.confirm(*end));
        let confirmer =
            Arc::new(Confirmer::new(options.flush, tail.end, derived.state.clone(), Box::new(on_confirm)));
        let flusher = Arc::clone(&confirmer);
        let flush = Box::new(move || flusher.flush().map(|()| flusher.flushed()));
        let keys = Arc::new(KeyIndex::open(&options.dir, &tail.log, tail.end, M::keys, flush)?);
        let reader = Reader { log: Arc::clone(&tail.log), queues: Arc::clone(&derived.indexer.table), keys };
        let (commands, inbox) = mpsc::channel();

        let (log, flusher) = (Arc::clone(&tail.log), Arc::clone(&confirmer));
        let for_flusher = options.clone();
        let writer = Writer::new(options.clone(), tail, derived, Arc::clone(&confirmer));
        let run = move || {
            thread::scope(|scope| {
                let flush = || flusher.run_flusher(&log, &for_flusher);
                let spawned = thread::Builder::new().name("mrmq-flusher".into()).spawn_scoped(scope, flush);
                let _guard = StopFlusher(&flusher);
                spawned.map_err(while_trying("start a flusher for", "the store".as_ref()))?;
                writer.run(&inbox)
            })
        };
        let writer = thread::Builder::new().name("mrmq-writer".into()).spawn(run);
        let writer = Mutex::new(Some(writer.map_err(while_trying("start a writer for", &options.dir))?));
        Ok(Self { commands, room: Arc::new(Semaphore::new(QUEUE_BYTES)), confirmer, reader, options, writer })
    }

    pub fn id(&self) -> Uuid {
        self.reader.log.store_id
    }

    /// Whether the log is an unfinished copy of another. See [`Writer::set_partial`].
    pub fn is_partial(&self) -> bool {
        partial::is_marked(&self.options)
    }

    pub fn disk_space(&self) -> Result<DiskSpace> {
        self.options.disk_space()
    }

    /// About how much a trim appends besides its survivors: the size of the last checkpoint.
    pub fn image_bytes(&self) -> u64 {
        self.options.disk.len_or_zero(&checkpoint_path(&self.options.dir))
    }

    /// Appends a trim's survivors, a unit at a time, so that other writes go on meanwhile.
    pub async fn copy_survivors(&self, trim: &mut Trim) -> Result<()> {
        while !trim.uncopied.is_empty() {
            let mut uncopied = std::mem::take(&mut trim.uncopied);
            let reader = self.reader.clone();
            let read = move || SurvivorPage::read(&reader, &mut uncopied).map(|page| (page, uncopied));
            let read = tokio::task::spawn_blocking(read).await;
            let (page, uncopied) = read.map_err(|error| Error::Stopped(error.to_string()))??;
            trim.uncopied = uncopied;

            let bytes = page.bytes;
            let append = move |writer: &mut Writer<M>| writer.append(0, |unit, _| page.write_to(unit));
            let moved = self.submit(bytes, append).await?.wait().await??;
            trim.head.moved.extend(moved);
        }
        Ok(())
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// The state as of the last batch that is safe here, whether or not a replica has it.
    pub fn state(&self) -> Arc<M> {
        Arc::clone(&self.confirmer.state.lock())
    }

    /// The end of what has been written, confirmed or not.
    pub fn written_end(&self) -> Position {
        self.confirmer.written()
    }

    /// How far a replica may be sent the log.
    pub fn copyable_end(&self) -> Position {
        *self.confirmer.copyable.borrow()
    }

    /// Waits until [`Self::copyable_end`] is beyond a position.
    pub async fn copyable_beyond(&self, position: Position) {
        drop(self.confirmer.copyable.subscribe().wait_for(|end| *end > position).await);
    }

    /// Every message below this position is visible. It moves only when messages become so.
    pub fn revealed(&self) -> Position {
        self.confirmer.revealed()
    }

    pub fn replica(&self) -> Replica {
        self.confirmer.replica()
    }

    pub fn set_replica(&self, replica: Replica) {
        self.confirmer.set_replica(replica);
    }

    /// Hides the messages from `held` on, until the replica has them. Call it before the store is used. It blocks.
    pub fn await_replica_from(&self, held: Position) {
        self.set_replica(Replica::Away(held));
        let mut queue_ends = Vec::new();
        for queue in self.reader.queues.iter().map(|queue| Arc::clone(&queue)).collect::<Vec<_>>() {
            let (visible, end) = (self.reader.offset_at_position(queue.key, held), queue.confirmed_end());
            queue.confirm(visible);
            queue_ends.extend((visible < end).then_some((queue, end)));
        }
        let end = self.written_end();
        self.confirmer.add(WriteBatch { end, queue_ends, completions: Vec::new() }, self.state());
    }

    /// Why the store has stopped taking writes, if it has.
    pub fn failure(&self) -> Option<String> {
        self.confirmer.failure()
    }

    /// Waits for [`Self::failure`].
    pub async fn failed(&self) {
        drop(self.confirmer.failure.subscribe().wait_for(Option::is_some).await);
    }

    /// Queues a job that holds about `bytes` of memory, waiting for room if need be. Jobs run in the
    /// order that they were queued. A job must not block or read the log.
    pub async fn submit<T: Send + 'static>(
        &self,
        bytes: usize,
        job: impl FnOnce(&mut Writer<M>) -> T + Send + 'static,
    ) -> Result<Confirmation<T>> {
        let closed = || Error::Stopped("it is shutting down".into());
        let wanted =
            Arc::clone(&self.room).acquire_many_owned((bytes + JOB_OVERHEAD_BYTES).min(QUEUE_BYTES) as u32);
        let room = tokio::time::timeout(self.options.flush_timeout, wanted)
            .await
            .map_err(|_| Error::Busy)?
            .map_err(|_| closed())?;
        let (reply, answer) = oneshot::channel();
        let run = move |writer: Result<&mut Writer<M>>| match writer {
            Ok(writer) => {
                let output = job(writer);
                let answer = move |confirmed: Result<()>| {
                    drop(room);
                    drop(reply.send(confirmed.map(|()| output)));
                };
                Some(Completion {
                    answer: Box::new(answer),
                    requires_replica: std::mem::take(&mut writer.requires_replica),
                })
            }
            Err(error) => {
                drop(reply.send(Err(error)));
                None
            }
        };
        self.commands.send(Command::Run(Box::new(run))).map_err(|_| closed())?;
        Ok(Confirmation { answer, timeout: self.options.flush_timeout, queued_at: Instant::now() })
    }

    /// Finishes the jobs that are queued, flushes, writes a checkpoint and unlocks the directory. It
    /// blocks while it does.
    pub fn close(&self) -> Result<()> {
        self.room.close();
        drop(self.commands.send(Command::Close));
        let writer = self.writer.lock().take();
        writer.map_or(Ok(()), |writer| {
            writer.join().unwrap_or_else(|_| Err(Error::Unconfirmed(WRITER_GONE.into())))
        })
    }
}

const WRITER_GONE: &str = "the store's writer has stopped";

/// Ends the flusher when the writer ends, however that comes about.
struct StopFlusher<'a, M>(&'a Confirmer<M>);

impl<M> Drop for StopFlusher<'_, M> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.fail(&WRITER_GONE);
        }
        self.0.close();
    }
}

/// A queued job's answer. Dropping this does not withdraw the job.
pub struct Confirmation<T> {
    answer: oneshot::Receiver<Result<T>>,
    timeout: Duration,
    queued_at: Instant,
}

impl<T> Confirmation<T> {
    /// The job's output, once all that it wrote or saw is confirmed.
    pub async fn wait(self) -> Result<T> {
        match timeout_at(self.queued_at + self.timeout, self.answer).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err(Error::Unconfirmed(WRITER_GONE.into()))),
            Err(_) => Err(Error::FlushTimeout(self.timeout)),
        }
    }
}
