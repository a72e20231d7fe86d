//! Managing a cluster: topics, groups, dead letters, transactions and broker groups.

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
mod messages;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use mrmq_proto::v1::{self, reset_group_request::To};
pub use mrmq_proto::v1::{
    Blockage, BrokerGroup, BrokerInfo, BrokerStatus, Fate, Filter, GroupFate, GroupSettings, GroupStatus,
    GroupSummary, GroupUsage, MemberStatus, Move, Origin, ProgressStatus, QueueStatus, Retention,
    RetryPolicy, Role, Shard, SlaveStatus, Stage, Standing, SubscriptionStatus, TopicLayout, TopicStatus,
    TopicUsage, Usage, filter::Expression,
};
use tokio::time::Instant;

pub use self::brokers::{ClusterStatus, Promotion};
pub use self::messages::{Findings, FoundMessage, Search};
use crate::cluster::Cluster;
use crate::producer::end_transaction;
use crate::received::time_from_ms;
use crate::routes::Broker;
use crate::{Error, ErrorKind, HalfMessage, Received, Result, StartFrom};

/// How long a call waits for a name server to list a broker.
const ROUTE_PATIENCE: Duration = Duration::from_secs(3);

/// One answer from each broker, by its name.
pub type ByBroker<T> = BTreeMap<String, T>;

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

/// Some of a group's queues. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Only this topic's.
    pub topic: Option<String>,
    /// Only this broker's.
    pub broker: Option<String>,
    /// Only the queue with this number.
    pub queue: Option<u32>,
}

impl Selection {
    /// On the wire, an empty name would select every topic.
    fn checked(self) -> Result<Self> {
        self.topic.as_deref().map(mrmq_proto::names::check_readable_topic).transpose()?;
        Ok(self)
    }
}

/// Where [`Admin::reset_group`] moves a group to.
#[derive(Clone, Copy, Debug)]
pub enum ResetTo {
    /// The first message, the end, or a time.
    Position(StartFrom),
    /// An offset. One past a queue's end means its end.
    Offset(u64),
}

/// A message that a group gave up on.
#[derive(Clone, Debug)]
pub struct DeadLetter {
    /// The broker that holds it.
    pub broker: String,
    /// Where it was first delivered from, and its last error.
    pub origin: Origin,
    /// How many deliveries failed.
    pub attempts: u32,
    /// When the group gave up.
    pub dead_time: SystemTime,
    message: Received,
}

impl Deref for DeadLetter {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.message
    }
}

/// What resending or purging dead letters did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cleared {
    /// How many were resent or purged.
    pub messages: u64,
    /// How many could not be resent, because their topic has been deleted.
    pub orphaned: u64,
}

/// A transaction that has no decision yet.
#[derive(Clone, Debug)]
pub struct Undecided {
    /// Its message, and the handle for [`Admin::resolve_transaction`].
    pub half: HalfMessage,
    /// The group whose producers are asked about it.
    pub producer_group: String,
    /// When it began.
    pub store_time: SystemTime,
    /// The broker has stopped asking.
    pub checks_exhausted: bool,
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

    async fn change_topic<F: Future<Output = Result<TopicLayout>>>(
        &self,
        call: impl Fn(Arc<Broker>) -> F,
    ) -> Result<TopicLayout> {
        let layout = self.cluster.ask_any(patience(), call).await?;
        self.cluster.adopt(layout.clone());
        Ok(layout)
    }

    /// Creates a topic with this many queues on each broker group; the default is 4. If it exists, it is
    /// left as it is. Either way, returns its layout.
    pub async fn create_topic(&self, topic: &str, queues: Option<u32>) -> Result<TopicLayout> {
        self.change_topic(call!(
            create_topic,
            v1::CreateTopicRequest { topic: topic.into(), queues, on_first_send: false }
        ))
        .await
    }

    /// Sets a topic's queues on each broker group, and extends it to new groups. Unless `force` is set, it
    /// fails if an orderly group has a backlog that the change could reorder.
    pub async fn update_topic(&self, topic: &str, queues: Option<u32>, force: bool) -> Result<TopicLayout> {
        self.change_topic(call!(update_topic, v1::UpdateTopicRequest { topic: topic.into(), queues, force }))
            .await
    }

    /// Replaces the fields that are set in `retention`. With 0, one goes back to the brokers' setting.
    pub async fn set_retention(&self, topic: &str, retention: Retention) -> Result<TopicLayout> {
        let request = v1::SetRetentionRequest { topic: topic.into(), retention: Some(retention) };
        self.change_topic(call!(set_retention, request.clone())).await
    }

    /// What holds the space on each broker group's master.
    pub async fn usage(&self) -> Result<ByBroker<Usage>> {
        self.look(call!(get_usage, v1::GetUsageRequest {})).await
    }

    /// Deletes a topic with its messages, delayed messages, retries and all progress on it.
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        self.change_topic(call!(delete_topic, v1::TopicRequest { topic: topic.into() })).await.map(drop)
    }

    /// Every topic, in name order.
    pub async fn list_topics(&self) -> Result<Vec<TopicLayout>> {
        self.cluster.brokers(patience()).await?;
        let mut layouts: Vec<_> =
            self.cluster.table.borrow().layouts().map(|layout| TopicLayout::clone(layout)).collect();
        layouts.sort_by(|a, b| a.topic.cmp(&b.topic));
        Ok(layouts)
    }

    /// A topic's queues.
    pub async fn describe_topic(&self, topic: &str) -> Result<ByBroker<TopicStatus>> {
        self.look(call!(describe_topic, v1::TopicRequest { topic: topic.into() })).await
    }

    /// Creates a group if need be, and replaces the settings that are set in `settings`.
    pub async fn create_group(&self, group: &str, settings: GroupSettings) -> Result<()> {
        let request = v1::PutGroupRequest { group: group.into(), settings: Some(settings), create: true };
        self.change(None, call!(put_group, request.clone())).await.map(drop)
    }

    /// Replaces the settings that are set in `settings`. A member's own settings override these.
    pub async fn update_group(&self, group: &str, settings: GroupSettings) -> Result<()> {
        // A broker that has not met the group yet needs the settings too.
        self.describe_group(group).await?;
        let request = v1::PutGroupRequest {
            group: group.into(),
            settings: Some(settings),
            create: !group.contains('@'),
        };
        self.change(None, call!(put_group, request.clone())).await.map(drop)
    }

    /// Stops leasing messages to a group, or starts again. Its members stay connected.
    pub async fn set_paused(&self, group: &str, paused: bool) -> Result<()> {
        self.update_group(group, GroupSettings { paused: Some(paused), ..Default::default() }).await
    }

    /// Every group and named broadcast instance, in name order, summed over the brokers.
    pub async fn list_groups(&self) -> Result<Vec<GroupSummary>> {
        let mut groups = BTreeMap::<String, GroupSummary>::new();
        for part in self
            .look(call!(list_groups, v1::ListGroupsRequest {}))
            .await?
            .into_values()
            .flat_map(|list| list.groups)
        {
            groups.entry(part.group.clone()).or_default().add(part);
        }
        Ok(groups.into_values().collect())
    }

    /// A group's members, subscriptions and progress. `group` may also be `group@instance`.
    pub async fn describe_group(&self, group: &str) -> Result<ByBroker<GroupStatus>> {
        self.look(call!(describe_group, v1::GroupRequest { group: group.into() })).await
    }

    /// Moves a group back or forward, even while its members run. A dry run only says how it would move.
    pub async fn reset_group(
        &self,
        group: &str,
        selection: Selection,
        to: ResetTo,
        dry_run: bool,
    ) -> Result<ByBroker<Vec<Move>>> {
        let to = Some(match to {
            ResetTo::Position(start) => To::Position(start.into()),
            ResetTo::Offset(offset) => To::Offset(offset),
        });
        let Selection { topic, broker, queue } = selection.checked()?;
        let request = v1::ResetGroupRequest {
            group: group.into(),
            topic: topic.unwrap_or_default(),
            queue,
            to,
            dry_run,
        };
        self.change(broker.as_deref(), call!(reset_group, request.clone())).await.map(moves)
    }

    /// Dead-letters the message that blocks each selected queue, if one does.
    pub async fn skip_blocked(&self, group: &str, selection: Selection) -> Result<ByBroker<Vec<Move>>> {
        let Selection { topic, broker, queue } = selection.checked()?;
        let request = v1::SkipBlockedRequest { group: group.into(), topic: topic.unwrap_or_default(), queue };
        self.change(broker.as_deref(), call!(skip_blocked, request.clone())).await.map(moves)
    }

    /// Deletes a group with its progress, retries and dead letters. It must have no members.
    pub async fn delete_group(&self, group: &str) -> Result<()> {
        self.change(None, call!(delete_group, v1::GroupRequest { group: group.into() })).await.map(drop)
    }

    /// A group's dead letters, broker by broker and oldest first. They are fetched as they are read.
    pub async fn dead_letters(&self, group: &str) -> Result<BoxStream<'static, Result<DeadLetter>>> {
        let group = group.to_owned();
        self.paged(0, move |broker, from_offset| {
            let request = v1::ListDeadLettersRequest { group: group.clone(), from_offset };
            async move {
                let page = broker.answer(broker.connection.admin().list_dead_letters(request)).await?;
                let letters = page.messages.into_iter().map(|stored| {
                    Ok(DeadLetter {
                        broker: broker.info.name.clone(),
                        origin: *stored.origin.unwrap_or_default(),
                        attempts: stored.attempt,
                        dead_time: time_from_ms(stored.store_time_ms),
                        message: Received::decode(stored.message)?,
                    })
                });
                Ok((letters.collect(), page.next_offset))
            }
        })
        .await
    }

    /// Delivers dead letters to their group again, from attempt 1: those with these ids, or all if none is given.
    pub async fn resend_dead_letters(&self, group: &str, message_ids: &[String]) -> Result<Cleared> {
        self.clear_dead_letters(group, message_ids, true).await
    }

    /// Discards dead letters: those with these ids, or all if none is given.
    pub async fn purge_dead_letters(&self, group: &str, message_ids: &[String]) -> Result<Cleared> {
        self.clear_dead_letters(group, message_ids, false).await
    }

    async fn clear_dead_letters(&self, group: &str, message_ids: &[String], resend: bool) -> Result<Cleared> {
        let clear = |broker: Arc<Broker>| async move {
            let (mut pages, mut offsets) = (Vec::new(), None);
            while pages.is_empty() || offsets.is_some() {
                let request = v1::ClearDeadLettersRequest {
                    group: group.into(),
                    resend,
                    message_ids: message_ids.into(),
                    offsets,
                };
                let page = broker.answer(broker.connection.admin().clear_dead_letters(request)).await?;
                offsets = page.rest;
                pages.push(page);
            }
            Ok(pages)
        };
        let pages = self.change(None, clear).await?.into_values().flatten();
        Ok(pages.fold(Cleared::default(), |sum, page| Cleared {
            messages: sum.messages + page.cleared,
            orphaned: sum.orphaned + page.orphaned,
        }))
    }

    /// The undecided transactions of one producer group or of all, broker by broker and oldest first.
    pub async fn transactions(
        &self,
        producer_group: Option<&str>,
    ) -> Result<BoxStream<'static, Result<Undecided>>> {
        let producer_group = producer_group.unwrap_or_default().to_owned();
        self.paged(String::new(), move |broker, after_handle| {
            let request =
                v1::ListTransactionsRequest { producer_group: producer_group.clone(), after_handle };
            async move {
                let page =
                    broker.answer(broker.connection.admin().list_transactions(request)).await?.transactions;
                let next = page.last().map(|last| last.handle.clone());
                let undecided = page.into_iter().map(|pending| {
                    Ok(Undecided {
                        half: HalfMessage::decode(
                            pending.handle,
                            pending.topic,
                            pending.checks,
                            pending.message,
                        )?,
                        producer_group: pending.producer_group,
                        store_time: time_from_ms(pending.store_time_ms),
                        checks_exhausted: pending.checks_exhausted,
                    })
                });
                Ok((undecided.collect(), next))
            }
        })
        .await
    }

    /// Commits a transaction, or rolls it back, in its producer's place.
    pub async fn resolve_transaction(&self, handle: &str, commit: bool) -> Result<()> {
        end_transaction(&self.cluster, handle, commit, patience()).await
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

fn moves(answers: ByBroker<v1::Moves>) -> ByBroker<Vec<Move>> {
    answers.into_iter().map(|(broker, moves)| (broker, moves.moves)).collect()
}
