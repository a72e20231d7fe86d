//! Order by key: the messages of one order key are leased one after another, and different keys
//! side by side.
//!
//! A message's key is known only once the message has been read. If its key is in use then, the
//! message is dropped from memory, and its offset becomes [`Slot::BehindKey`]. When the key's
//! earlier messages are done, the offset is freed, and is claimed and read again like any other. So
//! a key's backlog costs one entry for each run of consecutive offsets, however long the run is and
//! however large its messages are.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use mrmq_store::Offset;
use rangemap::{RangeMap, RangeSet};

use super::{QueueLeases, Slot, each_offset, overlap};
use crate::clock::SteadyMs;
use crate::delivery::member::{Member, Order};
use crate::limits::{MAX_KEY_RUNS_PER_QUEUE, PAGE_MESSAGES};
use crate::model::envelope::Queued;
use crate::model::state::EVERY_OFFSET;

/// How many of a key's messages are freed at once where a lease may hold several.
const KEY_BATCH_MESSAGES: usize = 32;

type OrderKey = Arc<str>;

/// The order keys of a queue's messages that have been read and are not done.
#[derive(Default)]
pub(super) struct KeyQueues {
    by_key: HashMap<OrderKey, KeyQueue>,
    /// The same offsets as in `by_key`, to find a key by offset.
    key_at: RangeMap<Offset, OrderKey>,
    /// The keys whose slots have changed since [`QueueLeases::advance_keys`] last ran.
    changed: BTreeSet<OrderKey>,
    /// The session that has a claim on the queue.
    pub reader: Option<u64>,
    /// How many messages the next claim reads beyond those that it may lease. It doubles while
    /// reads find keys that are in use, so that a long backlog of one key is passed in a few reads.
    pub look_ahead: u64,
}

#[derive(Default)]
struct KeyQueue {
    /// The key's messages that are not done. It is never empty.
    pending: RangeSet<Offset>,
    /// No message of the key from this offset on has been let through to a member.
    admitted_below: Offset,
    /// The lease epoch in which a message of the key was last leased, and that message.
    last_leased: Option<(u64, Offset)>,
}

/// An order key with messages that wait behind an earlier one.
pub(crate) struct KeyBacklog {
    pub order_key: String,
    /// The key's first message that is not done.
    pub offset: Offset,
    pub waiting: u64,
    /// Whether so much waits behind keys that the rest of the queue is not being read.
    pub blocks_queue: bool,
}

impl KeyQueue {
    fn offsets(&self) -> impl Iterator<Item = Offset> {
        self.pending.iter().flat_map(each_offset)
    }

    fn head(&self) -> Offset {
        self.offsets()
            .next()
            .expect("a key with nothing pending is removed")
    }

    /// The messages that may be with a member, or may have been: the head, and the rest of its
    /// batch.
    fn admitted(&self) -> impl Iterator<Item = Offset> {
        let end = self.admitted_below.max(self.head() + 1);
        self.offsets().take_while(move |offset| *offset < end)
    }

    /// Whether a message of the key is leased, or has failed and is to be retried in place.
    fn is_in_use(&self, slots: &RangeMap<Offset, Slot>) -> bool {
        self.admitted().any(|offset| {
            matches!(
                slots.get(&offset),
                Some(Slot::Leased(_) | Slot::Failed | Slot::Waiting { .. })
            )
        })
    }

    /// Whether `offset` is the key's next message after one that is being leased in this same
    /// `epoch`.
    fn continues_batch(&self, epoch: u64, offset: Offset) -> bool {
        let Some((last_epoch, last)) = self.last_leased else {
            return false;
        };
        let between = last + 1..offset;
        last_epoch == epoch && (between.is_empty() || !self.pending.overlaps(&between))
    }
}

impl KeyQueues {
    /// Whether the message at `offset` is known to have an order key.
    pub(super) fn has_key_at(&self, offset: Offset) -> bool {
        self.key_at.contains_key(&offset)
    }

    /// If no more can be remembered: the offset from which the queue must be left unread.
    pub(super) fn end_if_full(&self) -> Option<Offset> {
        if self.key_at.len() < MAX_KEY_RUNS_PER_QUEUE {
            return None;
        }
        self.key_at.last_range_value().map(|(range, _)| range.end)
    }

    pub(super) fn note_change(&mut self, offsets: &Range<Offset>) {
        self.changed.extend(
            self.key_at
                .overlapping(offsets)
                .map(|(_, key)| Arc::clone(key)),
        );
    }

    fn insert(&mut self, key: &str, offset: Offset) -> &mut KeyQueue {
        let key = self
            .by_key
            .get_key_value(key)
            .map_or_else(|| key.into(), |(known, _)| Arc::clone(known));
        self.key_at.insert(offset..offset + 1, Arc::clone(&key));
        let queue = self.by_key.entry(key).or_default();
        queue.pending.insert(offset..offset + 1);
        queue
    }

    /// Forgets messages that are done.
    pub(super) fn remove(&mut self, offsets: Range<Offset>) {
        for (range, key) in self.key_at.overlapping(&offsets) {
            let queue = self
                .by_key
                .get_mut(key)
                .expect("both maps hold the same offsets");
            queue.pending.remove(overlap(range, &offsets));
            if queue.pending.is_empty() {
                self.by_key.remove(key);
            }
        }
        self.key_at.remove(offsets);
    }
}

impl QueueLeases {
    /// Starts keeping order by key, unless that has begun.
    pub(super) fn track_keys(&mut self) -> &mut KeyQueues {
        if self.keys.is_none() {
            // A message that waits for a retry holds up its key, so it must be read again for the
            // key to be known.
            self.free_where(&EVERY_OFFSET, |slot| matches!(slot, Slot::Waiting { .. }));
        }
        self.keys.get_or_insert_default()
    }

    /// Stops keeping order by key once no member that asked for it is left.
    pub(super) fn stop_tracking_unused_keys(&mut self) {
        if self.keys.is_none() {
            return;
        }
        let is_by_key = |member: &Arc<Member>| member.options.order == Order::ByKey;
        if !self.assignees.iter().any(is_by_key)
            && !self.holders().any(|(member, _)| is_by_key(member))
        {
            self.keys = None;
            self.free_where(&EVERY_OFFSET, |slot| {
                matches!(slot, Slot::BehindKey | Slot::AcknowledgedEarly)
            });
        }
    }

    /// Lets another session read keys. Returns whether this member was the one that did.
    pub(super) fn stop_reading_keys(&mut self, member: &Member) -> bool {
        let Some(keys) = &mut self.keys else {
            return false;
        };
        keys.reader
            .take_if(|session_id| *session_id == member.session_id)
            .is_some()
    }

    /// Keeps in `messages` the first `max_leased` that may be leased without breaking the order of
    /// a key.
    ///
    /// The messages that it passes on the way are left waiting, behind their key or for their
    /// back-off. Those after the last one that it keeps stay free and unknown, so keys are always
    /// learnt in the order of the queue.
    pub(super) fn select_by_key(
        &mut self,
        messages: &mut Vec<Queued>,
        max_leased: u64,
        now: SteadyMs,
    ) {
        let mut leased = 0;
        let mut passed = 0;
        messages.retain(|queued| {
            if leased == max_leased {
                return false;
            }
            let is_admitted = self.admit_by_key(queued, now);
            if is_admitted {
                leased += 1;
            } else {
                passed += 1;
            }
            is_admitted
        });
        self.track_keys().look_ahead = (2 * passed).min(PAGE_MESSAGES as u64);
    }

    /// Notes a message's key. Returns whether the message may be leased now, and otherwise has it
    /// wait.
    fn admit_by_key(&mut self, queued: &Queued, now: SteadyMs) -> bool {
        let offset = queued.offset;
        let back_off = self.back_off_of(offset, now);
        if let Some(key) = queued.envelope.view().ok().and_then(|view| view.order_key) {
            let keys = self.keys.get_or_insert_default();
            let queue = keys.insert(key, offset);
            let is_next = queue.head() == offset && !queue.is_in_use(&self.slots);
            let joins_batch = self.batches_keys && queue.continues_batch(self.lease_epoch, offset);
            if !is_next && !joins_batch {
                self.set(offset..offset + 1, Some(Slot::BehindKey));
                return false;
            }
            queue.admitted_below = queue.admitted_below.max(offset + 1);
            if back_off.is_none() {
                queue.last_leased = Some((self.lease_epoch, offset));
            }
        }
        if let Some(until) = back_off {
            self.wait(offset, until);
        }
        back_off.is_none()
    }

    /// Takes the acknowledgement of leased messages. One with an order key counts only in
    /// [`Self::advance_keys`].
    pub(super) fn acknowledge_by_key(&mut self, offsets: Range<Offset>) {
        for offset in each_offset(&offsets) {
            if self
                .keys
                .as_ref()
                .is_some_and(|keys| keys.has_key_at(offset))
            {
                self.set(offset..offset + 1, Some(Slot::AcknowledgedEarly));
            } else {
                self.finish(offset..offset + 1);
            }
        }
    }

    /// Lets each key whose slots have changed go on as far as it can. Every change to the table
    /// ends with this.
    pub(super) fn advance_keys(&mut self) {
        // Advancing a key changes its slots and so lists it once more. The second pass finds
        // nothing left to do.
        while let Some(key) = self.keys.as_mut().and_then(|keys| keys.changed.pop_first()) {
            self.advance_key(&key);
        }
    }

    fn advance_key(&mut self, key: &str) {
        // Acknowledgements count from the head of the key, up to the first message that has none.
        while let Some(head) = self.key_queue(key).map(KeyQueue::head)
            && self.slots.get(&head) == Some(&Slot::AcknowledgedEarly)
        {
            self.finish(head..head + 1);
        }
        let Some(queue) = self.key_queue(key) else {
            return;
        };
        if queue.is_in_use(&self.slots) {
            return;
        }
        // The head is to be delivered, perhaps again. What was acknowledged ahead of it then comes
        // again after it.
        let has_slot = |offset: &Offset, slot: Slot| self.slots.get(offset) == Some(&slot);
        let repeated: Vec<_> = queue
            .admitted()
            .filter(|offset| has_slot(offset, Slot::AcknowledgedEarly))
            .collect();
        let batch_messages = if self.batches_keys {
            KEY_BATCH_MESSAGES
        } else {
            1
        };
        let freed: Vec<_> = queue
            .offsets()
            .take(batch_messages)
            .filter(|offset| has_slot(offset, Slot::BehindKey))
            .collect();
        for offset in repeated {
            self.set(offset..offset + 1, Some(Slot::BehindKey));
        }
        for offset in freed {
            self.set(offset..offset + 1, None);
            self.wake_assignees();
        }
    }

    fn key_queue(&self, key: &str) -> Option<&KeyQueue> {
        self.keys.as_ref()?.by_key.get(key)
    }

    /// The order key that has the most messages waiting behind an earlier one, among those that
    /// have been read.
    pub(crate) fn longest_key_backlog(&self) -> Option<KeyBacklog> {
        let keys = self.keys.as_ref()?;
        let waiting_in = |queue: &KeyQueue| -> u64 {
            let slots = queue.pending.iter().flat_map(|pending| {
                self.slots
                    .overlapping(pending)
                    .map(move |(range, slot)| (overlap(range, pending), slot))
            });
            slots
                .filter(|(_, slot)| **slot == Slot::BehindKey)
                .map(|(range, _)| range.end - range.start)
                .sum()
        };
        let backlogs = keys
            .by_key
            .iter()
            .map(|(key, queue)| (waiting_in(queue), key, queue.head()));
        let (waiting, key, offset) = backlogs.filter(|(waiting, ..)| *waiting > 0).max()?;
        Some(KeyBacklog {
            order_key: key.to_string(),
            offset,
            waiting,
            blocks_queue: keys.end_if_full().is_some(),
        })
    }
}
