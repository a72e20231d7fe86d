//! What consumers did on a slave that stood in: how that slave sums it up, and how the master takes it.

use futures_util::future::join_all;
use mrmq_proto::v1::{QueueProgress, SlaveProgress, SubscriptionProgress};
use mrmq_proto::{names, require};
use mrmq_store::{Offset, QueueKey};

use super::Leader;
use crate::error::Result;
use crate::limits::MAX_SUBSCRIPTIONS_PER_GROUP;
use crate::model::event::{CursorRef, Event, Progress, Subscribed, offset_ranges, stored_range};
use crate::model::state::ensure_group;
use crate::model::state::{Catalog, EntryName, GroupName};
use crate::model::subscription::SubscriptionConfig;

impl Leader {
    /// On the master: takes a slave's progress as acknowledgements, as far as the two logs agree.
    pub(crate) async fn accept_progress(&self, progress: SlaveProgress) -> Result<()> {
        let _membership = self.groups.membership.lock().await;
        let state = self.log.store.state();
        let Some(agreed_end) = state.epoch_history.end_of_epoch(progress.epoch) else {
            return Ok(());
        };
        let accept = async |forwarded: SubscriptionProgress| {
            let terms = Subscribed::from(forwarded.terms.unwrap_or_default());
            names::check_group(GroupName(&terms.group).base())?;
            names::check_readable_topic(&terms.topic)?;
            require!(terms.group.len() <= 256, "the instance's name is too long");
            let terms = SubscriptionConfig::parse(terms)?.stored;
            let topic = state
                .catalog
                .readable(&terms.topic)
                .filter(|(id, _)| id.0 == forwarded.topic_id);
            let owner = state.catalog.groups.get(&terms.group).cloned();
            let clip = self.log.read(move |log| {
                let clip = |QueueProgress { queue, done }| {
                    let (topic, queues) = topic?;
                    let key = match queue {
                        Some(queue) => (queue < queues).then_some(QueueKey { topic, queue })?,
                        None => owner.as_ref()?.retry_queue(topic),
                    };
                    let limit = log.offset_at_position(key, agreed_end);
                    Some((
                        queue,
                        offset_ranges(done)
                            .map(|range| range.start..range.end.min(limit))
                            .collect(),
                    ))
                };
                Ok(forwarded.queues.into_iter().filter_map(clip).collect())
            });
            let done = clip.await?;
            let now_ms = self.clock.wall_ms();
            self.log
                .write_events(move |state| {
                    progress_events(&state.catalog, terms, forwarded.generation, done, now_ms)
                })
                .await
        };
        join_all(progress.subscriptions.into_iter().map(accept))
            .await
            .into_iter()
            .collect()
    }
}

type DoneByQueue = Vec<(Option<u32>, Vec<std::ops::Range<Offset>>)>;

/// The events that store one subscription's forwarded progress.
///
/// `generation` is absent for a subscription that was made on the slave, and is then made here too.
fn progress_events(
    catalog: &Catalog,
    terms: Subscribed,
    generation: Option<u64>,
    done: DoneByQueue,
    now_ms: i64,
) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    let current = catalog
        .subscription(&terms.group, &terms.topic)
        .map(|found| &found.terms);
    let has_room = catalog
        .groups
        .get(&terms.group)
        .is_none_or(|group| group.subscriptions.len() < MAX_SUBSCRIPTIONS_PER_GROUP);
    let generation = match (current, generation) {
        (Some(current), Some(generation)) if current.generation == generation => generation,
        // The subscription was forwarded before, or has come from another master. If its terms differ, it has its own
        // start, and the slave's progress is ignored.
        (Some(current), None) if current.status() == terms.status() => current.generation,
        (None, None) if has_room => {
            let generation = catalog.next_generation();
            events.push(Event::GroupSet(ensure_group(catalog, &terms.group)?));
            let stamp = catalog.first_stamp(&EntryName::of(&terms), now_ms);
            events.push(Event::Subscribed(Subscribed {
                generation,
                stamp,
                ..terms.clone()
            }));
            generation
        }
        _ => return Ok(events),
    };
    for (queue, ranges) in done {
        let cursor = CursorRef {
            group: terms.group.clone(),
            topic: terms.topic.clone(),
            generation,
            queue,
        };
        events.push(Event::Progress(Progress {
            is_external: true,
            time_ms: now_ms,
            ..Progress::new(cursor, ranges)
        }));
    }
    Ok(events)
}

/// Every subscription that differs in `overlay` from what is `logged`.
pub(super) fn progress_beyond(logged: &Catalog, overlay: &Catalog) -> Vec<SubscriptionProgress> {
    let subscriptions = overlay
        .groups
        .values()
        .flat_map(|group| group.subscriptions.values());
    let changed = subscriptions.filter_map(|subscription| {
        let terms = &subscription.terms;
        let before = logged.subscription(&terms.group, &terms.topic);
        if before.is_some_and(|before| std::ptr::eq(before, &**subscription)) {
            return None;
        }
        let queues = subscription
            .cursors
            .iter()
            .map(|(queue, cursor)| QueueProgress {
                queue: *queue,
                done: cursor.done.iter().cloned().map(stored_range).collect(),
            });
        Some(SubscriptionProgress {
            topic_id: overlay.readable(&terms.topic).map_or(0, |(id, _)| id.0),
            generation: before.map(|_| terms.generation),
            queues: queues.collect(),
            terms: Some(terms.status()),
        })
    });
    changed.collect()
}
