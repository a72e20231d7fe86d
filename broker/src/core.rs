//! What every part of a running broker shares.

use std::sync::Arc;
use std::time::Instant;

use mrmq_proto::v1::BrokerInfo;
use mrmq_proto::{Handle, require};
use mrmq_store::{Position, Reader, Store};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::delivery::Delivery;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::signals::Signals;
use crate::state::State;
use crate::topics::KeyedHolds;
use crate::transactions::Checkers;

pub(crate) type Writer = mrmq_store::Writer<State>;

pub(crate) struct Core {
    pub config: Config,
    pub info: BrokerInfo,
    pub started_at: Instant,
    pub store: Store<State>,
    pub signals: Arc<Signals>,
    pub clock: Clock,
    pub cluster: Cluster,
    pub delivery: Delivery,
    pub checkers: Checkers,
    pub keyed_holds: KeyedHolds,
    pub stop: CancellationToken,
    /// The store is closed only after these have ended.
    pub tasks: TaskTracker,
}

impl Core {
    /// Runs `decide` on the writer, in log order, and answers once what it saw and wrote is confirmed.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        bytes: usize,
        decide: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.store.submit(bytes, decide).await?.wait().await?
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
