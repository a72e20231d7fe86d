//! Every operation that a protocol offers. The protocols see only [`Api`], and none of the parts
//! behind it.
//!
//! An operation for clients takes its [`Caller`], and has the caller's rights checked before
//! anything changes. An administrative change leaves a line in the broker's log. The operations in
//! `peer` are for other brokers, and the transport admits only the cluster's own key to those
//! services.

mod broker_groups;
mod caller;
mod consuming;
mod dead_letters;
mod find;
mod groups;
mod peer;
mod progress;
mod routes;
mod sending;
mod status;
mod topics;
mod transactions;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use self::caller::Caller;
pub(crate) use self::find::{Search, SearchBy};
pub(crate) use self::progress::{Reset, ResetTo, Selection};
pub(crate) use self::routes::Host;
pub(crate) use self::sending::{Frame, FrameOutcome, send_batch};
pub(crate) use self::transactions::CheckRelay;
use crate::clock::Clock;
use crate::cluster::Peers;
use crate::cluster::spread::Spread;
use crate::cluster::topics::Topics;
use crate::config::Config;
use crate::delivery::{Delivery, Groups};
use crate::error::Result;
use crate::lifecycle::Lifecycle;
use crate::log::Log;
use crate::offline::set_aside::SetAsideCounts;
use crate::publish::{DelayedMessages, Publisher, TransactionCoordinator};
use crate::replication::Replication;

/// The parts of one run of the broker, as `node` wires them.
#[derive(Clone)]
pub(crate) struct Parts {
    pub config: Arc<Config>,
    pub clock: Clock,
    pub lifecycle: Arc<Lifecycle>,
    pub log: Arc<Log>,
    pub peers: Arc<Peers>,
    pub spread: Arc<Spread>,
    pub topics: Arc<Topics>,
    /// A follower has none.
    pub publishing: Option<Publishing>,
    pub groups: Arc<Groups>,
    pub delivery: Arc<Delivery>,
    pub replication: Arc<Replication>,
    pub set_aside: Arc<SetAsideCounts>,
    pub started_at: Instant,
}

/// The parts through which messages enter queues.
#[derive(Clone)]
pub(crate) struct Publishing {
    pub publisher: Arc<Publisher>,
    pub delayed: Arc<DelayedMessages>,
    pub transactions: Arc<TransactionCoordinator>,
}

pub(crate) struct Api {
    parts: Parts,
}

impl Api {
    pub(crate) fn new(parts: Parts) -> Self {
        Self { parts }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.parts.config
    }

    /// For a protocol's own tasks and streams, which must end with the run.
    pub(crate) fn lifecycle(&self) -> &Arc<Lifecycle> {
        &self.parts.lifecycle
    }

    /// The `host:port` that clients are told to use.
    pub(crate) fn address(&self) -> &str {
        &self.parts.peers.address
    }

    pub(crate) fn now_ms(&self) -> i64 {
        self.parts.clock.wall_ms()
    }

    pub(crate) fn is_master(&self) -> bool {
        self.parts.log.is_master()
    }

    /// Ends if a failed write or sync stops the store.
    pub(crate) async fn store_failed(&self) {
        self.parts.log.store.failed().await;
    }

    fn publishing(&self) -> Result<&Publishing> {
        self.parts
            .publishing
            .as_ref()
            .ok_or_else(|| self.parts.log.not_master())
    }
}
