//! Who has written this log, and with whom.

use std::sync::Arc;

use mrmq_proto::v1::{Epoch, ExpectedSlave};
use mrmq_store::Position;

use crate::model::event::{Event, Pairing, Started};

/// A slave that has missed more starts of its master than this is copied afresh.
const REMEMBERED_EPOCHS: usize = 4096;

#[derive(Clone, Default)]
pub(crate) struct EpochHistory {
    /// Oldest first.
    pub epochs: Vec<Epoch>,
    /// Of the last epoch.
    pub started: Started,
    pub has_stopped: bool,
    pub pairing: Pairing,
    /// The confirming slave holds every message below this.
    pub replicated: Position,
}

impl Pairing {
    pub(crate) fn waits_for_slave(&self) -> bool {
        self.sync && !self.alone
    }

    /// Adds a slave to those that are expected, or notes its new address.
    pub(crate) fn expect(&mut self, id: u32, address: String) {
        self.expected.retain(|slave| slave.id != id);
        self.expected.push(ExpectedSlave { id, address });
        self.expected.sort_by_key(|slave| slave.id);
    }
}

impl EpochHistory {
    pub(crate) fn term(&self) -> u64 {
        self.started.epoch.term
    }

    /// Where an epoch of this log ends: never, if it is the last.
    pub(crate) fn end_of_epoch(&self, id: u64) -> Option<Position> {
        let index = self.epochs.iter().rposition(|epoch| epoch.id == id)?;
        Some(Position(
            self.epochs
                .get(index + 1)
                .map_or(u64::MAX, |next| next.start),
        ))
    }

    /// Whether a crash cannot have taken anything from this log that its master acknowledged.
    pub(crate) fn is_whole(&self) -> bool {
        self.started.sync_flush || self.has_stopped
    }

    pub(super) fn start(self: &mut Arc<Self>, started: Started) {
        let lineage = Arc::make_mut(self);
        lineage
            .epochs
            .drain(..(lineage.epochs.len() + 1).saturating_sub(REMEMBERED_EPOCHS));
        lineage.epochs.push(started.epoch);
        (lineage.started, lineage.has_stopped) = (started, false);
    }

    pub(super) fn snapshot(&self) -> impl Iterator<Item = Event> {
        let starts = self.epochs.iter().map(|epoch| {
            Event::Started(Started {
                epoch: *epoch,
                ..self.started.clone()
            })
        });
        let rest = [
            Event::Paired(self.pairing.clone()),
            Event::Replicated(self.replicated.0),
        ];
        starts
            .chain(rest)
            .chain(self.has_stopped.then_some(Event::Stopped(())))
    }
}
