//! The messages that a desk holds, lined up so that no order key's are handed out past one another.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mrmq_proto::MessageView;
use mrmq_proto::v1::StoredMessage;
use mrmq_store::{Offset, QueueKey};

use crate::delivery::member::Receipt;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Order(String),
    /// A message with no order key is a line of its own.
    None(Offset),
}

type LineId = (Receipt, Key);

/// A message that is leased to the desk.
pub(super) struct DeskMessage {
    pub receipt: Receipt,
    /// `None` for a retry.
    pub queue: Option<u32>,
    pub stored: StoredMessage,
    pub size_bytes: usize,
    /// How many clients have died with it.
    pub losses: u8,
    key: Key,
}

impl DeskMessage {
    pub(super) fn new(receipt: Receipt, queue: Option<u32>, stored: StoredMessage) -> Self {
        let view = MessageView::parse(&stored.message).unwrap_or_default();
        let (key, size_bytes) = (
            view.order_key.map_or(Key::None(Offset(stored.offset)), |key| Key::Order(key.into())),
            view.size_bytes(),
        );
        Self { receipt, queue, stored, size_bytes, losses: 0, key }
    }

    pub(super) fn offset(&self) -> Offset {
        Offset(self.stored.offset)
    }

    pub(super) fn has_order_key(&self) -> bool {
        matches!(self.key, Key::Order(_))
    }

    fn line(&self) -> LineId {
        (self.receipt, self.key.clone())
    }
}

#[derive(Default)]
struct Line {
    waiting: BTreeMap<Offset, DeskMessage>,
    /// Handed out, and not yet back or done.
    out: BTreeSet<Offset>,
    /// Acknowledged ahead of one that is still out. If that one comes back, these come again after it.
    early: BTreeMap<Offset, DeskMessage>,
}

#[derive(Default)]
pub(super) struct Lines {
    lines: BTreeMap<LineId, Line>,
    /// Every line that has something waiting and nothing out is here. Others may be.
    ready: VecDeque<LineId>,
    waiting: BTreeMap<QueueKey, usize>,
    handled: Vec<DeskMessage>,
}

impl Lines {
    pub(super) fn waiting(&self) -> usize {
        self.waiting.values().sum()
    }

    pub(super) fn queues_with_waiting(&self, at_least: usize) -> BTreeSet<QueueKey> {
        self.waiting.iter().filter(|(_, waiting)| **waiting >= at_least).map(|(queue, _)| *queue).collect()
    }

    /// Adds a message that is hidden from the start, and holds up its line.
    pub(super) fn add_as_out(&mut self, held: &DeskMessage) {
        self.lines.entry(held.line()).or_default().out.insert(held.offset());
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn add(&mut self, held: DeskMessage) {
        let line = self.lines.entry(held.line()).or_default();
        if line.out.is_empty() && line.waiting.is_empty() {
            self.ready.push_back(held.line());
        }
        let count = self.waiting.entry(held.receipt.queue).or_default();
        *count += usize::from(line.waiting.insert(held.offset(), held).is_none());
    }

    /// Takes messages until `max` or `max_bytes` is reached: the first of each free line, or with `runs` all of it.
    pub(super) fn take(&mut self, max: usize, max_bytes: usize, runs: bool) -> Vec<DeskMessage> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while taken.len() < max
            && bytes < max_bytes
            && let Some(id) = self.ready.pop_front()
        {
            let Some(line) = self.lines.get_mut(&id).filter(|line| line.out.is_empty()) else { continue };
            while (runs || line.out.is_empty())
                && taken.len() < max
                && bytes < max_bytes
                && let Some((_, held)) = line.waiting.pop_first()
            {
                line.out.insert(held.offset());
                *self.waiting.entry(id.0.queue).or_default() -= 1;
                bytes += held.size_bytes;
                taken.push(held);
            }
        }
        taken
    }

    /// A message that was out has been acknowledged. [`Self::take_handled`] gives it once that counts.
    pub(super) fn acknowledge(&mut self, held: DeskMessage) {
        let (id, offset) = (held.line(), held.offset());
        self.lines.entry(id.clone()).or_default().early.insert(offset, held);
        self.move_up(id, offset);
    }

    pub(super) fn take_handled(&mut self) -> Vec<DeskMessage> {
        std::mem::take(&mut self.handled)
    }

    /// A message that was out has left its line in some other way.
    pub(super) fn finish(&mut self, held: &DeskMessage) {
        self.move_up(held.line(), held.offset());
    }

    /// A message that was out takes its place again.
    pub(super) fn put_back(&mut self, held: DeskMessage) {
        let (id, offset) = (held.line(), held.offset());
        self.add(held);
        self.move_up(id, offset);
    }

    fn move_up(&mut self, id: LineId, no_longer_out: Offset) {
        let Some(line) = self.lines.get_mut(&id) else { return };
        line.out.remove(&no_longer_out);
        let undone = line.out.first().into_iter().chain(line.waiting.keys().next()).min();
        let still_early = undone.map(|first| line.early.split_off(first)).unwrap_or_default();
        self.handled.extend(std::mem::replace(&mut line.early, still_early).into_values());
        if line.out.is_empty() {
            *self.waiting.entry(id.0.queue).or_default() += line.early.len();
            line.waiting.append(&mut line.early);
            if line.waiting.is_empty() {
                self.lines.remove(&id);
            } else {
                self.ready.push_back(id);
            }
        }
    }

    /// Takes out all that waits under some receipts.
    pub(super) fn withdraw(&mut self, is_revoked: impl Fn(&Receipt) -> bool) -> Vec<DeskMessage> {
        let mut withdrawn = Vec::new();
        self.lines.retain(|(receipt, _), line| {
            if is_revoked(receipt) {
                *self.waiting.entry(receipt.queue).or_default() -= line.waiting.len();
                withdrawn.extend(std::mem::take(&mut line.waiting).into_values());
            }
            !line.out.is_empty() || !line.waiting.is_empty()
        });
        self.ready.retain(|(receipt, _)| !is_revoked(receipt));
        self.waiting.retain(|_, waiting| *waiting > 0);
        withdrawn
    }
}
