//! Half messages that wait for a decision, and the decisions made lately.

use std::sync::Arc;

use imbl::{OrdMap, Vector};
use mrmq_store::{Position, QueueKey};

use crate::clock::SteadyMs;
use crate::limits::REMEMBERED_DECISIONS;
use crate::model::event::{Event, HalfChecked, HalfDecided, HalfStored, Held};

/// A half message, without the message itself, which stays in the log.
#[derive(Clone)]
pub(crate) struct Half {
    pub queue: QueueKey,
    pub topic: String,
    pub producer_group: String,
    pub store_time_ms: i64,
    pub checks: u32,
    pub next_check: SteadyMs,
}

/// Transactions, each by the position of the event that stored its half message.
#[derive(Clone, Default)]
pub(crate) struct Transactions {
    pub undecided: OrdMap<Position, Arc<Half>>,
    pub decided: OrdMap<Position, HalfDecided>,
    decided_in_order: Arc<Vector<Position>>,
}

impl Transactions {
    pub(super) fn store(&mut self, position: Position, stored: HalfStored) {
        let HalfStored {
            held,
            topic,
            producer_group,
            store_time_ms,
            checks,
            next_check_steady_ms,
        } = stored;
        let next_check = SteadyMs(next_check_steady_ms);
        let half = Half {
            queue: held.queue.into(),
            topic,
            producer_group,
            store_time_ms,
            checks,
            next_check,
        };
        self.undecided
            .insert(held.position.map_or(position, Position), Arc::new(half));
    }

    pub(super) fn note_check(&mut self, checked: HalfChecked) {
        if let Some(half) = self
            .undecided
            .get_mut(&Position(checked.position))
            .map(Arc::make_mut)
        {
            half.checks += 1;
            half.next_check = SteadyMs(checked.next_check_steady_ms);
        }
    }

    pub(super) fn decide(&mut self, decided: HalfDecided) {
        let position = Position(decided.position);
        self.undecided.remove(&position);
        self.decided.insert(position, decided);
        let in_order = Arc::make_mut(&mut self.decided_in_order);
        in_order.push_back(position);
        if in_order.len() > REMEMBERED_DECISIONS {
            let oldest = in_order.pop_front().expect("a decision was just added");
            self.decided.remove(&oldest);
        }
    }

    /// Drops the half messages for some queues that were stored before a position.
    pub(super) fn remove_for(&mut self, is_removed: impl Fn(QueueKey) -> bool, before: Position) {
        for (position, half) in self.undecided.clone().range(..before) {
            if is_removed(half.queue) {
                self.undecided.remove(position);
            }
        }
    }

    pub(super) fn snapshot(&self) -> impl Iterator<Item = Event> {
        let undecided = self.undecided.iter().map(|(position, half)| {
            let Half {
                queue,
                topic,
                producer_group,
                store_time_ms,
                checks,
                next_check,
            } = Half::clone(half);
            let held = Held::stored_at(queue, *position);
            let next_check_steady_ms = next_check.0;
            Event::HalfStored(HalfStored {
                held,
                topic,
                producer_group,
                store_time_ms,
                checks,
                next_check_steady_ms,
            })
        });
        let decided = self
            .decided_in_order
            .iter()
            .filter_map(|position| self.decided.get(position));
        undecided.chain(decided.copied().map(Event::HalfDecided))
    }
}
