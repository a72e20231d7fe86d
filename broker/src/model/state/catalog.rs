//! Topics, groups, and each group's progress.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;
use mrmq_proto::limits::MAX_TOPICS;
use mrmq_proto::names::DEAD_LETTER_PREFIX;
use mrmq_proto::{Invalid, names, v1};
use mrmq_store::{Offset, QueueKey, Reader, TopicId};
use rangemap::RangeSet;

use super::entries::{ChangeLog, EntryName, Tombstones};
use crate::clock::SteadyMs;
use crate::model::event::{
    Attendance, Counters, CursorRef, DeadLettersCleared, Event, FailedInPlace, GroupSet, Progress,
    Subscribed, TopicSet, offset_ranges, stored_range,
};

pub(crate) const EVERY_OFFSET: Range<Offset> = Offset(0)..Offset(u64::MAX);

/// How many changes a reader of [`Catalog::scopes_changed_since`] may fall behind before it must assume the worst.
const REMEMBERED_SCOPES: usize = 4096;

/// The part of the catalog that a change is in, so that only the groups that depend on that part are rebuilt.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ChangeScope {
    /// A group's existence, settings or subscriptions, or progress that its own members did not make.
    Group(String),
    Topic(String),
    Everything,
}

#[derive(Clone, Default)]
pub(crate) struct Catalog {
    /// Deleted topics stay as tombstones, so that an old layout cannot bring them back.
    pub topics: OrdMap<String, Arc<Topic>>,
    pub groups: OrdMap<String, Arc<Group>>,
    /// Every broker group of the cluster that has ever been seen, up or not.
    pub broker_groups: OrdMap<String, v1::BrokerGroupEntry>,
    pub(super) tombstones: Tombstones,
    pub(super) changes: ChangeLog,
    /// Changes whenever the delivery engine or the name servers have something to learn from this.
    pub version: u64,
    /// The scopes of the latest changes, by the version that each made. A change that concerns no group has none.
    recent_scopes: OrdMap<u64, ChangeScope>,
    /// The scopes of the changes up to this version have been forgotten.
    scopes_forgotten_to: u64,
    pub live_topics: usize,
    pub readable_queues: u64,
    last: Counters,
}

#[derive(PartialEq)]
pub(crate) struct Topic {
    pub layout: v1::TopicLayout,
    /// `None` for a tombstone.
    pub id: Option<TopicId>,
    pub readable_queues: u32,
    pub last_deletion: Option<v1::Deletion>,
    /// See [`TopicSet::deleted_below`].
    deleted_below: Vec<u64>,
    /// The catalog's version when this broker came to hold queues of the topic.
    pub hosted_since: u64,
}

impl Topic {
    /// The offset below which a queue's messages are deleted, though they may still be in the log.
    pub(crate) fn deleted_below(&self, queue: u32) -> Offset {
        Offset(self.deleted_below.get(queue as usize).copied().unwrap_or(0))
    }

    /// The event that stores the topic as it is.
    pub(crate) fn event(&self) -> TopicSet {
        TopicSet {
            layout: self.layout.clone(),
            id: self.id.map(|id| id.0),
            readable_queues: self.readable_queues,
            last_deletion: self.last_deletion.clone(),
            deleted_below: self.deleted_below.clone(),
            ended_subscriptions: Vec::new(),
        }
    }
}

/// A consumer group, or one broadcast instance of it.
#[derive(Clone)]
pub(crate) struct Group {
    pub settings: v1::GroupSettings,
    pub stamp: v1::Stamp,
    pub retry_topic: TopicId,
    pub dead_letter_topic: TopicId,
    pub cleared_dead_letters: Arc<RangeSet<Offset>>,
    pub subscriptions: OrdMap<String, Arc<Subscription>>,
    pub attendance: Attendance,
}

#[derive(Clone)]
pub(crate) struct Subscription {
    pub terms: Subscribed,
    /// By queue; under `None`, the group's retries of the topic.
    pub cursors: OrdMap<Option<u32>, Arc<Cursor>>,
    /// When its members last made progress on this broker.
    pub progress_time_ms: i64,
}

#[derive(Clone, Default)]
pub(crate) struct Cursor {
    pub done: RangeSet<Offset>,
    /// What is done only because the group started, or was reset, beyond it.
    pub passed_over: RangeSet<Offset>,
    pub failing: BTreeMap<Offset, Failing>,
}

/// A message that is being retried in place.
#[derive(Clone, Debug)]
pub(crate) struct Failing {
    /// In this queue. A retry brings earlier ones with it, in its envelope.
    pub failures: u32,
    pub error: String,
    pub retry_at: SteadyMs,
}

/// A group's name in the log: `group`, `group@instance`, or `group@~member` for an unnamed instance.
#[derive(Clone, Copy)]
pub(crate) struct GroupName<'a>(pub &'a str);

impl<'a> GroupName<'a> {
    pub(crate) fn of_instance(group: &str, instance: Option<&str>, member_id: &str) -> String {
        instance.map_or_else(
            || format!("{group}@~{member_id}"),
            |instance| format!("{group}@{instance}"),
        )
    }

    pub(crate) fn base(self) -> &'a str {
        self.0.split_once('@').map_or(self.0, |(base, _)| base)
    }

    pub(crate) fn is_instance(self) -> bool {
        self.0.contains('@')
    }

    pub(crate) fn is_unnamed_instance(self) -> bool {
        self.0.contains("@~")
    }

    /// Checks that it names a group, or a named instance of one.
    pub(crate) fn check_lasting(self) -> Result<(), Invalid> {
        names::check_group(self.base())?;
        self.0
            .split_once('@')
            .map_or(Ok(()), |(_, instance)| names::check_instance(instance))
    }
}

/// One queue as one group reads it.
pub(crate) struct QueueView<'a> {
    /// `None` for the group's retries of the topic.
    pub queue: Option<u32>,
    pub key: QueueKey,
    pub cursor: Option<&'a Cursor>,
    deleted_below: Offset,
}

impl QueueView<'_> {
    /// With what has been removed from the log. It reads only memory.
    pub(crate) fn done(&self, log: &Reader) -> RangeSet<Offset> {
        let done = self
            .cursor
            .into_iter()
            .flat_map(|cursor| cursor.done.iter().cloned());
        let deleted = Some(Offset(0)..self.deleted_below).filter(|offsets| !offsets.is_empty());
        done.chain(log.trimmed_ranges(self.key))
            .chain(deleted)
            .collect()
    }

    /// How many messages below `end` the group is not done with. It reads only memory.
    pub(crate) fn unread_below(&self, log: &Reader, end: Offset) -> u64 {
        self.done(log)
            .gaps(&(Offset(0)..end))
            .map(|gap| gap.end - gap.start)
            .sum()
    }
}

impl Group {
    pub(crate) fn dead_letter_queue(&self) -> QueueKey {
        QueueKey {
            topic: self.dead_letter_topic,
            queue: 0,
        }
    }

    /// How many dead letters have been neither resent nor purged. It reads only memory.
    pub(crate) fn dead_letter_count(&self, log: &Reader) -> u64 {
        let all = Offset(0)..log.end_offset(self.dead_letter_queue());
        self.cleared_dead_letters
            .gaps(&all)
            .map(|gap| gap.end - gap.start)
            .sum()
    }

    /// The event that stores the group as it is.
    pub(crate) fn event(&self, name: &str) -> GroupSet {
        GroupSet {
            group: name.into(),
            retry_topic: self.retry_topic.0,
            dead_letter_topic: self.dead_letter_topic.0,
            settings: self.settings.clone(),
            stamp: self.stamp.clone(),
        }
    }

    /// The retry topic has a queue for each topic that the group reads, numbered by that topic's id.
    pub(crate) fn retry_queue(&self, topic: TopicId) -> QueueKey {
        QueueKey {
            topic: self.retry_topic,
            queue: topic.0,
        }
    }
}

impl Catalog {
    /// Raises the version for a change that some groups must learn of.
    pub(super) fn note_change(&mut self, scope: ChangeScope) {
        self.version += 1;
        self.recent_scopes.insert(self.version, scope);
        if self.recent_scopes.len() > REMEMBERED_SCOPES
            && let Some(&(oldest, _)) = self.recent_scopes.get_min()
        {
            self.recent_scopes.remove(&oldest);
            self.scopes_forgotten_to = oldest;
        }
    }

    /// What has changed since the catalog was at `version`. If that is not known, it is everything.
    pub(crate) fn scopes_changed_since(&self, version: u64) -> impl Iterator<Item = &ChangeScope> {
        let is_known = (self.scopes_forgotten_to..=self.version).contains(&version);
        let unknown = (!is_known).then_some(&ChangeScope::Everything);
        let known =
            (is_known && version < self.version).then(|| self.recent_scopes.range(version + 1..));
        unknown
            .into_iter()
            .chain(known.into_iter().flatten().map(|(_, scope)| scope))
    }

    pub(crate) fn live_topic(&self, name: &str) -> Option<(&Topic, TopicId)> {
        self.topics
            .get(name)
            .and_then(|topic| Some((&**topic, topic.id?)))
    }

    pub(crate) fn topic_name(&self, id: TopicId) -> Option<&str> {
        self.topics
            .iter()
            .find(|(_, topic)| topic.id == Some(id))
            .map(|(name, _)| &**name)
    }

    pub(crate) fn dead_letter_owner(&self, topic: &str) -> Option<&Group> {
        Some(self.groups.get(topic.strip_prefix(DEAD_LETTER_PREFIX)?)?)
    }

    /// The id of a topic that can be subscribed to, and how many queues it has to read.
    pub(crate) fn readable(&self, topic: &str) -> Option<(TopicId, u32)> {
        let own = self
            .live_topic(topic)
            .map(|(topic, id)| (id, topic.readable_queues));
        own.or_else(|| {
            self.dead_letter_owner(topic)
                .map(|owner| (owner.dead_letter_topic, 1))
        })
    }

    /// Every queue that a subscription covers, its retry queue last.
    pub(crate) fn queues_of<'a>(
        &'a self,
        group: &'a Group,
        subscription: &'a Subscription,
    ) -> impl Iterator<Item = QueueView<'a>> {
        let topic = &subscription.terms.topic;
        let found = self.topics.get(topic);
        self.readable(topic)
            .into_iter()
            .flat_map(move |(id, queues)| {
                (0..queues)
                    .map(Some)
                    .chain([None])
                    .map(move |queue| QueueView {
                        queue,
                        key: queue
                            .map_or(group.retry_queue(id), |queue| QueueKey { topic: id, queue }),
                        cursor: subscription.cursors.get(&queue).map(|cursor| &**cursor),
                        deleted_below: found
                            .zip(queue)
                            .map_or(Offset(0), |(topic, queue)| topic.deleted_below(queue)),
                    })
            })
    }

    pub(crate) fn subscription(&self, group: &str, topic: &str) -> Option<&Subscription> {
        Some(self.groups.get(group)?.subscriptions.get(topic)?)
    }

    /// Every subscription to a topic, with its group.
    pub(crate) fn subscribers<'a>(
        &'a self,
        topic: &'a str,
    ) -> impl Iterator<Item = (&'a Group, &'a Subscription)> {
        self.groups
            .values()
            .filter_map(move |group| Some((&**group, &**group.subscriptions.get(topic)?)))
    }

    /// The broadcast instances of a group.
    fn instances_of<'a>(
        &'a self,
        group: &str,
    ) -> impl Iterator<Item = (&'a String, &'a Arc<Group>)> + use<'a> {
        // 'A' is the character after '@'.
        self.groups.range(format!("{group}@")..format!("{group}A"))
    }

    /// The group and its broadcast instances, as far as they exist.
    pub(crate) fn family<'a>(
        &'a self,
        group: &str,
    ) -> impl Iterator<Item = (&'a String, &'a Arc<Group>)> + use<'a> {
        self.groups
            .get_key_value(group)
            .into_iter()
            .chain(self.instances_of(group))
    }

    pub(crate) fn next_topic_id(&self) -> TopicId {
        TopicId(self.last.topic_id + 1)
    }

    /// Higher than any that a subscription has had, so that none is ever mistaken for another.
    pub(crate) fn next_generation(&self) -> u64 {
        self.last.generation + 1
    }

    pub(crate) fn standing_of(&self, broker: &str) -> v1::Standing {
        self.broker_groups
            .get(broker)
            .map(|group| group.standing())
            .unwrap_or_default()
    }

    /// The broker groups that may hold messages of a topic: those in its layout, and those that have been drained.
    /// Any broker group may hold dead letters.
    pub(crate) fn hosts_of<'a>(&'a self, topic: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let shards = self
            .live_topic(topic)
            .map_or(&[][..], |(topic, _)| &topic.layout.shards);
        let is_dead_letters = topic.starts_with(DEAD_LETTER_PREFIX);
        let others = self.broker_groups.values().filter(move |group| {
            let may_hold = is_dead_letters || group.standing() == v1::Standing::ReadOnly;
            may_hold && !shards.iter().any(|shard| shard.broker == group.name)
        });
        let hosts = shards
            .iter()
            .map(|shard| &*shard.broker)
            .chain(others.map(|group| &*group.name));
        hosts.filter(|host| self.standing_of(host) != v1::Standing::Retired)
    }

    pub(super) fn set_broker_group(&mut self, group: v1::BrokerGroupEntry) {
        self.version += 1;
        self.changes
            .note(EntryName::BrokerGroup(group.name.clone()));
        self.broker_groups.insert(group.name.clone(), group);
    }

    pub(crate) fn listed_broker_groups(&self) -> impl Iterator<Item = v1::BrokerGroup> {
        self.broker_groups.values().map(|group| v1::BrokerGroup {
            name: group.name.clone(),
            standing: group.standing,
            force: false,
        })
    }

    pub(super) fn set_counters(&mut self, counters: Counters) {
        self.last = counters;
    }

    /// If that deletes a topic, returns a test for the queues that go with it.
    pub(super) fn set_topic(&mut self, set: TopicSet) -> Option<impl Fn(QueueKey) -> bool + use<>> {
        self.note_change(ChangeScope::Topic(set.layout.topic.clone()));
        self.last.topic_id = self.last.topic_id.max(set.id.unwrap_or(0));
        let name = set.layout.topic.clone();
        for group in &set.ended_subscriptions {
            self.unsubscribe(group, &name);
        }
        let id = set.id.map(TopicId);
        let deletions = set.layout.deletions();
        let old = self.topics.get(&name).cloned();
        let old_id = old.as_ref().and_then(|old| old.id);
        let old_queues = old.as_ref().map_or(0, |old| old.readable_queues);
        let hosted_since = match &old {
            Some(old) if old_id == id && old_queues > 0 => old.hosted_since,
            _ => self.version,
        };
        let TopicSet {
            layout,
            readable_queues,
            last_deletion,
            deleted_below,
            ..
        } = set;
        let topic = Topic {
            layout,
            id,
            readable_queues,
            last_deletion,
            deleted_below,
            hosted_since,
        };
        self.topics.insert(name.clone(), Arc::new(topic));
        self.changes.note(EntryName::Topic(name.clone()));
        self.live_topics =
            self.live_topics + usize::from(id.is_some()) - usize::from(old_id.is_some());
        self.readable_queues =
            self.readable_queues + u64::from(readable_queues) - u64::from(old_queues);
        if self.topics.len() - self.live_topics > MAX_TOPICS {
            self.forget_a_deleted_topic(&name);
        }
        if let Some(deleted) = old_id.filter(|_| old_id != id) {
            return Some(self.forget_topic(&name, deleted));
        }
        if old.map_or(0, |old| old.layout.deletions()) != deletions {
            self.note_subscribers_changed(&name);
        }
        None
    }

    fn forget_a_deleted_topic(&mut self, except: &str) {
        let deleted = self
            .topics
            .iter()
            .find(|(name, topic)| topic.id.is_none() && *name != except);
        if let Some(name) = deleted.map(|(name, _)| name.clone()) {
            self.topics.remove(&name);
            self.changes.forget(&EntryName::Topic(name));
        }
    }

    /// A subscription's entry says how often its topic has been deleted, so it changes when that does.
    pub(super) fn note_subscribers_changed(&mut self, topic: &str) {
        let names: Vec<_> = self
            .subscribers(topic)
            .map(|(_, found)| EntryName::of(&found.terms))
            .collect();
        for name in names {
            self.changes.note(name);
        }
    }

    /// Ends every subscription to a topic, and returns a test for its queues and their retry queues.
    fn forget_topic(&mut self, name: &str, id: TopicId) -> impl Fn(QueueKey) -> bool + use<> {
        let mut retry_queues = HashSet::new();
        for (group_name, group) in &self.groups.clone() {
            retry_queues.insert(group.retry_queue(id));
            if group.subscriptions.contains_key(name) {
                self.unsubscribe(group_name, name);
            }
        }
        move |queue| queue.topic == id || retry_queues.contains(&queue)
    }

    /// Returns the queue of the subscription's retries, if the topic exists.
    pub(super) fn unsubscribe(&mut self, group: &str, topic: &str) -> Option<QueueKey> {
        let removed = self.group_mut(group)?.subscriptions.remove(topic)?;
        self.note_change(ChangeScope::Group(group.into()));
        self.changes.forget(&EntryName::of(&removed.terms));
        let (topic_id, _) = self.readable(topic)?;
        Some(self.groups.get(group)?.retry_queue(topic_id))
    }

    fn group_mut(&mut self, name: &str) -> Option<&mut Group> {
        self.groups.get_mut(name).map(Arc::make_mut)
    }

    pub(super) fn set_group(&mut self, set: GroupSet) {
        self.note_change(ChangeScope::Group(set.group.clone()));
        self.last.topic_id = self
            .last
            .topic_id
            .max(set.retry_topic)
            .max(set.dead_letter_topic);
        let name = set.group;
        let had_deletions = self.deletions_of(&EntryName::Group(name.clone()));
        let group = self.groups.entry(name.clone()).or_insert_with(|| {
            Arc::new(Group {
                settings: v1::GroupSettings::default(),
                stamp: v1::Stamp::default(),
                retry_topic: TopicId(set.retry_topic),
                dead_letter_topic: TopicId(set.dead_letter_topic),
                cleared_dead_letters: Arc::default(),
                subscriptions: OrdMap::new(),
                attendance: Attendance::default(),
            })
        });
        let group = Arc::make_mut(group);
        group.settings = set.settings;
        group.stamp = set.stamp;
        if had_deletions != group.stamp.deletions {
            for subscription in group.subscriptions.values() {
                self.changes.note(EntryName::of(&subscription.terms));
            }
            self.note_subscribers_changed(&format!("{DEAD_LETTER_PREFIX}{name}"));
        }
        self.note_live(EntryName::Group(name));
    }

    /// Returns a test for the queues that go with the group.
    pub(super) fn delete_group(&mut self, name: &str) -> Option<impl Fn(QueueKey) -> bool + use<>> {
        let group = self.groups.remove(name)?;
        self.note_change(ChangeScope::Group(name.into()));
        self.changes.forget(&EntryName::Group(name.into()));
        for subscription in group.subscriptions.values() {
            self.changes.forget(&EntryName::of(&subscription.terms));
        }
        // An instance has no retries or dead letters, and they come and go often.
        (!GroupName(name).is_instance()).then(|| {
            let is_dead_letter_queue = self.forget_topic(
                &format!("{DEAD_LETTER_PREFIX}{name}"),
                group.dead_letter_topic,
            );
            move |queue: QueueKey| queue.topic == group.retry_topic || is_dead_letter_queue(queue)
        })
    }

    pub(super) fn subscribe(&mut self, terms: Subscribed) {
        self.note_change(ChangeScope::Group(terms.group.clone()));
        self.last.generation = self.last.generation.max(terms.generation);
        let Some(group) = self.group_mut(&terms.group) else {
            return;
        };
        let name = EntryName::of(&terms);
        let subscription = match group.subscriptions.get(&terms.topic) {
            Some(old) => Subscription {
                terms,
                ..Subscription::clone(old)
            },
            None => Subscription {
                terms,
                cursors: OrdMap::new(),
                progress_time_ms: 0,
            },
        };
        group
            .subscriptions
            .insert(subscription.terms.topic.clone(), Arc::new(subscription));
        self.note_live(name);
    }

    /// `None` if the subscription is no longer at the cursor's generation.
    fn subscription_mut(&mut self, cursor: &CursorRef) -> Option<&mut Subscription> {
        let subscription = self
            .group_mut(&cursor.group)?
            .subscriptions
            .get_mut(&cursor.topic)?;
        (subscription.terms.generation == cursor.generation).then(|| Arc::make_mut(subscription))
    }

    fn cursor_mut(&mut self, cursor: &CursorRef) -> Option<&mut Cursor> {
        Some(Arc::make_mut(
            self.subscription_mut(cursor)?
                .cursors
                .entry(cursor.queue)
                .or_default(),
        ))
    }

    pub(super) fn note_progress(&mut self, progress: Progress) {
        if progress.is_external || progress.missed > 0 {
            self.note_change(ChangeScope::Group(progress.cursor.group.clone()));
        }
        if let Some(group) = self
            .group_mut(&progress.cursor.group)
            .filter(|_| !progress.is_external)
        {
            let attendance = &mut group.attendance;
            attendance.away_since_ms = None;
            attendance.missed = attendance.missed.saturating_add(progress.missed);
            // Members make progress only after they have been told of earlier losses.
            attendance.untold = match progress.missed {
                0 => 0,
                missed => attendance.untold.saturating_add(missed),
            };
        }
        if let Some(subscription) = self.subscription_mut(&progress.cursor) {
            subscription.progress_time_ms = subscription.progress_time_ms.max(progress.time_ms);
        }
        let Some(cursor) = self.cursor_mut(&progress.cursor) else {
            return;
        };
        let done = offset_ranges(progress.done);
        if progress.replace {
            let Cursor {
                done: mut handled,
                passed_over,
                ..
            } = std::mem::take(cursor);
            passed_over
                .into_iter()
                .for_each(|offsets| handled.remove(offsets));
            cursor.done = done.collect();
            cursor.passed_over = cursor
                .done
                .iter()
                .flat_map(|offsets| handled.gaps(offsets))
                .collect();
        } else {
            cursor.done.extend(done);
        }
        cursor
            .failing
            .retain(|offset, _| !cursor.done.contains(offset));
    }

    pub(super) fn note_attendance(&mut self, attendance: Attendance) {
        if let Some(group) = self.group_mut(&attendance.group) {
            group.attendance = attendance;
        }
    }

    pub(super) fn note_failure(&mut self, failed: FailedInPlace) {
        let offset = Offset(failed.offset);
        if let Some(cursor) = self
            .cursor_mut(&failed.cursor)
            .filter(|cursor| !cursor.done.contains(&offset))
        {
            let retry_at = SteadyMs(failed.retry_at_steady_ms);
            cursor.failing.insert(
                offset,
                Failing {
                    failures: failed.failures,
                    error: failed.error,
                    retry_at,
                },
            );
        }
    }

    pub(super) fn clear_dead_letters(&mut self, cleared: DeadLettersCleared) {
        if let Some(group) = self.group_mut(&cleared.group) {
            Arc::make_mut(&mut group.cleared_dead_letters).extend(offset_ranges(cleared.offsets));
        }
    }

    pub(crate) fn snapshot(&self) -> impl Iterator<Item = Event> {
        let topics = self
            .topics
            .values()
            .map(|topic| Event::TopicSet(topic.event()));
        let groups = self
            .groups
            .iter()
            .flat_map(|(name, group)| snapshot_group(name, group));
        topics
            .chain(self.tombstones.snapshot())
            .chain(groups)
            .chain(
                self.broker_groups
                    .values()
                    .cloned()
                    .map(Event::BrokerGroupSet),
            )
            .chain([Event::Counters(self.last)])
    }
}

fn snapshot_group(name: &str, group: &Group) -> Vec<Event> {
    let cleared = group
        .cleared_dead_letters
        .iter()
        .cloned()
        .map(stored_range)
        .collect();
    let mut events = vec![
        Event::GroupSet(group.event(name)),
        Event::DeadLettersCleared(DeadLettersCleared {
            group: name.into(),
            offsets: cleared,
        }),
    ];
    for subscription in group.subscriptions.values() {
        events.push(Event::Subscribed(subscription.terms.clone()));
        for (queue, cursor) in &subscription.cursors {
            let cursor_ref = subscription.terms.cursor_ref(*queue);
            if !cursor.passed_over.is_empty() {
                events.push(Event::Progress(Progress::moving(
                    cursor_ref.clone(),
                    cursor.passed_over.iter().cloned(),
                )));
            }
            let done = Progress::new(cursor_ref.clone(), cursor.done.iter().cloned());
            events.push(Event::Progress(Progress {
                time_ms: subscription.progress_time_ms,
                ..done
            }));
            events.extend(
                cursor
                    .failing
                    .iter()
                    .map(|(offset, failing)| failing.event(cursor_ref.clone(), *offset)),
            );
        }
    }
    events.push(Event::Attended(Attendance {
        group: name.into(),
        ..group.attendance.clone()
    }));
    events
}

impl Failing {
    pub(crate) fn event(&self, cursor: CursorRef, offset: Offset) -> Event {
        let (failures, error, retry_at_steady_ms) =
            (self.failures, self.error.clone(), self.retry_at.0);
        Event::FailedInPlace(FailedInPlace {
            cursor,
            offset: offset.0,
            failures,
            error,
            retry_at_steady_ms,
        })
    }
}
