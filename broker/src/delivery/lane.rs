//! One queue as one group reads it: what has become of each offset, and who may take the next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use mrmq_proto::v1::{self, Report};
use mrmq_store::{Offset, QueueKey};
use rangemap::{RangeMap, RangeSet};

use super::assignment::Place;
use super::failure::{Cause, Fate, Setback};
use super::fetch::{Claim, Obstacle, Page};
use super::member::{Load, Member};
use super::subscribe::Terms;
use crate::clock::SteadyMs;
use crate::event::{CursorRef, offset_ranges};
use crate::limits::MAX_FAILING_PER_QUEUE;
use crate::state::{EVERY_OFFSET, Failing, QueueView};

/// A message that has outlived this many sessions is leased alone, and a further loss is its failure.
pub(super) const SUSPICIOUS_LOSSES: u8 = 3;
/// The most that one claim sets aside when a filter may pass few of them.
const FILTERED_CLAIM_OFFSETS: u64 = 65_536;
/// How long a damaged record is left before it is read again.
const DAMAGE_PAUSE_MS: i64 = 5000;

/// A message that was written this recently is taken to be in memory.
const FRESH_MS: i64 = 1000;
/// A read of more is long enough to be worth a thread.
const FRESH_MESSAGES: u64 = 64;

/// An offset with no slot is free to be claimed. Neighbours in the same state share one entry.
#[derive(Clone, PartialEq, Eq)]
enum Slot {
    Done,
    Reading {
        session_id: u64,
    },
    Leased(Lease),
    /// Its failure is on its way to the log.
    Settling,
    /// To be retried in place.
    Waiting {
        until: SteadyMs,
        reason: Reason,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reason {
    Failed,
    Damaged,
}

#[derive(Clone, PartialEq, Eq)]
struct Lease {
    holder: Arc<Member>,
    turn: u64,
    bytes_each: u64,
    /// Never, while it is only prefetched.
    deadline: SteadyMs,
    alone: bool,
}

impl Lease {
    fn load(&self, offsets: &Range<Offset>) -> Load {
        let messages = offsets.end - offsets.start;
        Load { messages, bytes: messages * self.bytes_each }
    }
}

pub(crate) struct Lane {
    pub key: QueueKey,
    pub cursor: CursorRef,
    pub terms: Arc<Terms>,
    pub holders: Vec<Arc<Member>>,
    /// The messages that are retried in place, as in the log, and those that cannot be read.
    pub failing: BTreeMap<Offset, Failing>,
    pub(super) place: Place,
    /// Done, and not yet in the log.
    pub(super) unsaved: RangeSet<Offset>,
    /// How many of those expired instead of being delivered.
    pub(super) unsaved_expired: u64,
    pub(super) max_age: Option<Duration>,
    /// No slot stops waiting before this.
    pub(super) wake_at: SteadyMs,
    slots: RangeMap<Offset, Slot>,
    losses: RangeMap<Offset, u8>,
    /// Where the queue ended when there was last nothing to offer, and when that was.
    caught_up: (Offset, SteadyMs),
    /// Rises when an orderly lane starts over, so that reports about what went before are refused.
    turn: u64,
}

/// What a member could take from a lane now.
pub(super) struct Offer {
    offsets: Range<Offset>,
    limit: Load,
    pub alone: bool,
    is_fresh: bool,
}

impl Lane {
    pub(super) fn new(view: &QueueView<'_>, cursor: CursorRef, terms: Arc<Terms>) -> Self {
        let mut lane = Self {
            key: view.key,
            cursor,
            terms,
            holders: Vec::new(),
            failing: view.cursor.map(|cursor| cursor.failing.clone()).unwrap_or_default(),
            place: Place::Common,
            unsaved: RangeSet::new(),
            unsaved_expired: 0,
            max_age: None,
            wake_at: SteadyMs::NEVER,
            slots: RangeMap::new(),
            losses: RangeMap::new(),
            caught_up: (EVERY_OFFSET.end, SteadyMs(0)),
            // A lane that is dropped and made again must not repeat its receipts.
            turn: fastrand::u64(..1 << 62),
        };
        lane.failing
            .clone()
            .into_iter()
            .for_each(|(offset, failing)| lane.wait(offset, failing.retry_at, Reason::Failed));
        lane
    }

    /// The one place where slots change, so that each member's load stays the sum of its leases.
    fn set(&mut self, offsets: Range<Offset>, slot: Option<Slot>) {
        if offsets.is_empty() {
            return;
        }
        for (range, lease) in self.leases_in(&offsets) {
            lease.holder.remove_load(lease.load(&range));
            // Whoever has taken an orderly lane over is waiting for these leases to end.
            if self.terms.stored.orderly && !self.holders.contains(&lease.holder) {
                self.ring();
            }
        }
        if let Some(Slot::Leased(lease)) = &slot {
            lease.holder.add_load(lease.load(&offsets));
            lease.holder.note_deadline(lease.deadline);
        }
        match slot {
            Some(slot) => self.slots.insert(offsets, slot),
            None => self.slots.remove(offsets),
        }
    }

    fn leases_in<'a>(
        &'a self,
        offsets: &'a Range<Offset>,
    ) -> impl Iterator<Item = (Range<Offset>, &'a Lease)> {
        self.slots.overlapping(offsets).filter_map(|(range, slot)| match slot {
            Slot::Leased(lease) => Some((overlap(range, offsets), lease)),
            _ => None,
        })
    }

    /// A member's leases among `offsets`, of one turn or of any.
    fn leased_to(
        &self,
        member: &Member,
        turn: Option<u64>,
        offsets: Range<Offset>,
    ) -> Vec<(Range<Offset>, Lease)> {
        let is_its = |lease: &Lease| *lease.holder == *member && turn.is_none_or(|turn| turn == lease.turn);
        let leases = self.leases_in(&offsets).filter(|(range, lease)| !range.is_empty() && is_its(lease));
        leases.map(|(range, lease)| (range, lease.clone())).collect()
    }

    /// Each member that has leases here, with their turn. There may be repeats.
    pub(super) fn lessees(&self) -> impl Iterator<Item = (&Arc<Member>, u64)> {
        self.leases_in(&EVERY_OFFSET).map(|(_, lease)| (&lease.holder, lease.turn))
    }

    /// Marks offsets as done that the log already has as done.
    pub(super) fn adopt_done(&mut self, offsets: Range<Offset>) {
        if !offsets.is_empty() {
            self.failing.extract_if(offsets.clone(), |_, _| true).for_each(drop);
            self.losses.remove(offsets.clone());
            self.set(offsets, Some(Slot::Done));
        }
    }

    pub(super) fn finish(&mut self, offsets: Range<Offset>) {
        if !offsets.is_empty() {
            self.unsaved.insert(offsets.clone());
            self.adopt_done(offsets);
        }
    }

    /// Gives up a leased message that has passed its maximum age before anybody was handed it.
    pub(super) fn expire_leased(&mut self, offset: Offset) {
        if self.is_leased(offset) {
            self.finish(offset..offset + 1);
            self.unsaved_expired += 1;
        }
    }

    fn wait(&mut self, offset: Offset, until: SteadyMs, reason: Reason) {
        self.wake_at = self.wake_at.min(until);
        self.set(offset..offset + 1, Some(Slot::Waiting { until, reason }));
    }

    fn wake(&mut self, now: SteadyMs) {
        self.wake_at = SteadyMs::NEVER;
        let mut due = Vec::new();
        for (range, slot) in self.slots.iter() {
            match slot {
                Slot::Waiting { until, .. } if *until <= now => due.push(range.clone()),
                Slot::Waiting { until, .. } => self.wake_at = self.wake_at.min(*until),
                _ => {}
            }
        }
        due.into_iter().for_each(|range| self.set(range, None));
        self.ring();
    }

    pub(super) fn ring(&self) {
        self.holders.iter().for_each(|holder| holder.bell.notify_one());
    }

    /// `share` is how much of the member's credit an orderly lane may use, so that a slow queue does not
    /// starve the others.
    pub(super) fn offer(
        &mut self,
        member: &Member,
        mut end: Offset,
        share: Load,
        now: SteadyMs,
    ) -> Option<Offer> {
        if self.wake_at <= now {
            self.wake(now);
        }
        let queue_end = end;
        if let Some((last, _)) =
            self.failing.last_key_value().filter(|_| self.failing.len() >= MAX_FAILING_PER_QUEUE)
        {
            end = *last + 1;
        }
        // A member that polls takes a message that waits too, and holds back the rest of its order key behind it.
        let is_waiting = |offset: &&Offset| {
            matches!(self.slots.get(offset), Some(Slot::Waiting { reason: Reason::Failed, .. }))
        };
        let waiting = member.polls.then(|| self.failing.keys().find(is_waiting)).flatten();
        let free = self.slots.gaps(&(Offset(0)..end)).next();
        let candidates = free.into_iter().chain(waiting.map(|offset| *offset..*offset + 1));
        let Some(mut offsets) = candidates.min_by_key(|offsets| offsets.start) else {
            self.caught_up = (queue_end, now);
            return None;
        };
        let is_fresh = offsets.start >= self.caught_up.0
            && now.0 - self.caught_up.1.0 <= FRESH_MS
            && offsets.end - offsets.start <= FRESH_MESSAGES;
        let fair_messages = (offsets.end - offsets.start).div_ceil(self.holders.len().max(1) as u64);
        let mut limit = Load { messages: fair_messages, bytes: u64::MAX };
        if self.terms.stored.orderly {
            let one_at_a_time = !member.join.prefetches || !self.failing.is_empty();
            let held = self
                .held_in_order(member, offsets.start)
                .filter(|held| held.messages == 0 || !one_at_a_time)?;
            limit = Load { messages: if one_at_a_time { 1 } else { share.messages }, ..share }.less(held)?;
        }
        let suspect = self
            .losses
            .overlapping(&offsets)
            .find(|(_, losses)| **losses >= SUSPICIOUS_LOSSES && !member.polls);
        let suspect = suspect.map(|(range, _)| range.start.max(offsets.start));
        let alone = suspect == Some(offsets.start);
        offsets.end = if alone { offsets.start + 1 } else { suspect.unwrap_or(offsets.end) };
        Some(Offer { offsets, limit, alone, is_fresh })
    }

    /// What the member holds, provided that leasing it `next` would keep the queue in order.
    fn held_in_order(&self, member: &Member, next: Offset) -> Option<Load> {
        self.slots.iter().try_fold(Load::default(), |held, (range, slot)| match slot {
            Slot::Done => Some(held),
            Slot::Leased(lease)
                if *lease.holder == *member && lease.turn == self.turn && range.end <= next =>
            {
                let Load { messages, bytes } = lease.load(range);
                Some(Load { messages: held.messages + messages, bytes: held.bytes + bytes })
            }
            _ => None,
        })
    }

    pub(super) fn claim(&mut self, member: &Member, offer: Offer, limit: Load) -> Claim {
        let (limit, is_retry) = (limit.min(offer.limit), self.cursor.queue.is_none());
        let span = if is_retry || self.terms.filter.is_everything() {
            limit.messages
        } else {
            FILTERED_CLAIM_OFFSETS
        };
        let offsets = offer.offsets.start..offer.offsets.end.min(offer.offsets.start + span);
        if self.terms.stored.orderly && self.lessees().next().is_none() {
            self.turn += 1;
        }
        self.set(offsets.clone(), Some(Slot::Reading { session_id: member.session_id }));
        Claim {
            queue: self.key,
            offsets,
            limit,
            terms: Arc::clone(&self.terms),
            is_retry,
            alone: offer.alone,
            is_polled: member.polls,
            is_fresh: offer.is_fresh,
            expiry: None,
        }
    }

    /// Ends a claim. Returns whether what was read may still be leased.
    pub(super) fn end_claim(&mut self, member: &Arc<Member>, claim: &Claim) -> bool {
        let reading = Slot::Reading { session_id: member.session_id };
        let claimed = self.slots.overlapping(&claim.offsets).filter(|(_, slot)| **slot == reading);
        let claimed: Vec<_> = claimed.map(|(range, _)| range.clone()).collect();
        let stands = claimed == [claim.offsets.clone()]
            && self.holders.contains(member)
            && Arc::ptr_eq(&self.terms, &claim.terms);
        claimed.into_iter().for_each(|range| self.set(range, None));
        if !stands {
            self.ring();
        }
        stands
    }

    /// Leases a page whose claim stands. Returns the turn, and the messages to send.
    pub(super) fn lease(
        &mut self,
        member: &Arc<Member>,
        claim: &Claim,
        page: Page,
        deadline: SteadyMs,
        now: SteadyMs,
    ) -> (u64, Vec<v1::StoredMessage>) {
        let bytes_each = page.bytes.div_ceil(page.messages.len().max(1) as u64);
        let lease =
            Lease { holder: Arc::clone(member), turn: self.turn, bytes_each, deadline, alone: claim.alone };
        let mut next = claim.offsets.start;
        for run in page.messages.chunk_by(|a, b| a.offset + 1 == b.offset) {
            self.finish(next..run[0].offset);
            next = run[0].offset + run.len() as u64;
            self.set(run[0].offset..next, Some(Slot::Leased(lease.clone())));
        }
        self.finish(next..page.end);
        self.unsaved_expired += page.expired;
        match page.obstacle {
            Some(Obstacle::Suspect) => self.losses.insert(page.end..page.end + 1, SUSPICIOUS_LOSSES),
            Some(Obstacle::Damaged(error)) => {
                let retry_at = SteadyMs(now.0 + DAMAGE_PAUSE_MS);
                self.failing
                    .insert(page.end, Failing { failures: self.failures_of(page.end), error, retry_at });
                self.wait(page.end, retry_at, Reason::Damaged);
            }
            None => {}
        }
        if page.end < claim.offsets.end {
            self.ring();
        }
        let messages = page.messages.into_iter().map(|queued| {
            let earlier = if claim.is_retry { queued.envelope.failures } else { 0 };
            let attempt = earlier.saturating_add(self.failures_of(queued.offset)).saturating_add(1);
            // It would cost a stream more than it is worth there.
            let born_host = if member.polls {
                String::from_utf8_lossy(&queued.envelope.born_host).into_owned()
            } else {
                String::new()
            };
            v1::StoredMessage { born_host, ..queued.into_wire(attempt) }
        });
        (self.turn, messages.collect())
    }

    fn failures_of(&self, offset: Offset) -> u32 {
        self.failing.get(&offset).map_or(0, |failing| failing.failures)
    }

    pub(crate) fn setback(&self, offset: Offset, cause: Cause) -> Setback {
        let (cursor, orderly) = (self.cursor.clone(), self.terms.stored.orderly);
        Setback {
            queue: self.key,
            cursor,
            orderly,
            in_place: orderly,
            offset,
            failures_here: self.failures_of(offset),
            cause,
        }
    }

    fn fail(&mut self, offset: Offset, cause: Cause, setbacks: &mut Vec<Setback>) {
        self.set(offset..offset + 1, Some(Slot::Settling));
        setbacks.push(self.setback(offset, cause));
    }

    /// Frees a member's leases among `offsets`. In an orderly lane, all behind them go too.
    pub(super) fn take_back(&mut self, member: &Member, turn: u64, offsets: Range<Offset>) {
        let orderly = member.join.orderly;
        let offsets = offsets.start..if orderly { EVERY_OFFSET.end } else { offsets.end };
        self.leased_to(member, Some(turn), offsets).into_iter().for_each(|(range, _)| self.set(range, None));
        self.turn += u64::from(orderly && turn == self.turn);
        self.ring();
    }

    pub(super) fn apply(
        &mut self,
        member: &Arc<Member>,
        turn: u64,
        report: Report,
        deadline: SteadyMs,
        setbacks: &mut Vec<Setback>,
    ) {
        let orderly = member.join.orderly;
        let released: Vec<_> = offset_ranges(report.released).collect();
        // In an orderly lane, nothing counts behind the first message that was not handled.
        let unhandled = report
            .failed
            .iter()
            .map(|failure| Offset(failure.offset))
            .chain(released.iter().map(|range| range.start));
        let stop = unhandled.min().filter(|_| orderly);

        for offsets in merged(report.started) {
            for (range, lease) in self.leased_to(member, Some(turn), offsets) {
                self.set(
                    range,
                    Some(Slot::Leased(Lease { deadline: deadline.min(lease.deadline), ..lease })),
                );
            }
        }
        for offsets in merged(report.acknowledged) {
            let offsets = offsets.start..offsets.end.min(stop.unwrap_or(EVERY_OFFSET.end));
            self.leased_to(member, Some(turn), offsets.clone())
                .into_iter()
                .for_each(|(range, _)| self.finish(range));
            if !orderly {
                // Work that was finished after its session was lost need not be done again.
                let outlived: Vec<_> =
                    self.losses.overlapping(&offsets).map(|(range, _)| overlap(range, &offsets)).collect();
                outlived.into_iter().for_each(|range| self.finish(range));
            }
        }
        for failure in report.failed {
            let offset = Offset(failure.offset);
            if stop.is_none_or(|stop| stop == offset)
                && !self.leased_to(member, Some(turn), offset..offset + 1).is_empty()
            {
                self.fail(offset, Cause::Reported(failure), setbacks);
            }
        }
        match stop {
            Some(stop) => self.take_back(member, turn, stop..EVERY_OFFSET.end),
            None => RangeSet::from_iter(released)
                .into_iter()
                .for_each(|offsets| self.take_back(member, turn, offsets)),
        }
    }

    /// Fails the member's overdue leases. Returns a turn whose other leases were taken back with them.
    pub(super) fn expire(
        &mut self,
        member: &Member,
        now: SteadyMs,
        setbacks: &mut Vec<Setback>,
    ) -> Option<u64> {
        for (range, lease) in self.leased_to(member, None, EVERY_OFFSET) {
            if lease.deadline > now {
                member.note_deadline(lease.deadline);
            } else if member.join.orderly {
                self.fail(range.start, Cause::TimedOut, setbacks);
                self.take_back(member, lease.turn, range);
                return Some(lease.turn);
            } else {
                (range.start.0..range.end.0)
                    .for_each(|offset| self.fail(Offset(offset), Cause::TimedOut, setbacks));
            }
        }
        None
    }

    /// Frees the leases of a member that has gone. `lost` is whether it went without a word.
    pub(super) fn release_all(&mut self, member: &Member, lost: bool, setbacks: &mut Vec<Setback>) {
        for (range, lease) in self.leased_to(member, None, EVERY_OFFSET) {
            if lost && lease.alone {
                self.fail(range.start, Cause::SessionsLost, setbacks);
                continue;
            }
            self.set(range.clone(), None);
            if lost {
                let earlier: Vec<_> = self
                    .losses
                    .overlapping(&range)
                    .map(|(at, losses)| (overlap(at, &range), *losses))
                    .collect();
                self.losses.insert(range, 1);
                earlier.into_iter().for_each(|(at, losses)| self.losses.insert(at, losses.saturating_add(1)));
            }
        }
        self.ring();
    }

    pub(super) fn settle(&mut self, offset: Offset, fate: Fate) {
        match fate {
            _ if self.slots.get(&offset) != Some(&Slot::Settling) => {}
            Fate::Done => self.adopt_done(offset..offset + 1),
            Fate::InPlace(failing) => {
                self.wait(offset, failing.retry_at, Reason::Failed);
                self.failing.insert(offset, failing);
            }
        }
        self.ring();
    }

    /// Like [`Self::settle`], for a message that stays leased to its member if it is to be retried in place.
    pub(super) fn settle_leased(&mut self, offset: Offset, fate: &Fate) {
        match fate {
            Fate::Done => self.adopt_done(offset..offset + 1),
            Fate::InPlace(failing) if self.is_leased(offset) => {
                _ = self.failing.insert(offset, failing.clone())
            }
            Fate::InPlace(_) => {}
        }
    }

    pub(crate) fn is_done(&self, offset: Offset) -> bool {
        self.slots.get(&offset) == Some(&Slot::Done)
    }

    pub(crate) fn is_leased(&self, offset: Offset) -> bool {
        matches!(self.slots.get(&offset), Some(Slot::Leased(_)))
    }

    /// Drops every lease, because the lane is being replaced.
    pub(super) fn clear(&mut self) {
        self.set(EVERY_OFFSET, None);
    }

    /// Whether the log alone could rebuild this lane.
    pub(super) fn is_idle(&self) -> bool {
        let is_logged = |slot: &Slot| matches!(slot, Slot::Done | Slot::Waiting { .. });
        self.unsaved.is_empty()
            && self.losses.is_empty()
            && self.slots.iter().all(|(_, slot)| is_logged(slot))
    }

    pub(crate) fn first_not_done(&self) -> Offset {
        self.slots
            .get_key_value(&Offset(0))
            .filter(|(_, slot)| **slot == Slot::Done)
            .map_or(Offset(0), |(range, _)| range.end)
    }

    /// How many messages below `end` are not done.
    pub(crate) fn lag(&self, end: Offset) -> u64 {
        let done = self.slots.iter().filter(|(_, slot)| **slot == Slot::Done);
        end.0 - done.map(|(range, _)| range.end.min(end) - range.start).sum::<u64>()
    }

    pub(crate) fn in_flight(&self) -> u64 {
        self.leases_in(&EVERY_OFFSET).map(|(range, _)| range.end - range.start).sum()
    }

    /// The message that holds the queue up: an orderly one that keeps failing, or one that cannot be read.
    pub(crate) fn blockage(&self) -> Option<(Offset, &Failing)> {
        let mut failing = self.failing.iter().map(|(offset, failing)| (*offset, failing));
        failing.find(|(_, failing)| {
            self.terms.stored.orderly || failing.failures == 0 && !failing.error.is_empty()
        })
    }
}

/// However ranges overlap in a report, each offset is then looked at once.
fn merged(ranges: Vec<v1::OffsetRange>) -> RangeSet<Offset> {
    offset_ranges(ranges).collect()
}

fn overlap(a: &Range<Offset>, b: &Range<Offset>) -> Range<Offset> {
    a.start.max(b.start)..a.end.min(b.end)
}
