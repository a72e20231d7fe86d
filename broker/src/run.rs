//! A broker's life. It runs one [`Core`] after another: to change its role, or to cut its log, it closes the store
//! and opens it again, so that no running part ever sees either change.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mrmq_proto::require;
use mrmq_proto::v1::SlaveProgress;
use mrmq_store::{Position, Store};
use mrmq_transport::server::{Security, monitor};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet, spawn_blocking};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::clock::Clock;
use crate::config::Config;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::grpc;
use crate::metrics::Metrics;
use crate::registration::{Peers, look_for_peers};
use crate::set_aside::SetAsideCounts;
use crate::signals::Signals;
use crate::spread::{Hearing, PendingDeletions};
use crate::state::State;

/// How long a starting broker waits for the name servers to list it.
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(2);

/// How a `Core` begins.
pub(crate) enum Next {
    /// As the master, with what consumers did on it while it was a slave.
    Lead { progress: SlaveProgress, expects_slave: bool },
    /// As a slave, at least until it has seen how the rest of its group stands, and at least for this long.
    Follow { hold_off: Duration },
    /// The same, after setting its log aside from this position on.
    SetAside(Position),
    /// The same, after emptying it to become a copy of a log that begins with this segment.
    Adopt { store_id: Uuid, first_segment: Range<Position> },
    /// It does not: the broker exits.
    Exit(Error),
}

/// A running broker.
pub struct Broker {
    address: String,
    running: JoinHandle<Result<()>>,
}

/// What outlasts each `Core`.
struct Host {
    config: Config,
    listener: std::net::TcpListener,
    address: String,
    security: Security,
    metrics: Arc<Metrics>,
    _monitoring: JoinSet<()>,
    started_at: Instant,
    stop: CancellationToken,
}

impl Broker {
    /// Recovers the store and serves on `listener` until `stop` is cancelled. When this returns, each name server
    /// that could be reached lists the broker. A master that has had a slave may still be restoring.
    pub async fn start(
        mut config: Config,
        listener: TcpListener,
        stop: CancellationToken,
    ) -> Result<Self, Error> {
        let address = config.check(listener.local_addr()?).await?;
        let security = config.security.load(address.rsplit_once(':').map_or(&address, |(host, _)| host))?;
        // Before the store is opened, so that a long recovery is not taken for death.
        let (for_metrics, metrics) =
            (config.security.listen_for_metrics(config.metrics_address).await?, Arc::<Metrics>::default());
        config.store.observer = Some(metrics.clone());
        let watched = (security.clone(), Arc::clone(&metrics));
        let host = Host {
            security,
            metrics,
            _monitoring: JoinSet::from_iter([
                async move { monitor(for_metrics, &watched.0, &*watched.1).await },
            ]),
            config,
            listener: listener.into_std()?,
            address: address.clone(),
            started_at: Instant::now(),
            stop: stop.child_token(),
        };
        // If this future is dropped, nobody is left to stop the broker.
        let stop_if_dropped = host.stop.clone().drop_guard();
        let (store, signals) = host.open_store().await?;
        let first = match host.first_role(&store).await {
            Ok(next) => host.begin(store, signals, next).await?,
            Err(error) => return blocking(move || store.close()).await.and(Err(error)),
        };
        let (unlisted, mut all_listed) = mpsc::channel(1);
        let running = tokio::spawn(host.run(first, unlisted));
        drop(tokio::time::timeout(REGISTRATION_PATIENCE, all_listed.recv()).await);
        stop_if_dropped.disarm();
        Ok(Self { address, running })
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

impl Host {
    async fn open_store(&self) -> Result<(Store<State>, Arc<Signals>)> {
        let (options, signals) = (self.config.store.clone(), Arc::<Signals>::default());
        let listener = Arc::clone(&signals);
        Ok((
            blocking(move || Store::open(options, move |state, grown| listener.on_confirm(state, grown)))
                .await?,
            signals,
        ))
    }

    /// A master goes straight ahead only if there is no sign of a slave that could hold more than it does.
    async fn first_role(&self, store: &Store<State>) -> Result<Next> {
        let (config, lineage) = (&self.config, Arc::clone(&store.state().lineage));
        let stored_name = &lineage.started.broker_name;
        // Layouts and handles name the broker, so under another name it would disown its own queues.
        require!(
            stored_name.is_empty() || *stored_name == config.name,
            "the data in {} belongs to the broker {stored_name}; pass --name {stored_name}, or another --data-dir",
            config.store.dir.display()
        );
        let may_have_peer = match look_for_peers(config, &self.security.dialer, &self.address).await? {
            Peers::Known => true,
            Peers::None => false,
            // A store that has been emptied has no other way to learn that it had a slave.
            Peers::NoAnswer => lineage.epochs.is_empty(),
        };
        let has_been_paired = lineage.term() > 0 || lineage.pairing.slave_id.is_some() || store.is_partial();
        Ok(match config.role() {
            crate::Role::AsyncMaster if !may_have_peer && !has_been_paired => {
                Next::Lead { progress: SlaveProgress::default(), expects_slave: false }
            }
            _ => Next::Follow { hold_off: Duration::ZERO },
        })
    }

    async fn begin(&self, store: Store<State>, signals: Arc<Signals>, next: Next) -> Result<Arc<Core>> {
        let (cluster, delivery, checkers, keyed_holds, replication, shortage, closed, after, tasks) =
            Default::default();
        let last_store_time_ms = store.submit(0, |writer| writer.last_store_time_ms()).await?.wait().await?;
        let clock = Clock::resume(Arc::clone(&self.config.time), &store.state().timeline, last_store_time_ms);
        let core = Arc::new(Core {
            config: self.config.clone(),
            address: self.address.clone(),
            is_master: matches!(next, Next::Lead { .. }),
            started_at: self.started_at,
            security: self.security.clone(),
            metrics: Arc::clone(&self.metrics),
            clock,
            set_aside: SetAsideCounts::default(),
            hearing: Hearing::default(),
            pending_deletions: PendingDeletions::default(),
            stop: self.stop.child_token(),
            next: after,
            store,
            signals,
            cluster,
            delivery,
            checkers,
            keyed_holds,
            replication,
            shortage,
            closed,
            tasks,
        });
        match next {
            Next::Lead { progress, expects_slave } => {
                if let Err(error) = core.begin_leading(progress, expects_slave).await {
                    drop(blocking(move || core.store.close()).await);
                    return Err(error);
                }
                core.spawn_until_stop(Arc::clone(&core).watch_catalogs());
                core.spawn_until_stop(Arc::clone(&core).run_timers());
                core.spawn_until_stop(Arc::clone(&core).run_transaction_checks());
                core.spawn_until_stop(Arc::clone(&core).run_retention());
            }
            Next::Follow { hold_off } => core.spawn_until_stop(Arc::clone(&core).seek_master(hold_off)),
            _ => core.spawn_until_stop(Arc::clone(&core).seek_master(Duration::ZERO)),
        }
        core.spawn_until_stop(Arc::clone(&core).run_group_upkeep());
        core.spawn_until_stop(Arc::clone(&core).run_key_indexing());
        core.spawn_until_stop(Arc::clone(&core).count_set_aside());
        *self.metrics.core.lock() = Arc::downgrade(&core);
        Ok(core)
    }

    async fn run(self, mut core: Arc<Core>, unlisted: mpsc::Sender<()>) -> Result<()> {
        let mut unlisted = Some(unlisted);
        loop {
            for nameserver in &self.config.nameservers {
                core.spawn_until_stop(
                    Arc::clone(&core).stay_registered(nameserver.clone(), unlisted.clone()),
                );
            }
            unlisted = None;
            let outcome = serve(&core, TcpListener::from_std(self.listener.try_clone()?)?).await;
            let Some(next) = core.next.lock().take().filter(|_| !self.stop.is_cancelled()) else {
                return outcome;
            };
            outcome?;
            if let Next::Exit(error) = next {
                return Err(error);
            }
            self.cut_log(&core.store.state(), &next).await?;
            let (store, signals) = self.open_store().await?;
            core = self.begin(store, signals, next).await?;
        }
    }

    async fn cut_log(&self, state: &State, next: &Next) -> Result<()> {
        let (options, preface) = (self.config.store.clone(), crate::dump::preface(state, next));
        let saved = match *next {
            Next::SetAside(from) => blocking(move || mrmq_store::set_aside(&options, from, &preface)).await?,
            Next::Adopt { store_id, ref first_segment } => {
                let first_segment = first_segment.clone();
                blocking(move || mrmq_store::adopt(&options, store_id, first_segment, &preface)).await?
            }
            _ => None,
        };
        if let Some(path) = saved {
            tracing::warn!(
                "this log had a tail that its group's does not; `mrmq store dump --file {path}` shows it, and \
                 `mrmq store resend {path}` sends its messages again",
                path = path.display()
            );
        }
        Ok(())
    }
}

/// Serves until the `Core` stops, and closes its store.
async fn serve(core: &Arc<Core>, listener: TcpListener) -> Result<()> {
    let serving = async {
        let served = grpc::serve(core, listener).await;
        core.stop.cancel();
        served
    };
    // Let the sessions end, save what they did, let the slaves have that, and only then hang up.
    let stopping = async {
        core.stop.cancelled().await;
        core.tasks.close();
        core.tasks.wait().await;
        let saved = core.save_progress().await.and(core.end_leading().await);
        core.closed.cancel();
        // A broker that is changing roles, perhaps because its slave hangs, goes on without that.
        if core.next.lock().is_some() { Ok(()) } else { saved }
    };
    let (served, saved) = tokio::join!(serving, stopping);
    let closing = Arc::clone(core);
    blocking(move || closing.store.close()).await.and(saved).and(served)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> mrmq_store::Result<T> + Send + 'static,
) -> Result<T> {
    Ok(spawn_blocking(work).await.map_err(std::io::Error::from)??)
}
