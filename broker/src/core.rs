//! What every part of a running broker shares.

use std::sync::Arc;
use std::time::Instant;

use mrmq_proto::{Handle, require};
use mrmq_store::{Position, Reader, Store};
use mrmq_transport::Connection;
use mrmq_transport::server::Security;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::clock::{Clock, SteadyMs, WallReading};
use crate::cluster::Cluster;
use crate::config::Config;
use crate::delivery::Delivery;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::metrics::Metrics;
use crate::replication::Replication;
use crate::retention::Shortage;
use crate::run::Next;
use crate::set_aside::SetAsideCounts;
use crate::signals::Signals;
use crate::spread::{Hearing, PendingDeletions};
use crate::state::State;
use crate::topics::KeyedHolds;
use crate::transactions::Checkers;

pub(crate) type Writer = mrmq_store::Writer<State>;

pub(crate) struct Core {
    pub config: Config,
    /// The `host:port` that others are told to use.
    pub address: String,
    /// It is fixed for the life of a `Core`: to change roles, the broker makes another.
    pub is_master: bool,
    pub started_at: Instant,
    pub security: Security,
    pub metrics: Arc<Metrics>,
    pub store: Store<State>,
    pub signals: Arc<Signals>,
    pub clock: Clock,
    pub cluster: Cluster,
    pub delivery: Delivery,
    pub checkers: Checkers,
    pub keyed_holds: KeyedHolds,
    pub hearing: Hearing,
    pub pending_deletions: PendingDeletions,
    pub replication: Replication,
    pub shortage: Shortage,
    pub set_aside: SetAsideCounts,
    /// Ends all work but the feeding of slaves.
    pub stop: CancellationToken,
    /// Ends that too, and the connections.
    pub closed: CancellationToken,
    /// What the broker does once this has stopped, if it is not to exit.
    pub next: Mutex<Option<Next>>,
    /// The store is closed only after these have ended.
    pub tasks: TaskTracker,
}

impl Core {
    /// The state of the log, and on a slave what its consumers have done since its master went away.
    pub(crate) fn state(&self) -> Arc<State> {
        let supposed = (!self.is_master).then(|| self.replication.stand_in.supposed_state());
        supposed.flatten().unwrap_or_else(|| self.store.state())
    }

    /// A new connection to another server.
    pub(crate) fn connect(&self, address: &str) -> Result<Connection> {
        Ok(self.security.dialer.connect(address)?)
    }

    pub(crate) fn require_master(&self) -> Result<()> {
        if self.is_master {
            return Ok(());
        }
        let (name, problem) = (&self.config.name, self.replication.problem());
        Err(Error::TryAgain(format!(
            "this is not the master of {name}{}",
            problem.map(|why| format!(": {why}")).unwrap_or_default()
        )))
    }

    /// Stops this `Core`, for the broker to go on in another way. The first reason stands.
    pub(crate) fn restart(&self, next: Next) {
        self.next.lock().get_or_insert(next);
        self.stop.cancel();
    }

    /// Like [`Self::decide`], for the delivery engine's own events. A slave keeps them in memory.
    pub(crate) async fn record(
        &self,
        decide: impl FnOnce(&State) -> Result<Vec<Event>> + Send + 'static,
    ) -> Result<()> {
        if self.is_master { self.decide(decide).await } else { self.replication.stand_in.suppose(decide) }
    }

    /// Runs `decide` on the writer, in log order, and answers once what it saw and wrote is confirmed.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        bytes: usize,
        decide: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.require_master()?;
        self.store.submit(bytes, decide).await?.wait().await?
    }

    /// On the writer, before a write that a producer will rely on: it must reach the slave if one is needed, and
    /// must come before the mark of a clean stop.
    pub(crate) fn begin_promise(&self, writer: &mut Writer) -> Result<()> {
        if self.stop.is_cancelled() { Err(Error::stopping()) } else { Ok(writer.require_replica()?) }
    }

    pub(crate) fn read_wall_clock(&self) -> WallReading {
        self.clock.read_wall(&self.store.state().timeline)
    }

    /// The present in the steady time of the log, by which the ages of messages are measured.
    pub(crate) fn steady_in_log(&self, state: &State) -> SteadyMs {
        if self.is_master {
            self.clock.steady()
        } else {
            self.clock.steady_of_master(state.timeline.skew_ms())
        }
    }

    /// Logs events, as one unit, that need no deciding.
    pub(crate) async fn log(&self, events: Vec<Event>) -> Result<()> {
        self.write(events.iter().map(Event::encoded_len).sum(), move |writer| append_events(writer, &events))
            .await
    }

    /// Logs, as one unit, the events that `decide` draws from the state on the writer.
    pub(crate) async fn decide(
        &self,
        decide: impl FnOnce(&State) -> Result<Vec<Event>> + Send + 'static,
    ) -> Result<()> {
        self.write(0, |writer| append_events(writer, &decide(writer.state())?)).await
    }

    /// Reads the log on a thread that may wait for the disk.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Reader) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let reader = self.store.reader().clone();
        tokio::task::spawn_blocking(move || read(&reader)).await.map_err(|_| Error::stopping())?
    }

    /// Runs `work` in the background, and drops it when the broker stops.
    pub(crate) fn spawn_until_stop(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    pub(crate) fn handle(&self, time_ms: i64, position: Position) -> String {
        Handle { broker: self.config.name.clone(), time_ms, position: position.0 }.to_string()
    }

    pub(crate) fn parse_handle(&self, text: &str) -> Result<(i64, Position)> {
        let Handle { broker, time_ms, position } = text.parse()?;
        require!(
            broker == self.config.name,
            "that handle is for {broker}, and this is {}; ask that broker",
            self.config.name
        );
        Ok((time_ms, Position(position)))
    }
}

/// Appends events as one unit, if there are any.
pub(crate) fn append_events(writer: &mut Writer, events: &[Event]) -> Result<()> {
    if !events.is_empty() {
        // Only messages carry a store time.
        writer.append(0, |unit, _| events.iter().for_each(|event| _ = event.log(unit)))?;
    }
    Ok(())
}
