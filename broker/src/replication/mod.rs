//! Keeping the brokers of one broker group on one log.
//!
//! The master runs a [`Leader`], which decides which slave its sends wait for. Every other broker runs a [`Follower`],
//! which compares the `history` of the group's logs, and then copies the master's log, takes over by `promotion`, or
//! serves consumers as a `stand_in`. Both ends of the stream of log are in `link`. A master that must restore itself
//! from its slave does so as a follower, over the same stream.

mod follower;
mod forwarding;
mod history;
mod leader;
mod link;
mod promotion;
mod stand_in;

use std::sync::Arc;

use mrmq_proto::v1::{Epoch, LogSummary, PromoteRequest};
use mrmq_store::Position;

pub(crate) use self::follower::Follower;
pub(crate) use self::leader::Leader;
use crate::cluster::Peers;
use crate::config::{self, Config};
use crate::error::Result;
use crate::lifecycle::Lifecycle;
use crate::log::Log;
use crate::metrics::Metrics;
use crate::model::state::State;

/// This broker's side of replication.
pub(crate) enum Side {
    Leader(Arc<Leader>),
    Follower(Arc<Follower>),
}

/// What can be asked of a broker about replication, in either role.
pub(crate) struct Replication {
    config: Arc<Config>,
    log: Arc<Log>,
    lifecycle: Arc<Lifecycle>,
    metrics: Arc<Metrics>,
    pub side: Side,
}

impl Replication {
    pub(crate) fn new(
        config: Arc<Config>,
        log: Arc<Log>,
        lifecycle: Arc<Lifecycle>,
        metrics: Arc<Metrics>,
        side: Side,
    ) -> Self {
        Self {
            config,
            log,
            lifecycle,
            metrics,
            side,
        }
    }

    pub(crate) async fn log_summary(&self) -> Result<LogSummary> {
        match &self.side {
            Side::Leader(leader) => Ok(leader.log_summary()),
            Side::Follower(follower) => follower.log_summary().await,
        }
    }

    /// Returns the term at which this broker is, or is about to be, the master.
    pub(crate) async fn promote(&self, request: PromoteRequest) -> Result<u64> {
        match &self.side {
            Side::Leader(leader) => leader.promote(request).await,
            Side::Follower(follower) => follower.promote(request).await,
        }
    }

    /// Has a master go on as a follower. A follower does nothing.
    pub(crate) fn step_down(&self, why: &str) {
        if let Side::Leader(_) = self.side {
            self.lifecycle.step_down(why);
        }
    }

    /// Why this broker is not serving or replicating as it should.
    pub(crate) fn problem(&self) -> Option<String> {
        match &self.side {
            Side::Leader(leader) => leader.problem(),
            Side::Follower(follower) => follower.status.problem(),
        }
    }
}

/// A slave's own settings do not say how its group replicates, so a promoted slave goes on as its master did.
fn replicates_synchronously(config: &Config, log: &Log) -> bool {
    match config.role() {
        config::Role::Slave => log.store.state().epoch_history.pairing.sync,
        role => role == config::Role::SyncMaster,
    }
}

/// Describes the log up to `end`, where `state` holds. A log that awaits its first snapshot does not know its own
/// epochs, so those of the log that it is copied from are given.
fn summarise(
    log: &Log,
    peers: &Peers,
    state: &State,
    end: Position,
    source_epochs: &[Epoch],
) -> LogSummary {
    let epoch_history = &state.epoch_history;
    let reader = log.store.reader();
    let first_segment = reader.segments().into_iter().next().unwrap_or_default();
    let headless = reader.is_awaiting_snapshot();
    let epochs = if headless {
        source_epochs
            .iter()
            .filter(|epoch| epoch.start < end.0)
            .copied()
            .collect()
    } else {
        epoch_history.epochs.clone()
    };
    LogSummary {
        broker: Some(peers.info()),
        store_id: log.store.id().to_string(),
        start: first_segment.start.0,
        first_segment_bytes: first_segment.end - first_segment.start,
        headless,
        epochs,
        end: end.0,
        has_messages: reader.has_messages()
            || state.timers.len() > 0
            || !state.transactions.undecided.is_empty(),
        master_id: epoch_history.started.broker_id,
        confirming_slave: if epoch_history.pairing.waits_for_slave() {
            epoch_history.pairing.slave_id
        } else {
            None
        },
        confirming_since: epoch_history.pairing.since,
        confirmed: epoch_history.replicated.0,
        partial: log.store.is_partial(),
    }
}
