//! A group in memory: its members and its lanes, kept in step with the catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use mrmq_store::QueueKey;

use super::assignment::Place;
use super::lane::Lane;
use super::member::{Issuer, Member, Receipt};
use super::policy::Policy;
use super::subscribe::Terms;
use crate::core::Core;
use crate::event::{Attendance, Progress, offset_ranges};
use crate::state::{Catalog, GroupName};

/// Warnings that wait to be sent to one member. More are dropped.
const MAX_WARNINGS: usize = 16;

pub(crate) struct LiveGroup {
    pub name: String,
    /// By member id.
    pub seats: BTreeMap<String, Seat>,
    pub topics: BTreeMap<String, Arc<Terms>>,
    pub lanes: BTreeMap<QueueKey, Lane>,
    pub paused: bool,
    pub(super) policy: Policy,
    /// Rises whenever the seats' lanes are assigned anew.
    pub(super) assignments: u64,
    is_held: bool,
    /// How many it had missed when its members were last told.
    told_missed: u64,
    issuer: Issuer,
    catalog_version: Option<u64>,
}

/// A member's place in its group.
pub(crate) struct Seat {
    pub member: Arc<Member>,
    /// The revision that it asked for on each topic.
    pub revisions: BTreeMap<String, u32>,
    /// Of a member that stands for clients that poll: some of their ids.
    pub clients: Vec<String>,
    pub(super) lanes: Vec<QueueKey>,
    pub(super) revoked: BTreeSet<Receipt>,
    pub(super) warnings: Vec<String>,
    /// It must join again: something that it reads has been deleted, or this slave's master is back.
    pub(super) is_dismissed: bool,
}

impl Seat {
    pub(super) fn new(member: Arc<Member>) -> Self {
        let (revisions, clients, lanes, revoked, warnings) = Default::default();
        Self { member, revisions, clients, lanes, revoked, warnings, is_dismissed: false }
    }

    pub(crate) fn is_active_on(&self, terms: &Terms) -> bool {
        self.revisions.get(&terms.stored.topic) == Some(&terms.stored.revision)
    }

    pub(super) fn dismiss(&mut self) {
        self.is_dismissed = true;
        self.member.bell.notify_one();
    }

    pub(super) fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(warning);
            self.member.bell.notify_one();
        }
    }

    pub(super) fn warn_if_standing_by(&mut self, terms: &Terms) {
        let (topic, revision) = (&terms.stored.topic, terms.stored.revision);
        if let Some(own) = self.revisions.get(topic).filter(|own| **own < revision) {
            self.warn(format!(
                "standing by on {topic}: the group is at revision {revision} ({terms}) and this member at {own}; \
                 to take over, subscribe with a revision above {revision}"
            ));
        }
    }
}

impl LiveGroup {
    pub(super) fn new(name: &str) -> Self {
        let (seats, topics, lanes, policy) = Default::default();
        Self {
            name: name.into(),
            seats,
            topics,
            lanes,
            paused: false,
            policy,
            assignments: 0,
            is_held: false,
            told_missed: 0,
            issuer: Issuer::default(),
            catalog_version: None,
        }
    }

    /// This group, brought up to date with the log.
    pub(super) fn current(&mut self, core: &Core) -> &mut Self {
        let state = core.state();
        if self.catalog_version.replace(state.catalog.version) != Some(state.catalog.version) {
            self.issuer = Issuer { epoch: state.lineage.started.epoch.id, is_slave: !core.is_master };
            self.is_held = core.delivery.is_held.load(Ordering::SeqCst);
            self.follow_settings(&state.catalog);
            self.follow_subscriptions(&state.catalog);
            self.follow_queues(&state.catalog, core);
            self.tell_of_losses(&state.catalog);
            self.assign();
        }
        self
    }

    pub(super) fn tell_of_losses(&mut self, catalog: &Catalog) {
        let Some(Attendance { missed, untold, .. }) =
            catalog.groups.get(&self.name).map(|group| &group.attendance)
        else {
            return;
        };
        if *untold > 0
            && !self.seats.is_empty()
            && std::mem::replace(&mut self.told_missed, *missed) != *missed
        {
            let warning = format!(
                "{} has missed {untold} messages, which expired, were removed or were given up before it had handled them",
                self.name
            );
            self.seats.values_mut().for_each(|seat| seat.warn(warning.clone()));
        }
    }

    /// An instance has its group's settings, except where it has its own.
    fn follow_settings(&mut self, catalog: &Catalog) {
        (self.paused, self.policy) = Default::default();
        for group in
            [GroupName(&self.name).base(), &self.name].into_iter().filter_map(|name| catalog.groups.get(name))
        {
            self.paused |= group.settings.paused();
            self.policy = self.policy.overridden_by(&group.settings.retry.clone().unwrap_or_default());
        }
    }

    fn follow_subscriptions(&mut self, catalog: &Catalog) {
        let group = catalog.groups.get(&self.name);
        let mut old = std::mem::take(&mut self.topics);
        for (topic, subscription) in group.iter().flat_map(|group| &group.subscriptions) {
            let terms = match old.remove(topic).filter(|terms| terms.stored == subscription.terms) {
                Some(unchanged) => unchanged,
                None => match Terms::parse(subscription.terms.clone()) {
                    Ok(terms) => {
                        self.seats.values_mut().for_each(|seat| seat.warn_if_standing_by(&terms));
                        Arc::new(terms)
                    }
                    Err(error) => {
                        tracing::error!(
                            group = self.name,
                            topic,
                            "a stored subscription cannot be used: {error}"
                        );
                        continue;
                    }
                },
            };
            self.topics.insert(topic.clone(), terms);
        }
        for seat in self.seats.values_mut() {
            seat.is_dismissed |=
                group.is_none() || seat.revisions.keys().any(|topic| !self.topics.contains_key(topic));
        }
    }

    fn follow_queues(&mut self, catalog: &Catalog, core: &Core) {
        let broker = &*core.config.name;
        let mut old = std::mem::take(&mut self.lanes);
        let group = catalog.groups.get(&self.name);
        for (group, (topic, subscription)) in
            group.iter().flat_map(|group| group.subscriptions.iter().map(move |found| (group, found)))
        {
            let Some(terms) = self.topics.get(topic) else { continue };
            let layout = catalog.live_topic(topic).map(|(topic, _)| &topic.layout);
            let max_age = core.config.max_age_of(layout);
            let listed = layout.map(|layout| {
                let before = layout.shards.iter().take_while(|shard| shard.broker != broker);
                (
                    before.map(|shard| shard.queues as usize).sum::<usize>(),
                    layout.queues_on(broker),
                    layout.queue_count(),
                )
            });
            for view in catalog.queues_of(group, subscription) {
                let is_same =
                    |_: &QueueKey, lane: &mut Lane| lane.cursor.generation == terms.stored.generation;
                let kept = old.extract_if(view.key..=view.key, is_same).next().map(|(_, lane)| lane);
                let mut lane = kept.unwrap_or_else(|| {
                    Lane::new(&view, subscription.terms.cursor_ref(view.queue), Arc::clone(terms))
                });
                lane.terms = Arc::clone(terms);
                lane.max_age = max_age;
                lane.place = match (view.queue, listed) {
                    (Some(queue), Some((before, here, queues))) if queue < here => {
                        Place::Listed { index: before + queue as usize, queues }
                    }
                    (Some(queue), Some(_)) => Place::Removed { queue: queue as usize },
                    _ => Place::Common,
                };
                view.done(core.store.reader()).into_iter().for_each(|offsets| lane.adopt_done(offsets));
                self.lanes.insert(view.key, lane);
            }
        }
        for mut lane in old.into_values() {
            revoke(&mut self.seats, self.issuer, &lane, |_| true);
            lane.clear();
        }
    }

    /// Spreads the lanes over the members, and asks for back what a member should no longer have.
    pub(super) fn assign(&mut self) {
        self.assignments += 1;
        let active_on = |terms: &Terms| {
            let seats =
                self.seats.values().filter(|seat| !self.paused && !self.is_held && seat.is_active_on(terms));
            seats.map(|seat| Arc::clone(&seat.member)).partition::<Vec<_>, _>(|member| member.polls)
        };
        let active: BTreeMap<_, _> =
            self.topics.iter().map(|(topic, terms)| (topic, active_on(terms))).collect();
        for seat in self.seats.values_mut() {
            seat.lanes.clear();
            seat.member.bell.notify_one();
        }
        for lane in self.lanes.values_mut() {
            let Some((pollers, members)) = active.get(&lane.cursor.topic) else { continue };
            let holders = lane.place.holders(members.len(), lane.terms.stored.orderly);
            // Those who come to share a queue are owed some of what has been prefetched from it.
            let is_shared_anew = holders.len() + pollers.len() > lane.holders.len().max(1);
            lane.holders = holders.into_iter().map(|index| &members[index]).chain(pollers).cloned().collect();
            for holder in &lane.holders {
                seat_of(&mut self.seats, holder).into_iter().for_each(|seat| seat.lanes.push(lane.key));
            }
            revoke(&mut self.seats, self.issuer, lane, |member| {
                is_shared_anew || !lane.holders.contains(member)
            });
        }
    }

    /// `None` once a newer session has taken the member's id.
    pub(super) fn seat(&mut self, member: &Member) -> Option<&mut Seat> {
        seat_of(&mut self.seats, member)
    }

    pub(super) fn receipt(&self, queue: QueueKey, generation: u64, turn: u64) -> Receipt {
        Receipt { issuer: self.issuer, generation, queue, turn }
    }

    /// `None` if the queue has been reset or deleted since that generation.
    pub(super) fn lane(&mut self, queue: QueueKey, generation: u64) -> Option<&mut Lane> {
        self.lanes.get_mut(&queue).filter(|lane| lane.cursor.generation == generation)
    }

    pub(super) fn has_issued(&self, receipt: Receipt) -> bool {
        receipt.issuer == self.issuer
    }

    pub(super) fn set_held(&mut self, is_held: bool) {
        self.is_held = is_held;
        self.assign();
    }

    pub(super) fn unsaved_progress(&self) -> Vec<(QueueKey, Progress)> {
        let lanes = self.lanes.values().filter(|lane| !lane.unsaved.is_empty());
        let progress = |lane: &Lane| Progress {
            missed: lane.unsaved_expired,
            ..Progress::new(lane.cursor.clone(), lane.unsaved.iter().cloned())
        };
        lanes.map(|lane| (lane.key, progress(lane))).collect()
    }

    pub(super) fn note_saved(&mut self, saved: Vec<(QueueKey, Progress)>) {
        for (queue, progress) in saved {
            if let Some(lane) = self.lane(queue, progress.cursor.generation) {
                lane.unsaved_expired -= progress.missed;
                offset_ranges(progress.done).for_each(|offsets| lane.unsaved.remove(offsets));
            }
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.seats.is_empty() && self.lanes.values().all(Lane::is_idle)
    }
}

fn seat_of<'a>(seats: &'a mut BTreeMap<String, Seat>, member: &Member) -> Option<&'a mut Seat> {
    seats.get_mut(&member.join.member_id).filter(|seat| *seat.member == *member)
}

fn revoke(
    seats: &mut BTreeMap<String, Seat>,
    issuer: Issuer,
    lane: &Lane,
    from: impl Fn(&Arc<Member>) -> bool,
) {
    for (member, turn) in lane.lessees().filter(|(member, _)| from(member)) {
        if let Some(seat) = seat_of(seats, member) {
            seat.revoked.insert(Receipt {
                issuer,
                generation: lane.cursor.generation,
                queue: lane.key,
                turn,
            });
        }
    }
}
