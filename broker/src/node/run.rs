//! One run of the broker: making its parts, starting their tasks, and stopping them in order.

use std::sync::Arc;
use std::time::Duration;

use mrmq_store::Store;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::{Node, blocking};
use crate::api::{Api, Parts, Publishing};
use crate::cluster::Peers;
use crate::cluster::registration::Registrar;
use crate::cluster::spread::Spread;
use crate::cluster::topics::Topics;
use crate::delivery::{Delivery, Groups};
use crate::error::{Error, Result};
use crate::lifecycle::{Lifecycle, Next};
use crate::log::signals::Signals;
use crate::log::{Log, Role, resume_clock};
use crate::model::state::State;
use crate::protocol;
use crate::publish::{DelayedMessages, Publisher, TransactionCoordinator};
use crate::replication::{Follower, Leader, Replication, Side};
use crate::retention::Retention;

pub(super) struct Run {
    pub parts: Parts,
    pub api: Arc<Api>,
}

/// Makes each part from those before it. The `clone`s share: each is of an `Arc`, or of the clock.
async fn make_parts(
    node: &Node,
    store: Store<State>,
    signals: Arc<Signals>,
    role: Role,
) -> Result<Parts> {
    let config = node.config.clone();
    let metrics = &node.monitor.metrics;
    let last_store_time_ms = store
        .submit(0, |writer| writer.last_store_time_ms())
        .await?
        .wait()
        .await?;
    let clock = resume_clock(
        config.time.clone(),
        &store.state().timeline,
        last_store_time_ms,
    );
    let lifecycle = Arc::new(Lifecycle::new(node.stop.child_token()));
    let log = Arc::new(Log::new(
        config.clone(),
        clock.clone(),
        lifecycle.clone(),
        store,
        signals,
        role.clone(),
    ));
    let peers = Arc::new(Peers::new(
        config.clone(),
        log.clone(),
        node.address.clone(),
        node.security.dialer.clone(),
    ));
    let groups = Arc::new(Groups::new(config.clone(), clock.clone(), log.clone()));
    let spread = Arc::new(Spread::new(
        config.clone(),
        clock.clone(),
        log.clone(),
        peers.clone(),
        groups.clone(),
    ));
    let topics = Arc::new(Topics::new(
        config.clone(),
        log.clone(),
        peers.clone(),
        spread.clone(),
        groups.clone(),
    ));
    let delivery = Arc::new(Delivery::new(
        config.clone(),
        clock.clone(),
        log.clone(),
        groups.clone(),
        spread.clone(),
        metrics.clone(),
        lifecycle.clone(),
    ));
    let (side, publishing) = match role {
        Role::Master => {
            let leader = Leader::new(
                config.clone(),
                clock.clone(),
                log.clone(),
                peers.clone(),
                groups.clone(),
                lifecycle.clone(),
            );
            let publishing = Publishing {
                publisher: Arc::new(Publisher::new(
                    config.clone(),
                    clock.clone(),
                    log.clone(),
                    spread.clone(),
                    topics.clone(),
                    metrics.clone(),
                )),
                delayed: Arc::new(DelayedMessages::new(
                    clock.clone(),
                    log.clone(),
                    spread.clone(),
                )),
                transactions: Arc::new(TransactionCoordinator::new(
                    config.clone(),
                    clock.clone(),
                    log.clone(),
                )),
            };
            (Side::Leader(Arc::new(leader)), Some(publishing))
        }
        Role::Follower(status) => {
            let follower = Follower::new(
                config.clone(),
                log.clone(),
                status,
                peers.clone(),
                groups.clone(),
                lifecycle.clone(),
            );
            (Side::Follower(Arc::new(follower)), None)
        }
    };
    let replication = Arc::new(Replication::new(
        config.clone(),
        log.clone(),
        lifecycle.clone(),
        metrics.clone(),
        side,
    ));
    Ok(Parts {
        config,
        clock,
        lifecycle,
        log,
        peers,
        spread,
        topics,
        publishing,
        groups,
        delivery,
        replication,
        set_aside: Arc::default(),
        started_at: node.started_at,
    })
}

impl Run {
    /// Makes the parts for the role that `next` asks for, and starts their tasks.
    pub(super) async fn begin(
        node: &Node,
        store: Store<State>,
        signals: Arc<Signals>,
        next: Next,
    ) -> Result<Arc<Self>> {
        let role = match next {
            Next::Lead { .. } => Role::Master,
            _ => Role::Follower(Arc::default()),
        };
        let parts = make_parts(node, store, signals, role).await?;
        let run = Arc::new(Self {
            api: Arc::new(Api::new(parts.clone())),
            parts,
        });
        if let Err(error) = run.start_role(next).await {
            _ = run.close_store().await;
            return Err(error);
        }
        let Parts {
            config,
            lifecycle,
            log,
            groups,
            set_aside,
            ..
        } = run.parts.clone();
        lifecycle.spawn_until_stop(groups.run_group_upkeep());
        lifecycle.spawn_until_stop(log.run_key_indexing());
        lifecycle.spawn_until_stop(set_aside.count(config.store.dir.clone()));
        node.monitor.watch(&run);
        Ok(run)
    }

    async fn start_role(&self, next: Next) -> Result<()> {
        let Parts {
            config,
            clock,
            lifecycle,
            log,
            spread,
            groups,
            publishing,
            ..
        } = self.parts.clone();
        match &self.parts.replication.side {
            Side::Leader(leader) => {
                if let Next::Lead {
                    progress,
                    expects_slave,
                } = next
                {
                    leader.begin_leading(progress, expects_slave).await?;
                }
                lifecycle.spawn_until_stop(Arc::clone(&spread).watch_catalogs());
                let leader = Arc::clone(leader);
                let least_held = Box::new(move || leader.least_held_by_slaves());
                let retention = Retention::new(config, clock, log, spread, groups, least_held);
                lifecycle.spawn_until_stop(Arc::new(retention).run_retention());
            }
            Side::Follower(follower) => {
                let hold_off = if let Next::Follow { hold_off } = next {
                    hold_off
                } else {
                    Duration::ZERO
                };
                lifecycle.spawn_until_stop(Arc::clone(follower).run(hold_off));
            }
        }
        if let Some(Publishing {
            delayed,
            transactions,
            ..
        }) = publishing
        {
            lifecycle.spawn_until_stop(delayed.run_timers());
            lifecycle.spawn_until_stop(transactions.run_transaction_checks());
        }
        Ok(())
    }

    /// Keeps the broker registered with every name server. Each drops its clone of `unlisted` after its first attempt.
    pub(super) fn register(&self, unlisted: Option<mpsc::Sender<()>>) {
        let Parts {
            config,
            lifecycle,
            log,
            peers,
            spread,
            ..
        } = self.parts.clone();
        let registrar = Arc::new(Registrar::new(
            Arc::clone(&config),
            log,
            peers,
            spread,
            Arc::clone(&lifecycle),
        ));
        for nameserver in &config.nameservers {
            lifecycle.spawn_until_stop(
                Arc::clone(&registrar).stay_registered(nameserver.clone(), unlisted.clone()),
            );
        }
    }

    /// Serves until the run stops, and closes the store.
    pub(super) async fn serve(&self, node: &Node, listener: TcpListener) -> Result<()> {
        let Parts { lifecycle, log, .. } = &self.parts;
        let serving = async {
            let served = protocol::serve(&self.api, &node.security, listener).await;
            lifecycle.stop.cancel();
            served
        };
        let serving_and_closing = async {
            let (served, saved) = tokio::join!(serving, self.wind_down());
            self.close_store().await.and(saved).and(served)
        };
        // A run that ends with no other to follow stops the whole broker, which starts the shutdown timeout.
        let stopping_broker = async {
            tokio::select! {
                () = lifecycle.stop.cancelled() => {}
                () = log.store.panicked() => lifecycle.note_panic(),
            }
            if !lifecycle.is_restarting() {
                node.stop.cancel();
            }
            std::future::pending().await
        };
        // The connections are closed even if this future is dropped at the timeout.
        let _close = lifecycle.closed.clone().drop_guard();
        let outcome = tokio::select! {
            outcome = serving_and_closing => outcome,
            never = stopping_broker => never,
        };
        if lifecycle.panicked.is_cancelled() || log.store.has_panicked() {
            return Err(Error::Panicked);
        }
        outcome
    }

    /// Once the run stops: waits for its tasks, saves the consumers' progress, lets the slaves copy the end of the log,
    /// and then closes the links.
    async fn wind_down(&self) -> Result<()> {
        let Parts {
            lifecycle,
            groups,
            replication,
            ..
        } = &self.parts;
        lifecycle.stop.cancelled().await;
        lifecycle.wait_for_tasks().await;
        let mut saved = Ok(());
        // After a panic, what is in memory cannot be trusted. The next start treats this stop as a crash.
        if !lifecycle.panicked.is_cancelled() {
            saved = groups.save_progress().await;
            if let Side::Leader(leader) = &replication.side {
                saved = saved.and(leader.end_leading().await);
            }
        }
        lifecycle.closed.cancel();
        // A broker that is changing roles, perhaps because its slave hangs, goes on even if the saving failed.
        if lifecycle.is_restarting() {
            Ok(())
        } else {
            saved
        }
    }

    async fn close_store(&self) -> Result<()> {
        let log = Arc::clone(&self.parts.log);
        blocking(move || log.store.close()).await
    }
}
