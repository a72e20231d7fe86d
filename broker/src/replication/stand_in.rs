//! A slave that serves consumers while its master is away.
//!
//! It cannot write to the log, so the delivery engine's events are applied to a copy of the state instead. What
//! they added up to is forwarded when the master returns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use mrmq_proto::transport::describe;
use mrmq_proto::v1::{LogSummary, QueueProgress, SlaveProgress, SubscriptionProgress, SubscriptionStatus};
use mrmq_proto::{names, require};
use mrmq_store::{Offset, QueueKey};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use super::history::History;
use crate::core::Core;
use crate::delivery::{Terms, ensure_group};
use crate::error::{Error, Result};
use crate::event::{CursorRef, Event, Progress, Subscribed, offset_ranges, stored_range};
use crate::limits::MAX_SUBSCRIPTIONS_PER_GROUP;
use crate::state::{Catalog, GroupName, State};

/// How long running handlers have to finish before their members are sent back to the master.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
const FORWARD_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct StandIn {
    supposed: Mutex<Option<Arc<State>>>,
    takes_members: AtomicBool,
}

impl StandIn {
    pub(crate) fn takes_members(&self) -> bool {
        self.takes_members.load(Ordering::SeqCst)
    }

    pub(crate) fn supposed_state(&self) -> Option<Arc<State>> {
        self.supposed.lock().clone()
    }

    pub(crate) fn suppose(&self, decide: impl FnOnce(&State) -> Result<Vec<Event>>) -> Result<()> {
        let mut supposed = self.supposed.lock();
        let state = Arc::make_mut(
            supposed.as_mut().ok_or_else(|| Error::TryAgain("this slave's master is back".into()))?,
        );
        decide(state)?.into_iter().for_each(|event| state.suppose(event));
        Ok(())
    }
}

impl Core {
    pub(crate) fn require_serving(&self, orderly: bool) -> Result<()> {
        match self.replication.stand_in.takes_members() {
            true if orderly => Err(Error::TryAgain(format!(
                "an orderly group waits for the master of {}, which is away",
                self.config.name
            ))),
            true => Ok(()),
            false => self.require_master(),
        }
    }

    pub(super) fn set_standing_in(&self, is_standing_in: bool) {
        let stand_in = &self.replication.stand_in;
        if is_standing_in {
            stand_in.supposed.lock().get_or_insert_with(|| self.store.state());
            self.delivery.set_held(false);
        }
        if stand_in.takes_members.swap(is_standing_in, Ordering::SeqCst) != is_standing_in {
            self.signals.catalog_version.send_modify(|_| ());
        }
    }

    /// Stops leasing, and returns what has been done so far. The members stay, so that none goes to the master
    /// before this has.
    async fn drain(&self) -> Result<SlaveProgress> {
        let membership = self.delivery.membership.lock().await;
        self.set_standing_in(false);
        drop(membership);
        self.delivery.set_held(true);
        wait_briefly_while(|| self.delivery.has_leases()).await;
        self.save_progress().await?;
        let (logged, supposed) = (self.store.state(), self.state());
        Ok(SlaveProgress {
            epoch: supposed.lineage.started.epoch.id,
            subscriptions: progress_beyond(&logged.catalog, &supposed.catalog),
        })
    }

    /// Ends every session, and returns all that was done here.
    pub(super) async fn stand_down(&self) -> Result<SlaveProgress> {
        self.drain().await?;
        wait_briefly_while(|| self.delivery.dismiss_members()).await;
        self.drain().await
    }

    /// Sends this broker's consumers, and what they have done, to the master.
    pub(super) async fn hand_back(&self, master: &LogSummary) -> Result<()> {
        if self.replication.stand_in.supposed_state().is_none() {
            return Ok(());
        }
        let forward = async |progress: SlaveProgress| {
            if progress.subscriptions.is_empty() {
                return Ok(());
            }
            let mut client = self.connect(master.address())?.replica();
            match timeout(FORWARD_TIMEOUT, client.forward_progress(progress)).await {
                Ok(Ok(_)) => Ok(()),
                // Replication must not wait on what can never be taken. Those messages are delivered again.
                Ok(Err(status))
                    if matches!(
                        status.code(),
                        Code::InvalidArgument | Code::ResourceExhausted | Code::OutOfRange
                    ) =>
                {
                    tracing::warn!(
                        "the master has not taken all of the consumers' progress: {}",
                        describe(&status)
                    );
                    Ok(())
                }
                _ => Err(Error::TryAgain("the master has not taken the consumers' progress yet".into())),
            }
        };
        forward(self.drain().await?).await?;
        forward(self.stand_down().await?).await?;
        self.delivery.forget();
        *self.replication.stand_in.supposed.lock() = None;
        Ok(())
    }

    /// On the master: takes a slave's progress as acknowledgements, as far as the two logs agree.
    pub(crate) async fn accept_progress(&self, progress: SlaveProgress) -> Result<()> {
        let _membership = self.delivery.membership.lock().await;
        let state = self.store.state();
        let Some(agreed_end) = state.lineage.end_of_epoch(progress.epoch) else { return Ok(()) };
        let accept = async |forwarded: SubscriptionProgress| {
            let SubscriptionStatus { group, topic, filter, revision, start_time_ms, .. } =
                forwarded.terms.unwrap_or_default();
            names::check_group(GroupName(&group).base())?;
            names::check_readable_topic(&topic)?;
            require!(group.len() <= 256, "the instance's name is too long");
            let terms = Terms::parse(Subscribed {
                group,
                topic,
                filter: filter.unwrap_or_default(),
                revision,
                start_time_ms,
                ..Default::default()
            })?
            .stored;
            let topic = state.catalog.readable(&terms.topic).filter(|(id, _)| id.0 == forwarded.topic_id);
            let owner = state.catalog.groups.get(&terms.group).cloned();
            let clip = self.read(move |log| {
                let clip = |QueueProgress { queue, done }| {
                    let (topic, queues) = topic?;
                    let key = match queue {
                        Some(queue) => (queue < queues).then_some(QueueKey { topic, queue })?,
                        None => owner.as_ref()?.retry_queue(topic),
                    };
                    let limit = log.offset_at_position(key, agreed_end);
                    Some((
                        queue,
                        offset_ranges(done).map(|range| range.start..range.end.min(limit)).collect(),
                    ))
                };
                Ok(forwarded.queues.into_iter().filter_map(clip).collect())
            });
            let done = clip.await?;
            self.decide(move |state| progress_events(&state.catalog, terms, forwarded.generation, done)).await
        };
        join_all(progress.subscriptions.into_iter().map(accept)).await.into_iter().collect()
    }
}

type DoneByQueue = Vec<(Option<u32>, Vec<std::ops::Range<Offset>>)>;

/// `generation` is absent for a subscription that was made on the slave, and is then made here too.
fn progress_events(
    catalog: &Catalog,
    terms: Subscribed,
    generation: Option<u64>,
    done: DoneByQueue,
) -> Result<Vec<Event>> {
    let (mut events, held) =
        (Vec::new(), catalog.subscription(&terms.group, &terms.topic).map(|found| &found.terms));
    let has_room = catalog
        .groups
        .get(&terms.group)
        .is_none_or(|group| group.subscriptions.len() < MAX_SUBSCRIPTIONS_PER_GROUP);
    let generation = match (held, generation) {
        (Some(held), Some(generation)) if held.generation == generation => generation,
        // It was forwarded before. One that was made here on other terms has its own start, which stands.
        (Some(held), None)
            if *held
                == (Subscribed { generation: held.generation, polled: held.polled, ..terms.clone() }) =>
        {
            held.generation
        }
        (None, None) if has_room => {
            let generation = catalog.next_generation();
            events.push(Event::GroupSet(ensure_group(catalog, &terms.group)?));
            events.push(Event::Subscribed(Subscribed { generation, ..terms.clone() }));
            generation
        }
        _ => return Ok(events),
    };
    for (queue, ranges) in done {
        let cursor = CursorRef { group: terms.group.clone(), topic: terms.topic.clone(), generation, queue };
        events.push(Event::Progress(Progress { by_operator: true, ..Progress::new(cursor, ranges) }));
    }
    Ok(events)
}

/// Every subscription that differs in `supposed` from what is `logged`.
fn progress_beyond(logged: &Catalog, supposed: &Catalog) -> Vec<SubscriptionProgress> {
    let subscriptions = supposed.groups.values().flat_map(|group| group.subscriptions.values());
    let changed = subscriptions.filter_map(|subscription| {
        let Subscribed { group, topic, filter, orderly, revision, start_time_ms, generation, .. } =
            subscription.terms.clone();
        let before = logged.subscription(&group, &topic);
        if before.is_some_and(|before| std::ptr::eq(before, &**subscription)) {
            return None;
        }
        let queues = subscription.cursors.iter().map(|(queue, cursor)| QueueProgress {
            queue: *queue,
            done: cursor.done.iter().cloned().map(stored_range).collect(),
        });
        Some(SubscriptionProgress {
            topic_id: supposed.readable(&topic).map_or(0, |(id, _)| id.0),
            generation: before.map(|_| generation),
            queues: queues.collect(),
            terms: Some(SubscriptionStatus {
                group,
                topic,
                filter: Some(filter),
                orderly,
                revision,
                start_time_ms,
            }),
        })
    });
    changed.collect()
}

async fn wait_briefly_while(is_waiting: impl Fn() -> bool) {
    let deadline = Instant::now() + DRAIN_PATIENCE;
    while is_waiting() && Instant::now() < deadline {
        sleep(Duration::from_millis(5)).await;
    }
}
