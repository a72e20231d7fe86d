//! Topics, groups, and each group's progress.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use imbl::OrdMap;
use mrmq_proto::limits::MAX_TOPICS;
use mrmq_proto::names::DEAD_LETTER_PREFIX;
use mrmq_proto::v1;
use mrmq_store::{Offset, QueueKey, Reader, TopicId};
use rangemap::RangeSet;

use crate::clock::SteadyMs;
use crate::event::{
    Attendance, Counters, CursorRef, DeadLettersCleared, Event, FailedInPlace, GroupSet, Progress,
    Subscribed, TopicSet, offset_ranges, stored_range,
};

pub(crate) const EVERY_OFFSET: Range<Offset> = Offset(0)..Offset(u64::MAX);

#[derive(Clone, Default)]
pub(crate) struct Catalog {
    /// Deleted topics stay as tombstones, so that an old layout cannot bring them back.
    pub topics: OrdMap<String, Arc<Topic>>,
    pub groups: OrdMap<String, Arc<Group>>,
    /// Every broker group of the cluster that has ever been seen, up or not.
    pub broker_groups: OrdMap<String, v1::Standing>,
    /// Changes whenever the delivery engine or the name servers have something to learn from this.
    pub version: u64,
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
}

/// A consumer group, or one broadcast instance of it.
#[derive(Clone)]
pub(crate) struct Group {
    pub settings: v1::GroupSettings,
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
        instance.map_or_else(|| format!("{group}@~{member_id}"), |instance| format!("{group}@{instance}"))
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
}

/// One queue as one group reads it.
pub(crate) struct QueueView<'a> {
    /// `None` for the group's retries of the topic.
    pub queue: Option<u32>,
    pub key: QueueKey,
    pub cursor: Option<&'a Cursor>,
    /// Dead letters that are no longer there for any reader.
    gone: Option<&'a RangeSet<Offset>>,
}

impl QueueView<'_> {
    /// With what has been removed from the log. It reads only memory.
    pub(crate) fn done(&self, log: &Reader) -> RangeSet<Offset> {
        let done = self.cursor.map(|cursor| &cursor.done).into_iter().chain(self.gone);
        done.flat_map(|ranges| ranges.iter().cloned()).chain(log.gone(self.key)).collect()
    }
}

impl Group {
    pub(crate) fn dead_letter_queue(&self) -> QueueKey {
        QueueKey { topic: self.dead_letter_topic, queue: 0 }
    }

    /// The retry topic has a queue for each topic that the group reads, numbered by that topic's id.
    pub(crate) fn retry_queue(&self, topic: TopicId) -> QueueKey {
        QueueKey { topic: self.retry_topic, queue: topic.0 }
    }
}

impl Subscription {
    pub(crate) fn cursor_ref(&self, queue: Option<u32>) -> CursorRef {
        let Subscribed { group, topic, generation, .. } = &self.terms;
        CursorRef { group: group.clone(), topic: topic.clone(), generation: *generation, queue }
    }
}

impl Catalog {
    pub(crate) fn live_topic(&self, name: &str) -> Option<(&Topic, TopicId)> {
        self.topics.get(name).and_then(|topic| Some((&**topic, topic.id?)))
    }

    pub(crate) fn topic_name(&self, id: TopicId) -> Option<&str> {
        self.topics.iter().find(|(_, topic)| topic.id == Some(id)).map(|(name, _)| &**name)
    }

    fn dead_letter_owner(&self, topic: &str) -> Option<&Group> {
        Some(self.groups.get(topic.strip_prefix(DEAD_LETTER_PREFIX)?)?)
    }

    /// The id of a topic that can be subscribed to, and how many queues it has to read.
    pub(crate) fn readable(&self, topic: &str) -> Option<(TopicId, u32)> {
        let own = self.live_topic(topic).map(|(topic, id)| (id, topic.readable_queues));
        own.or_else(|| self.dead_letter_owner(topic).map(|owner| (owner.dead_letter_topic, 1)))
    }

    /// Every queue that a subscription covers, its retry queue last.
    pub(crate) fn queues_of<'a>(
        &'a self,
        group: &'a Group,
        subscription: &'a Subscription,
    ) -> impl Iterator<Item = QueueView<'a>> {
        let topic = &subscription.terms.topic;
        let gone = self.dead_letter_owner(topic).map(|owner| &*owner.cleared_dead_letters);
        self.readable(topic).into_iter().flat_map(move |(id, queues)| {
            (0..queues).map(Some).chain([None]).map(move |queue| QueueView {
                queue,
                key: queue.map_or(group.retry_queue(id), |queue| QueueKey { topic: id, queue }),
                cursor: subscription.cursors.get(&queue).map(|cursor| &**cursor),
                gone: gone.filter(|_| queue.is_some()),
            })
        })
    }

    pub(crate) fn subscription(&self, group: &str, topic: &str) -> Option<&Subscription> {
        Some(self.groups.get(group)?.subscriptions.get(topic)?)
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
        self.groups.get_key_value(group).into_iter().chain(self.instances_of(group))
    }

    pub(crate) fn next_topic_id(&self) -> TopicId {
        TopicId(self.last.topic_id + 1)
    }

    /// Higher than any that a subscription has had, so that none is ever mistaken for another.
    pub(crate) fn next_generation(&self) -> u64 {
        self.last.generation + 1
    }

    pub(crate) fn standing_of(&self, broker: &str) -> v1::Standing {
        self.broker_groups.get(broker).copied().unwrap_or_default()
    }

    pub(super) fn set_broker_group(&mut self, group: v1::BrokerGroup) {
        self.version += 1;
        self.broker_groups.insert(group.name.clone(), group.standing());
    }

    pub(crate) fn listed_broker_groups(&self) -> impl Iterator<Item = v1::BrokerGroup> {
        self.broker_groups
            .iter()
            .map(|(name, standing)| v1::BrokerGroup { name: name.clone(), standing: (*standing).into() })
    }

    pub(super) fn set_counters(&mut self, counters: Counters) {
        self.last = counters;
    }

    /// If that deletes a topic, returns a test for the queues that go with it.
    pub(super) fn set_topic(&mut self, set: TopicSet) -> Option<impl Fn(QueueKey) -> bool + use<>> {
        self.version += 1;
        self.last.topic_id = self.last.topic_id.max(set.id.unwrap_or(0));
        let (name, id) = (set.layout.topic.clone(), set.id.map(TopicId));
        let old = self.topics.insert(
            name.clone(),
            Arc::new(Topic { layout: set.layout, id, readable_queues: set.readable_queues }),
        );
        let (old_id, old_queues) = old.map_or((None, 0), |old| (old.id, old.readable_queues));
        self.live_topics = self.live_topics + usize::from(id.is_some()) - usize::from(old_id.is_some());
        self.readable_queues = self.readable_queues + u64::from(set.readable_queues) - u64::from(old_queues);
        if self.topics.len() - self.live_topics > MAX_TOPICS {
            let other_tombstone =
                self.topics.iter().find(|(other, topic)| topic.id.is_none() && **other != name);
            other_tombstone.map(|(other, _)| other.clone()).and_then(|other| self.topics.remove(&other));
        }
        let deleted = old_id.filter(|_| old_id != id)?;
        Some(self.forget_topic(&name, deleted))
    }

    /// Ends every subscription to a topic, and returns a test for its queues and their retry queues.
    fn forget_topic(&mut self, name: &str, id: TopicId) -> impl Fn(QueueKey) -> bool + use<> {
        let mut retry_queues = HashSet::new();
        for (group_name, group) in &self.groups.clone() {
            retry_queues.insert(group.retry_queue(id));
            if group.subscriptions.contains_key(name) {
                self.group_mut(group_name).map(|group| group.subscriptions.remove(name));
            }
        }
        move |queue| queue.topic == id || retry_queues.contains(&queue)
    }

    fn group_mut(&mut self, name: &str) -> Option<&mut Group> {
        self.groups.get_mut(name).map(Arc::make_mut)
    }

    pub(super) fn set_group(&mut self, set: GroupSet) {
        self.version += 1;
        self.last.topic_id = self.last.topic_id.max(set.retry_topic).max(set.dead_letter_topic);
        let group = self.groups.entry(set.group).or_insert_with(|| {
            Arc::new(Group {
                settings: v1::GroupSettings::default(),
                retry_topic: TopicId(set.retry_topic),
                dead_letter_topic: TopicId(set.dead_letter_topic),
                cleared_dead_letters: Arc::default(),
                subscriptions: OrdMap::new(),
                attendance: Attendance::default(),
            })
        });
        Arc::make_mut(group).settings = set.settings;
    }

    /// Returns a test for the queues that go with the group.
    pub(super) fn delete_group(&mut self, name: &str) -> Option<impl Fn(QueueKey) -> bool + use<>> {
        let group = self.groups.remove(name)?;
        self.version += 1;
        // An instance has no retries or dead letters, and they come and go often.
        (!GroupName(name).is_instance()).then(|| {
            let is_dead_letter_queue =
                self.forget_topic(&format!("{DEAD_LETTER_PREFIX}{name}"), group.dead_letter_topic);
            move |queue: QueueKey| queue.topic == group.retry_topic || is_dead_letter_queue(queue)
        })
    }

    pub(super) fn subscribe(&mut self, terms: Subscribed) {
        self.version += 1;
        self.last.generation = self.last.generation.max(terms.generation);
        if let Some(group) = self.group_mut(&terms.group) {
            let cursors =
                group.subscriptions.get(&terms.topic).map(|old| old.cursors.clone()).unwrap_or_default();
            group.subscriptions.insert(terms.topic.clone(), Arc::new(Subscription { terms, cursors }));
        }
    }

    fn cursor_mut(&mut self, cursor: &CursorRef) -> Option<&mut Cursor> {
        let subscription = self.group_mut(&cursor.group)?.subscriptions.get_mut(&cursor.topic)?;
        let subscription = Some(subscription).filter(|found| found.terms.generation == cursor.generation)?;
        Some(Arc::make_mut(Arc::make_mut(subscription).cursors.entry(cursor.queue).or_default()))
    }

    pub(super) fn note_progress(&mut self, progress: Progress) {
        self.version += u64::from(progress.is_external);
        if let Some(group) = self.group_mut(&progress.cursor.group).filter(|_| !progress.is_external) {
            (group.attendance.untold, group.attendance.away_since_ms) = (0, None);
        }
        let Some(cursor) = self.cursor_mut(&progress.cursor) else { return };
        let done = offset_ranges(progress.done);
        if progress.replace {
            let Cursor { done: mut handled, passed_over, .. } = std::mem::take(cursor);
            passed_over.into_iter().for_each(|offsets| handled.remove(offsets));
            cursor.done = done.collect();
            cursor.passed_over = cursor.done.iter().flat_map(|offsets| handled.gaps(offsets)).collect();
        } else {
            cursor.done.extend(done);
        }
        cursor.failing.retain(|offset, _| !cursor.done.contains(offset));
    }

    pub(super) fn note_attendance(&mut self, attendance: Attendance) {
        if let Some(group) = self.group_mut(&attendance.group) {
            group.attendance = attendance;
        }
    }

    pub(super) fn note_failure(&mut self, failed: FailedInPlace) {
        let offset = Offset(failed.offset);
        if let Some(cursor) = self.cursor_mut(&failed.cursor).filter(|cursor| !cursor.done.contains(&offset))
        {
            let retry_at = SteadyMs(failed.retry_at_steady_ms);
            cursor
                .failing
                .insert(offset, Failing { failures: failed.failures, error: failed.error, retry_at });
        }
    }

    pub(super) fn clear_dead_letters(&mut self, cleared: DeadLettersCleared) {
        self.version += 1;
        if let Some(group) = self.group_mut(&cleared.group) {
            Arc::make_mut(&mut group.cleared_dead_letters).extend(offset_ranges(cleared.offsets));
        }
    }

    pub(crate) fn snapshot(&self) -> impl Iterator<Item = Event> {
        let topics = self.topics.values().map(|topic| {
            let id = topic.id.map(|id| id.0);
            Event::TopicSet(TopicSet {
                layout: topic.layout.clone(),
                id,
                readable_queues: topic.readable_queues,
            })
        });
        let groups = self.groups.iter().flat_map(|(name, group)| snapshot_group(name, group));
        topics
            .chain(groups)
            .chain(self.listed_broker_groups().map(Event::BrokerGroupSet))
            .chain([Event::Counters(self.last)])
    }
}

fn snapshot_group(name: &str, group: &Group) -> Vec<Event> {
    let (retry_topic, dead_letter_topic) = (group.retry_topic.0, group.dead_letter_topic.0);
    let cleared = group.cleared_dead_letters.iter().cloned().map(stored_range).collect();
    let mut events = vec![
        Event::GroupSet(GroupSet {
            group: name.into(),
            retry_topic,
            dead_letter_topic,
            settings: group.settings.clone(),
        }),
        Event::DeadLettersCleared(DeadLettersCleared { group: name.into(), offsets: cleared }),
    ];
    for subscription in group.subscriptions.values() {
        events.push(Event::Subscribed(subscription.terms.clone()));
        for (queue, cursor) in &subscription.cursors {
            let cursor_ref = subscription.cursor_ref(*queue);
            if !cursor.passed_over.is_empty() {
                events.push(Event::Progress(Progress::moving(
                    cursor_ref.clone(),
                    cursor.passed_over.iter().cloned(),
                )));
            }
            events.push(Event::Progress(Progress::new(cursor_ref.clone(), cursor.done.iter().cloned())));
            events.extend(
                cursor.failing.iter().map(|(offset, failing)| failing.event(cursor_ref.clone(), *offset)),
            );
        }
    }
    events.push(Event::Attended(Attendance { group: name.into(), ..group.attendance.clone() }));
    events
}

impl Failing {
    pub(crate) fn event(&self, cursor: CursorRef, offset: Offset) -> Event {
        let (failures, error, retry_at_steady_ms) = (self.failures, self.error.clone(), self.retry_at.0);
        Event::FailedInPlace(FailedInPlace { cursor, offset: offset.0, failures, error, retry_at_steady_ms })
    }
}
