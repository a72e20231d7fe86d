//! Wakes whoever has work to do when a batch is confirmed.

use std::sync::Arc;

use dashmap::DashMap;
use mrmq_store::{QueueKey, TopicId};
use tokio::sync::{Notify, watch};

use crate::state::State;

/// Wakes one session.
pub(crate) type Bell = Notify;

#[derive(Default)]
pub(crate) struct Signals {
    pub catalog_version: watch::Sender<u64>,
    pub earliest_timers: watch::Sender<[Option<i64>; 2]>,
    bells: DashMap<TopicId, Vec<Arc<Bell>>>,
}

impl Signals {
    pub(crate) fn on_confirm(&self, state: &State, grown: &mut dyn Iterator<Item = QueueKey>) {
        announce(&self.catalog_version, state.catalog.version);
        announce(&self.earliest_timers, state.timers.earliest_ms());
        let mut rung = None;
        for topic in grown.map(|queue| queue.topic).filter(|topic| rung.replace(*topic) != Some(*topic)) {
            if let Some(bells) = self.bells.get(&topic) {
                bells.iter().for_each(|bell| bell.notify_one());
            }
        }
    }

    /// Has the broker's details sent to the name servers again, if they have changed.
    pub(crate) fn announce_broker(&self) {
        self.catalog_version.send_modify(|_| ());
    }

    /// Rings `bell` whenever the topic gets a message.
    pub(crate) fn listen(&self, topic: TopicId, bell: &Arc<Bell>) {
        self.bells.entry(topic).or_default().push(Arc::clone(bell));
    }

    pub(crate) fn stop_listening(&self, topic: TopicId, bell: &Arc<Bell>) {
        self.bells.remove_if_mut(&topic, |_, bells| {
            bells.retain(|known| !Arc::ptr_eq(known, bell));
            bells.is_empty()
        });
    }
}

fn announce<T: PartialEq + Copy>(signal: &watch::Sender<T>, value: T) {
    signal.send_if_modified(|known| std::mem::replace(known, value) != value);
}
