//! Subscribing: agreeing on a filter and a mode, and settling where the group starts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use futures_util::future::join_all;
use mrmq_proto::access::{Resource, Right};
use mrmq_proto::v1;
use mrmq_proto::v1::start_position::Position as Start;
use mrmq_proto::{Invalid, MessageView, names, require};
use mrmq_store::{Offset, QueueKey, Reader};

use super::membership::Membership;
use crate::core::Core;
use crate::envelope::tag_hash;
use crate::error::{Error, Result};
use crate::event::{CursorRef, Event, Progress, Subscribed};
use crate::filter::Filter;
use crate::limits::MAX_SUBSCRIPTIONS_PER_GROUP;
use crate::state::GroupName;

/// How a group reads a topic.
pub(crate) struct Terms {
    pub stored: Subscribed,
    pub(super) filter: Filter,
    /// Sorted. A message whose hash is not here cannot pass a tag filter.
    pub(super) tag_hashes: Option<Vec<u32>>,
}

impl Terms {
    pub(crate) fn parse(stored: Subscribed) -> Result<Self, Invalid> {
        let filter = Filter::from_wire(&stored.filter).map_err(|error| Invalid(error.to_string()))?;
        let mut tag_hashes: Option<Vec<_>> =
            filter.tag_list().map(|tags| tags.iter().map(|tag| tag_hash(Some(tag))).collect());
        tag_hashes.iter_mut().for_each(|hashes| hashes.sort_unstable());
        Ok(Self { stored, filter, tag_hashes })
    }

    pub(crate) fn passes(&self, message: &MessageView<'_>, envelope: &crate::event::Envelope) -> bool {
        self.filter.passes(message, envelope)
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", if self.stored.orderly { "orderly" } else { "concurrent" }, self.filter)
    }
}

impl Membership {
    /// For each subscription, returns where the group started on its topic, as in [`Subscribed::start_time_ms`].
    pub(super) async fn subscribe(&self, subscriptions: Vec<v1::Subscription>) -> Vec<Result<Option<i64>>> {
        let (core, group) = (&self.core, &self.group_name);
        let catalog = core.state().catalog.clone();
        let mut starts_elsewhere = BTreeMap::<_, Option<i64>>::new();
        if subscriptions.iter().any(|wanted| catalog.subscription(group, &wanted.topic).is_none()) {
            let elsewhere =
                core.group_on_other_masters(group).await.into_iter().flat_map(|status| status.subscriptions);
            for found in elsewhere.filter(|found| found.group == *group) {
                let earliest = starts_elsewhere.entry(found.topic).or_insert(found.start_time_ms);
                *earliest = found.start_time_ms.min(*earliest);
            }
        }

        let _membership = core.delivery.membership.lock().await;
        let mut topics = BTreeSet::new();
        let plan = |subscription: v1::Subscription| {
            let v1::Subscription { topic, filter, start, revision } = subscription;
            self.member.principal.require(Right::Consume, Resource::Topic(&topic))?;
            names::check_readable_topic(&topic)?;
            require!(topics.insert(topic.clone()), "{topic} is subscribed twice; join the filters into one");
            require!(
                topic.strip_prefix(names::DEAD_LETTER_PREFIX) != Some(group),
                "{group} cannot consume its own dead letters; use another group, or `mrmq dlq resend`"
            );
            let own_start =
                start.and_then(|start| start.position).filter(|start| *start != Start::Last(false));
            // If the group subscribed while this broker was away, it starts here where it did there.
            let start = starts_elsewhere.get(&topic).map_or(own_start, |time_ms| time_ms.map(Start::TimeMs));
            let (filter, orderly) = (filter.unwrap_or_default(), self.member.join.orderly);
            let wanted = Terms::parse(Subscribed {
                group: group.clone(),
                topic,
                filter,
                orderly,
                revision,
                polled: self.member.polls,
                ..Default::default()
            })?;
            self.check_models_agree(&wanted.stored.topic)?;
            Ok((self.replaces_terms(&wanted)?, wanted.stored, start))
        };
        let plans: Vec<Result<_>> = subscriptions.into_iter().map(plan).collect();
        let store = async |plan: Result<(bool, Subscribed, Option<Start>)>| {
            let (replaces, terms, start) = plan?;
            if replaces {
                core.store_terms(terms.clone(), start).await?;
            }
            Ok(terms)
        };
        let stored: Vec<Result<_>> = join_all(plans.into_iter().map(store)).await;

        self.with_group(|group| {
            let take_seat = |wanted: Result<Subscribed>| {
                let Subscribed { topic, revision, .. } = wanted?;
                let terms = group
                    .topics
                    .get(&topic)
                    .cloned()
                    .ok_or_else(|| Error::TryAgain(format!("{topic} was just deleted")))?;
                if let Some(seat) = group.seat(&self.member) {
                    seat.revisions.insert(topic, revision);
                    seat.warn_if_standing_by(&terms);
                }
                Ok(terms.stored.start_time_ms)
            };
            let starts = stored.into_iter().map(take_seat).collect();
            group.assign();
            starts
        })
    }

    pub(super) fn unsubscribe(&self, topics: &[String]) {
        self.with_group(|group| {
            if let Some(seat) = group.seat(&self.member) {
                topics.iter().for_each(|topic| _ = seat.revisions.remove(topic));
            }
            group.assign();
        });
    }

    /// Whether the group's terms must change for this member. It is an error if others rely on them.
    fn replaces_terms(&self, wanted: &Terms) -> Result<bool> {
        let Subscribed { topic, revision, orderly, .. } = &wanted.stored;
        self.with_group(|group| {
            let Some(held) = group.topics.get(topic) else { return Ok(true) };
            if *revision != held.stored.revision {
                return Ok(*revision > held.stored.revision);
            }
            if *orderly == held.stored.orderly && wanted.filter == held.filter {
                let is_newly_polled = wanted.stored.polled && !held.stored.polled;
                return Ok(is_newly_polled && self.core.is_master);
            }
            match group.seats.iter().find(|(_, seat)| seat.member != self.member && seat.is_active_on(held)) {
                None => Ok(true),
                Some((other, _)) => Err(Error::Conflict(format!(
                    "member {other} of {} reads {topic} as ({held}), and this one asks for ({wanted}); make them agree, \
                     use another group, or subscribe with a revision above {revision} to take over",
                    group.name
                ))),
            }
        })
    }

    /// Refuses to mix broadcast and clustering members on one topic.
    fn check_models_agree(&self, topic: &str) -> Result<()> {
        let (name, state) = (GroupName(&self.group_name), self.core.state());
        let others = state
            .catalog
            .family(name.base())
            .filter(|(other, _)| GroupName(other).is_instance() != name.is_instance());
        let is_reading = |other: &str| {
            let live = self.core.delivery.live(other);
            live.is_some_and(|live| live.lock().seats.values().any(|seat| seat.revisions.contains_key(topic)))
        };
        if others.into_iter().any(|(other, _)| is_reading(other)) {
            let (theirs, ours) =
                if name.is_instance() { ("clustering", "broadcast") } else { ("broadcast", "clustering") };
            return Err(Error::Conflict(format!(
                "members of {} read {topic} in {theirs} mode, and this one asks for {ours}; make them agree, or use another group",
                name.base()
            )));
        }
        Ok(())
    }
}

/// The offset in each queue of its first message at or after a time.
pub(crate) fn offsets_at_time(log: &Reader, queues: &[QueueKey], time_ms: i64) -> Result<Vec<Offset>> {
    let find =
        |queue: &QueueKey| log.queue(*queue).map_or(Ok(Offset(0)), |mut queue| queue.offset_at_time(time_ms));
    Ok(queues.iter().map(find).collect::<Result<_, _>>()?)
}

impl Core {
    /// `start` applies only if the group has never subscribed to the topic.
    async fn store_terms(&self, terms: Subscribed, start: Option<Start>) -> Result<()> {
        let readable = self.state().catalog.readable(&terms.topic);
        let queues: Vec<_> = readable
            .into_iter()
            .flat_map(|(topic, queues)| (0..queues).map(move |queue| QueueKey { topic, queue }))
            .collect();
        let (start_time_ms, mut offsets) = match start {
            None => (None, Vec::new()),
            Some(Start::TimeMs(time_ms)) => {
                let queues = queues.clone();
                (Some(time_ms), self.read(move |log| offsets_at_time(log, &queues, time_ms)).await?)
            }
            Some(Start::Last(_)) => (
                Some(self.clock.wall_ms()),
                queues.iter().map(|queue| self.store.reader().end_offset(*queue)).collect(),
            ),
        };
        let may_change_terms = self.require_master();
        self.record(move |state| {
            let catalog = &state.catalog;
            let group = catalog
                .groups
                .get(&terms.group)
                .ok_or_else(|| Error::TryAgain("the group was just deleted".into()))?;
            if let Some(old) = group.subscriptions.get(&terms.topic) {
                let Subscribed { start_time_ms, generation, .. } = old.terms;
                return may_change_terms
                    .map(|()| vec![Event::Subscribed(Subscribed { start_time_ms, generation, ..terms })]);
            }
            if group.subscriptions.len() >= MAX_SUBSCRIPTIONS_PER_GROUP {
                return Err(Error::Limit(format!(
                    "a group can read at most {MAX_SUBSCRIPTIONS_PER_GROUP} topics; use another"
                )));
            }
            // A topic that was made anew in the meantime starts at its first message.
            if catalog.readable(&terms.topic).map(|(id, _)| id) != readable.map(|(id, _)| id) {
                offsets.clear();
            }
            let generation = catalog.next_generation();
            let passed_over = queues.iter().zip(offsets).map(|(key, offset)| {
                let cursor = CursorRef {
                    group: terms.group.clone(),
                    topic: terms.topic.clone(),
                    generation,
                    queue: Some(key.queue),
                };
                Event::Progress(Progress::moving(cursor, std::iter::once(Offset(0)..offset)))
            });
            let subscribed = Event::Subscribed(Subscribed { start_time_ms, generation, ..terms.clone() });
            Ok(std::iter::once(subscribed).chain(passed_over).collect())
        })
        .await
    }
}
