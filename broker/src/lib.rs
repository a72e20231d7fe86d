//! The broker of mini-RocketMQ: it stores messages and runs their delivery.
//!
//! A message comes in through `grpc`, is checked and appended by `publish`, and is leased to a
//! consumer by `delivery`. Everything durable is an `event` in the log, and `state` is their sum.

mod admin;
mod clock;
mod cluster;
mod config;
mod core;
mod delivery;
mod envelope;
mod error;
mod event;
mod filter;
mod grpc;
mod limits;
mod publish;
mod signals;
mod state;
mod timers;
mod topics;
mod transactions;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mrmq_proto::server::check_exposure;
use mrmq_proto::v1::BrokerInfo;
use mrmq_proto::{names, require};
use mrmq_store::Store;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::CancellationToken;

pub use clock::{SystemClock, TimeSource};
pub use config::Config;
pub use error::Error;

use crate::clock::Clock;
use crate::core::Core;
use crate::event::{Event, Started};
use crate::signals::Signals;
use crate::state::State;

/// How long a starting broker waits to hear whether the name servers accept it.
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(2);

/// A running broker.
pub struct Broker {
    address: String,
    running: JoinHandle<Result<(), Error>>,
}

impl Broker {
    /// Recovers the store and serves on `listener` until `stop` is cancelled. When this returns, each
    /// name server that could be reached lists the broker.
    pub async fn start(
        config: Config,
        listener: TcpListener,
        stop: CancellationToken,
    ) -> Result<Self, Error> {
        let core = open(config, listener.local_addr()?, stop.child_token()).await?;
        let broker = Self {
            address: core.info.address.clone(),
            running: tokio::spawn(run(Arc::clone(&core), listener)),
        };
        // If this future is dropped, nobody is left to stop the broker.
        let stop_on_failure = core.stop.clone().drop_guard();

        let (first_outcome, mut refusals) = mpsc::channel(1);
        for nameserver in &core.config.nameservers {
            core.spawn_until_stop(
                Arc::clone(&core).stay_registered(nameserver.clone(), first_outcome.clone()),
            );
        }
        drop(first_outcome);
        if let Ok(Some(refusal)) = tokio::time::timeout(REGISTRATION_PATIENCE, refusals.recv()).await {
            drop(stop_on_failure);
            broker.stopped().await?;
            return Err(refusal);
        }
        stop_on_failure.disarm();
        Ok(broker)
    }

    /// The `host:port` that clients are told to use.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Waits until the broker has stopped, with everything flushed and its directory unlocked.
    pub async fn stopped(self) -> Result<(), Error> {
        self.running.await.map_err(std::io::Error::from)?
    }
}

async fn open(config: Config, listening_on: SocketAddr, stop: CancellationToken) -> Result<Arc<Core>, Error> {
    check_exposure(listening_on, config.allow_anonymous)?;
    names::check_broker(&config.name)?;
    require!(
        config.advertised_host.is_some() || !listening_on.ip().is_unspecified(),
        "clients cannot be told to connect to {listening_on}; name the host that they should use, with --set brokerIP1=HOST"
    );
    let address = config
        .advertised_host
        .as_ref()
        .map_or(listening_on.to_string(), |host| format!("{host}:{}", listening_on.port()));

    let signals = Arc::new(Signals::default());
    let (options, listener) = (config.store.clone(), Arc::clone(&signals));
    let opening = spawn_blocking(move || {
        Store::<State>::open(options, move |state, grown| listener.on_confirm(state, grown))
    });
    let store = opening.await.map_err(std::io::Error::from)??;

    let core = Arc::new(Core {
        info: BrokerInfo {
            cluster: config.cluster.clone(),
            name: config.name.clone(),
            address,
            published_address: config.published_address.clone().unwrap_or_default(),
            store_id: store.id().to_string(),
            max_body_bytes: config.max_body_bytes as u32,
        },
        started_at: Instant::now(),
        clock: Clock::new(Arc::clone(&config.time), store.state().clock_skew_ms),
        config,
        store,
        signals,
        cluster: Default::default(),
        delivery: Default::default(),
        checkers: Default::default(),
        keyed_holds: Default::default(),
        stop,
        tasks: Default::default(),
    });
    if let Err(error) = begin_epoch(&core).await {
        drop(close_store(core).await);
        return Err(error);
    }
    Ok(core)
}

async fn begin_epoch(core: &Core) -> Result<(), Error> {
    let stored_name = core.store.state().started.broker_name.clone();
    // Layouts and handles name the broker, so under another name it would disown its own queues.
    require!(
        stored_name.is_empty() || stored_name == core.config.name,
        "the data in {} belongs to the broker {stored_name}; pass --name {stored_name}, or another --data-dir",
        core.config.store.dir.display()
    );
    let started = Started {
        epoch: fastrand::u64(..),
        broker_name: core.config.name.clone(),
        address: core.info.address.clone(),
    };
    core.log(vec![Event::Started(started)]).await
}

async fn run(core: Arc<Core>, listener: TcpListener) -> Result<(), Error> {
    core.spawn_until_stop(Arc::clone(&core).run_timers());
    core.spawn_until_stop(Arc::clone(&core).run_transaction_checks());
    core.spawn_until_stop(Arc::clone(&core).run_group_upkeep());
    let served = grpc::serve(&core, listener).await;

    // The doors are shut. Let the sessions end, save what they did, and only then close the store.
    core.stop.cancel();
    core.tasks.close();
    core.tasks.wait().await;
    let saved = core.save_progress().await;
    close_store(core).await.and(saved).and(served)
}

async fn close_store(core: Arc<Core>) -> Result<(), Error> {
    Ok(spawn_blocking(move || core.store.close()).await.map_err(std::io::Error::from)??)
}
