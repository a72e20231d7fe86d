//! Which messages must stay.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use mrmq_store::{Offset, Position, QueueKey, Reader, TopicId, Trim};
use rangemap::RangeSet;

use crate::core::Core;
use crate::error::Result;
use crate::event::{Attendance, DeadLettersCleared, Event, stored_range};
use crate::state::{Catalog, EVERY_OFFSET, Group, GroupName};

/// Where the times that matter fall in one queue.
#[derive(Clone, Copy, Default)]
struct Cutoffs {
    /// What is before this goes, whoever wants it.
    floor: Offset,
    /// What is from this on stays, even if nobody wants it.
    young: Offset,
    /// A broadcast instance that has been away since before this time holds nothing.
    oldest_absence_ms: i64,
}

/// The part of the answer that takes reading the log. The rest is worked out from a catalog, so that it can be
/// done again on the writer.
pub(super) struct Needs(BTreeMap<QueueKey, Cutoffs>);

/// What a trim takes from one group.
pub(super) struct Loss {
    /// As it is afterwards.
    pub attendance: Attendance,
    pub messages: u64,
    dead_letters: Vec<Range<Offset>>,
}

impl Loss {
    pub(super) fn events(&self) -> [Event; 2] {
        let (group, offsets) =
            (self.attendance.group.clone(), self.dead_letters.iter().cloned().map(stored_range).collect());
        [
            Event::Attended(self.attendance.clone()),
            Event::DeadLettersCleared(DeadLettersCleared { group, offsets }),
        ]
    }
}

impl Needs {
    /// If space `is_short`, age keeps nothing that has a group. Nothing is kept from before `over_size`.
    pub(super) fn survey(
        core: &Core,
        log: &Reader,
        catalog: &Catalog,
        is_short: bool,
        over_size: Option<Position>,
    ) -> Result<Self> {
        let (config, now_ms) = (&core.config, core.clock.wall_ms());
        let ago = |time: Duration| now_ms.saturating_sub_unsigned(time.as_millis() as u64);
        let mut topics: HashMap<TopicId, (Duration, Option<Duration>, bool)> = HashMap::new();
        for topic in catalog.topics.values() {
            let own = topic.layout.retention.unwrap_or_default();
            let (kept_for, max_age) =
                (own.keep_ms.map(Duration::from_millis), own.max_age_ms.map(Duration::from_millis));
            topics.extend(
                topic
                    .id
                    .map(|id| (id, (kept_for.unwrap_or(config.retention), max_age.or(config.max_age), true))),
            );
        }
        let lasting =
            catalog.groups.iter().filter(|(name, _)| is_short && !GroupName(name).is_unnamed_instance());
        for (id, _) in lasting
            .flat_map(|(_, group)| group.subscriptions.keys())
            .filter_map(|topic| catalog.readable(topic))
        {
            topics.entry(id).and_modify(|(.., keeps_young)| *keeps_young = false);
        }

        let mut cutoffs = BTreeMap::new();
        for (key, mut queue) in log.queue_keys().into_iter().filter_map(|key| Some((key, log.queue(key)?))) {
            // Retries and dead letters are kept only for as long as they are wanted.
            let (kept_for, max_age, keeps_young) =
                topics.get(&key.topic).copied().unwrap_or((config.retention, config.max_age, false));
            let too_old = max_age.map(|age| queue.offset_at_time(ago(age))).transpose()?;
            let floor = too_old.max(over_size.map(|end| queue.offset_at_position(end))).unwrap_or_default();
            let young = if keeps_young { queue.offset_at_time(ago(kept_for))? } else { queue.end_offset() };
            cutoffs.insert(key, Cutoffs { floor, young, oldest_absence_ms: ago(kept_for) });
        }
        Ok(Self(cutoffs))
    }

    /// For each queue, the offsets that are there and must stay.
    pub(super) fn kept(&self, log: &Reader, catalog: &Catalog) -> BTreeMap<QueueKey, RangeSet<Offset>> {
        let young = self
            .0
            .iter()
            .map(|(key, cutoffs)| (*key, RangeSet::from_iter([cutoffs.young..EVERY_OFFSET.end])));
        let mut kept: BTreeMap<_, _> = young.collect();
        for group in catalog.groups.values() {
            for (key, wanted) in wanted_by(log, catalog, group) {
                let is_holding = |cutoffs: &Cutoffs| {
                    group.attendance.away_since_ms.is_none_or(|since| since >= cutoffs.oldest_absence_ms)
                };
                kept.get_mut(&key)
                    .filter(|_| self.0.get(&key).is_some_and(is_holding))
                    .into_iter()
                    .for_each(|kept| kept.extend(wanted.iter().cloned()));
            }
        }
        for ((key, kept), cutoffs) in kept.iter_mut().zip(self.0.values()) {
            let removed = log.gone(*key).into_iter().chain([Offset(0)..cutoffs.floor]);
            removed.filter(|offsets| !offsets.is_empty()).for_each(|offsets| kept.remove(offsets));
        }
        kept
    }

    /// `None` if the trim would take something that must stay.
    pub(super) fn losses(&self, log: &Reader, catalog: &Catalog, trim: &Trim) -> Option<Vec<Loss>> {
        let taken_of = |key, offsets: &RangeSet<Offset>| {
            let gone: RangeSet<_> = trim.gone(key).into_iter().collect();
            offsets.intersection(&gone).collect::<Vec<_>>()
        };
        if self.kept(log, catalog).iter().any(|(key, kept)| !taken_of(*key, kept).is_empty()) {
            return None;
        }
        let loss = |(name, group): (&String, &std::sync::Arc<Group>)| {
            let (mut messages, mut dead_letters) = (0, Vec::new());
            for (key, wanted) in wanted_by(log, catalog, group) {
                let taken = taken_of(key, &wanted);
                messages += taken.iter().map(|offsets| offsets.end - offsets.start).sum::<u64>();
                dead_letters.extend(taken.into_iter().filter(|_| key == group.dead_letter_queue()));
            }
            let Attendance { missed, untold, away_since_ms, .. } = group.attendance;
            let attendance = Attendance {
                group: name.clone(),
                missed: missed + messages,
                untold: untold + messages,
                away_since_ms,
            };
            (messages > 0).then_some(Loss { attendance, messages, dead_letters })
        };
        Some(catalog.groups.iter().filter_map(loss).collect())
    }
}

/// All that a group has yet to consume, to retry, or to be told what to do with.
fn wanted_by<'a>(
    log: &'a Reader,
    catalog: &'a Catalog,
    group: &'a Group,
) -> impl Iterator<Item = (QueueKey, RangeSet<Offset>)> {
    let views = group.subscriptions.values().flat_map(|subscription| catalog.queues_of(group, subscription));
    let dead_letters = (group.dead_letter_queue(), group.cleared_dead_letters.gaps(&EVERY_OFFSET).collect());
    views.map(|view| (view.key, view.done(log).gaps(&EVERY_OFFSET).collect())).chain([dead_letters])
}
