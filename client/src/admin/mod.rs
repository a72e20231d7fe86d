//! Managing a cluster: topics, groups, dead letters, transactions and broker groups.
//!
//! Its structs may gain fields, so end a literal with `..Default::default()`.

/// Makes a closure that sends one request to the broker that it is given.
macro_rules! call {
    ($method:ident, $request:expr) => {
        |broker: Arc<Broker>| {
            let request = $request;
            async move { broker.answer(broker.connection.admin().$method(request)).await }
        }
    };
}

mod brokers;
mod dead_letters;
mod groups;
mod messages;
mod topics;
mod transactions;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
pub use mrmq_proto::v1::{
    Blockage, BrokerGroup, BrokerInfo, BrokerStatus, Fate, Filter, GroupFate, GroupSettings, GroupStatus,
    GroupSummary, GroupUsage, MemberStatus, Move, Origin, ProgressStatus, QueueStatus, Retention,
    RetryPolicy, Role, Shard, SlaveStatus, Stage, Standing, SubscriptionStatus, TopicLayout, TopicStatus,
    TopicUsage, Usage, filter::Expression,
};
use tokio::time::Instant;

pub use self::brokers::{ClusterStatus, Promotion};
pub use self::dead_letters::{Cleared, DeadLetter, Letters};
pub use self::groups::{ResetTo, Selection};
pub use self::messages::{Findings, FoundMessage, Search};
pub use self::transactions::Undecided;
use crate::cluster::Cluster;
use crate::routes::Broker;
use crate::{Error, ErrorKind, Result};

/// How long a call waits for a name server to list a broker.
const ROUTE_PATIENCE: Duration = Duration::from_secs(3);

/// One answer from each broker, by its name.
pub type ByBroker<T> = BTreeMap<String, T>;

/// Whether a change that could reorder or strand messages goes ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Safety {
    /// It fails with [`ErrorKind::Conflict`], and says what is in the way.
    #[default]
    Checked,
    /// It goes ahead, as with `--force`.
    Forced,
}

/// Manages a cluster.
///
/// A call that only looks asks a slave if its master is down, and otherwise leaves that group out and logs a
/// warning. A call that changes a
/// group changes it on every broker that is up, and is an error if any is down; repeat it when that is back.
///
/// ```no_run
/// # async fn example(mq: mrmq_client::Client) -> mrmq_client::Result<()> {
/// let admin = mq.admin();
/// admin.create_topic("orders", Some(8)).await?;
/// for (broker, status) in admin.describe_group("billing").await? {
///     println!("{broker}: {} behind", status.queues.iter().map(|queue| queue.lag).sum::<u64>());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admin {
    cluster: Arc<Cluster>,
}

fn patience() -> Instant {
    Instant::now() + ROUTE_PATIENCE
}

impl Admin {
    pub(crate) fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster }
    }

    /// Every broker's answer. One that holds queues and is not known has an error.
    async fn ask_all<T, F: Future<Output = Result<T>>>(
        &self,
        only: Option<&str>,
        call: impl Fn(Arc<Broker>) -> F,
    ) -> Result<ByBroker<Result<T>>> {
        let is_wanted = |name: &String| only.is_none_or(|only| only == name);
        let brokers =
            self.cluster.brokers(patience()).await?.into_iter().filter(|broker| is_wanted(&broker.info.name));
        let answers =
            join_all(brokers.map(async |broker| (broker.info.name.clone(), call(broker).await))).await;
        let absent = self.cluster.table.borrow().holders().into_iter().filter(is_wanted);
        let all: ByBroker<_> = absent
            .map(|name| (name.clone(), Err(Error::unavailable(format!("{name} is down")))))
            .chain(answers)
            .collect();
        match only.filter(|_| all.is_empty()) {
            Some(name) => Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no broker {name:?}; see `mrmq cluster status`"),
            )),
            None => Ok(all),
        }
    }

    async fn look<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn(Arc<Broker>) -> F,
    ) -> Result<ByBroker<T>> {
        let mut answers = self.ask_all(None, call).await?;
        leave_out_the_down(&mut answers);
        all_answered(answers)
    }

    async fn change<T, F: Future<Output = Result<T>>>(
        &self,
        only: Option<&str>,
        call: impl Fn(Arc<Broker>) -> F,
    ) -> Result<ByBroker<T>> {
        all_answered(self.ask_all(only, call).await?)
    }

    /// Chains the pages of every broker. `fetch` gives a page's items, and where the next page starts.
    async fn paged<T, At, F>(
        &self,
        first: At,
        fetch: impl Fn(Arc<Broker>, At) -> F + Clone + Send + Sync + 'static,
    ) -> Result<BoxStream<'static, Result<T>>>
    where
        T: Send + 'static,
        At: Clone + Send + Sync + 'static,
        F: Future<Output = Result<(Vec<Result<T>>, Option<At>)>> + Send + 'static,
    {
        let first_pages = self.look(|broker| {
            let page = fetch(Arc::clone(&broker), first.clone());
            async move { Ok((broker, page.await?)) }
        });
        let all = stream::iter(first_pages.await?.into_values()).flat_map(move |(broker, (items, next))| {
            let fetch = fetch.clone();
            let rest = stream::try_unfold(next, move |next| {
                let page = next.map(|at| fetch(Arc::clone(&broker), at));
                async move {
                    let Some(page) = page else { return Ok(None) };
                    page.await.map(|(items, next)| Some((stream::iter(items), next)))
                }
            });
            stream::iter(items).chain(rest.try_flatten())
        });
        Ok(all.boxed())
    }
}

/// Unless no broker has answered. Returns their names.
fn leave_out_the_down<T>(answers: &mut ByBroker<Result<T>>) -> Vec<String> {
    let has_any = answers.values().any(Result::is_ok);
    let is_down = |_: &String, answer: &mut Result<T>| match answer {
        Err(error) if has_any && error.kind() == ErrorKind::Unavailable => {
            tracing::warn!("the answer is incomplete: {error}");
            true
        }
        _ => false,
    };
    answers.extract_if(.., is_down).map(|(broker, _)| broker).collect()
}

/// A broker that has never heard of a thing is no error, unless none has.
fn all_answered<T>(mut answers: ByBroker<Result<T>>) -> Result<ByBroker<T>> {
    let is_not_found =
        |answer: &Result<T>| answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    if !answers.values().all(is_not_found) {
        answers.retain(|_, answer| !is_not_found(answer));
    }
    answers.into_iter().map(|(broker, answer)| Ok((broker, answer?))).collect()
}
