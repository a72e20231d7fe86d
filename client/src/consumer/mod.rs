//! Consuming. A `session` with each broker puts leased messages in the `inbox`, `handlers` take them out,
//! and the session reports what became of them. The brokers do the rest: assignment, retries and order.

mod builder;
mod delivery;
mod handlers;
mod inbox;
mod roster;
mod session;
mod stream;
mod subscription;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mrmq_proto::v1::{self, Credit, Join};
use mrmq_proto::{names, require};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

pub use builder::ConsumerBuilder;
pub use delivery::{BatchFailure, Delivery, Failure};
pub use stream::{Deliveries, Unsettled};
pub use subscription::{StartFrom, Subscription};

use self::inbox::Inbox;
use self::roster::{Roster, Stage};
use crate::cluster::Cluster;
use crate::lifecycle::Lifecycle;
use crate::{Client, Error, ErrorKind, Result};

/// How long subscribing waits for a name server to list a broker.
const ROUTE_PATIENCE: Duration = Duration::from_secs(3);
/// And then for the brokers: long enough to give up on a frozen master, and to ask its slave.
const SUBSCRIBE_PATIENCE: Duration = Duration::from_secs(6);
/// How long a broker has to store the group's progress when the consumer leaves.
const LEAVE_PATIENCE: Duration = Duration::from_secs(3);
/// How long handlers have to finish when a consumer is dropped.
const DROP_TIMEOUT: Duration = Duration::from_secs(25);

/// A running member of a consumer group. It reconnects by itself. Dropping it shuts it down in the
/// background; call [`shutdown`](Self::shutdown) to wait for that.
///
/// ```no_run
/// use std::time::Duration;
///
/// # async fn example(consumer: mrmq_client::Consumer) -> mrmq_client::Result<()> {
/// consumer.subscribe("refunds").await?;
/// consumer.unsubscribe("orders");
/// consumer.shutdown(Duration::from_secs(25)).await?;
/// # Ok(()) }
/// ```
#[must_use = "a consumer stops when it is dropped"]
pub struct Consumer {
    shared: Arc<Shared>,
}

struct Shared {
    cluster: Arc<Cluster>,
    lifecycle: Arc<Lifecycle>,
    join: Join,
    credit: Credit,
    start: StartFrom,
    inbox: Arc<Inbox>,
    roster: watch::Sender<Roster>,
    workers: Mutex<JoinSet<()>>,
    /// Until then, failures go to the caller rather than to the log.
    has_started: AtomicBool,
}

impl Consumer {
    fn spawn(client: &Client, join: Join, credit: Credit, start: StartFrom) -> Self {
        let (cluster, lifecycle, inbox) =
            (Arc::clone(&client.cluster), client.consumers.add(), Arc::new(Inbox::new(join.orderly)));
        let (roster, workers, has_started) = Default::default();
        let shared =
            Arc::new(Shared { cluster, lifecycle, join, credit, start, inbox, roster, workers, has_started });
        let running = Arc::clone(&shared);
        shared.lifecycle.spawn(async move {
            tokio::select! {
                never = running.cluster.for_each_group(|name| session::stay_joined(Arc::clone(&running), name)) => never,
                outcome = running.wind_down() => outcome,
            }
        });
        Self { shared }
    }

    fn started(self) -> Self {
        self.shared.has_started.store(true, Ordering::Relaxed);
        self
    }

    /// Adds a topic, or changes its filter. A topic that is new to the group starts where the builder said, and
    /// that is stored when this returns.
    pub async fn subscribe(&self, subscription: impl Into<Subscription>) -> Result<()> {
        self.subscribe_all(vec![subscription.into()]).await
    }

    async fn subscribe_all(&self, subscriptions: Vec<Subscription>) -> Result<()> {
        let Shared { cluster, roster, start, .. } = &*self.shared;
        let subscriptions: Vec<_> = subscriptions.into_iter().map(Subscription::into_wire).collect();
        let mut topics = Vec::new();
        for v1::Subscription { topic, .. } in &subscriptions {
            names::check_readable_topic(topic)?;
            require!(!topics.contains(topic), "{topic} is subscribed twice; join the filters into one");
            topics.push(topic.clone());
        }
        if roster.borrow().stage != Stage::Running {
            return Err(Error::closed("consumer"));
        }
        let brokers = cluster.brokers(Instant::now() + ROUTE_PATIENCE).await?;
        let brokers: Vec<_> = brokers.iter().map(|broker| broker.info.name.clone()).collect();
        let mut earlier = Vec::new();
        roster.send_modify(|roster| {
            let want = |wanted| roster.want(v1::Subscription { start: Some((*start).into()), ..wanted });
            earlier = subscriptions.into_iter().filter_map(want).collect();
        });

        drop(
            timeout(
                SUBSCRIBE_PATIENCE,
                roster.subscribe().wait_for(|roster| roster.outcome(&brokers, &topics).is_some()),
            )
            .await,
        );
        let outcome = {
            // Out of patience, one broker's word is enough: the others get the same start when they answer.
            let roster = roster.borrow();
            let best = || roster.verdicts(&brokers, &topics).flatten().max_by_key(Result::is_ok);
            roster.outcome(&brokers, &topics).or_else(best)
        };
        outcome
            .unwrap_or_else(|| Err(Error::unavailable("no broker has answered; see `mrmq cluster status`")))
            .inspect_err(|_| {
                roster.send_modify(|roster| {
                    roster.wanted.retain(|topic, _| !topics.contains(topic));
                    earlier.into_iter().for_each(|wanted| _ = roster.want(wanted.subscription));
                });
            })
    }

    /// Stops reading a topic, within moments. The group keeps its place there.
    pub fn unsubscribe(&self, topic: &str) {
        self.shared.roster.send_modify(|roster| _ = roster.wanted.remove(topic));
    }

    /// Whether it has a session with any broker at this moment.
    pub fn is_connected(&self) -> bool {
        self.shared
            .roster
            .borrow()
            .standings
            .values()
            .any(|standing| standing.failure.is_none() && !standing.has_left)
    }

    /// Why it is not consuming from a broker group at this moment, if it has tried and is not.
    pub fn failure_on(&self, broker: &str) -> Option<Error> {
        let roster = self.shared.roster.borrow();
        let standing = roster.standings.get(broker)?;
        let refusal = standing.answers.values().find_map(|(_, answer)| answer.as_ref().err());
        standing.failure.as_ref().or(refusal).cloned()
    }

    /// The name that `mrmq group describe` shows for this member.
    pub fn member_id(&self) -> &str {
        &self.shared.join.member_id
    }

    /// Takes no more messages, gives back those that were prefetched, waits up to `timeout` for those being
    /// handled, and then waits a moment for the brokers to store the group's progress.
    ///
    /// It is an error if handlers had to be cancelled, or a broker could not be told. Nothing is lost either
    /// way: those messages are delivered again.
    pub async fn shutdown(&self, timeout: Duration) -> Result<()> {
        self.shared.inbox.close();
        self.shared.lifecycle.stop(timeout).await
    }
}

impl Shared {
    fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
    }

    async fn wind_down(&self) -> Result<()> {
        self.lifecycle.stop_asked().await;
        self.inbox.close();
        self.roster.send_modify(|roster| roster.stage = Stage::Draining);
        tokio::select! {
            () = self.inbox.drained() => {}
            () = self.lifecycle.time_up() => {}
        }
        self.workers.lock().abort_all();
        let unfinished = self.inbox.running();

        self.roster.send_modify(|roster| roster.stage = Stage::Leaving);
        let have_left = |roster: &Roster| {
            roster.standings.values().all(|standing| standing.has_left || standing.failure.is_some())
        };
        drop(timeout(LEAVE_PATIENCE, self.roster.subscribe().wait_for(have_left)).await);
        let incomplete = |cause: String| {
            Err(Error::new(ErrorKind::Incomplete, format!("some messages may be delivered again: {cause}")))
        };
        let roster = self.roster.borrow();
        let mut untold =
            roster.standings.iter().filter(|(_, standing)| !standing.has_left || standing.failure.is_some());
        match untold.find(|(broker, _)| self.inbox.has_used(broker)) {
            _ if unfinished > 0 => {
                incomplete(format!("{unfinished} were still being handled when the time was up"))
            }
            Some((broker, _)) => {
                incomplete(format!("{broker} could not be told of the last acknowledgements"))
            }
            None => Ok(()),
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.shared.lifecycle.ask_to_stop(DROP_TIMEOUT);
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("group", &self.shared.join.group)
            .field("member_id", &self.member_id())
            .finish()
    }
}
