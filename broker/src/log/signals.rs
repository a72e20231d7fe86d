//! Wakes whoever has work to do when a batch is confirmed.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use dashmap::DashMap;
use mrmq_store::{QueueKey, TopicId};
use tokio::sync::{Notify, watch};

use crate::model::state::{Catalog, ChangeScope, State};

/// Something that a session wants to be woken for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Interest {
    /// A topic gets a message.
    Messages(TopicId),
    /// A part of the catalog changes.
    Catalog(ChangeScope),
}

#[derive(Default)]
pub(crate) struct Signals {
    /// For those that follow the whole catalog. A session follows only its own part, with a
    /// [`Listener`].
    pub catalog_version: watch::Sender<u64>,
    pub earliest_timers: watch::Sender<[Option<i64>; 2]>,
    /// The inner key is the address of the `Notify`.
    listeners: DashMap<Interest, HashMap<usize, Arc<Notify>>>,
}

/// Has one task woken for what it is interested in, until this is dropped.
pub(crate) struct Listener {
    signals: Arc<Signals>,
    notify: Arc<Notify>,
    interests: BTreeSet<Interest>,
}

impl Signals {
    pub(crate) fn on_confirm(&self, state: &State, grown: &mut dyn Iterator<Item = QueueKey>) {
        self.announce_changes(&state.catalog);
        announce(&self.earliest_timers, state.timers.earliest_ms());
        let mut last_topic = None;
        for queue in grown {
            if last_topic != Some(queue.topic) {
                last_topic = Some(queue.topic);
                self.wake(&Interest::Messages(queue.topic));
            }
        }
    }

    fn announce_changes(&self, catalog: &Catalog) {
        let announced_version = *self.catalog_version.borrow();
        if announced_version == catalog.version {
            return;
        }
        self.catalog_version.send_replace(catalog.version);
        for scope in catalog.scopes_changed_since(announced_version) {
            self.wake(&Interest::Catalog(scope.clone()));
        }
    }

    fn wake(&self, interest: &Interest) {
        if let Some(listeners) = self.listeners.get(interest) {
            for notify in listeners.values() {
                notify.notify_one();
            }
        }
    }

    /// Has the broker's details sent to the name servers again, if they have changed.
    pub(crate) fn announce_broker(&self) {
        self.catalog_version.send_modify(|_| ());
    }

    /// A listener with no interests yet.
    pub(crate) fn listener(self: &Arc<Self>, notify: &Arc<Notify>) -> Listener {
        Listener {
            signals: Arc::clone(self),
            notify: Arc::clone(notify),
            interests: BTreeSet::new(),
        }
    }
}

impl Listener {
    /// Replaces the interests. If any is new, the task is woken once, for what may have happened
    /// just before this call.
    pub(crate) fn listen_to(&mut self, interests: BTreeSet<Interest>) {
        let address = Arc::as_ptr(&self.notify).addr();
        for ended in self.interests.difference(&interests) {
            self.signals.listeners.remove_if_mut(ended, |_, listeners| {
                listeners.remove(&address);
                listeners.is_empty()
            });
        }
        for new in interests.difference(&self.interests) {
            self.signals
                .listeners
                .entry(new.clone())
                .or_default()
                .insert(address, Arc::clone(&self.notify));
            self.notify.notify_one();
        }
        self.interests = interests;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.listen_to(BTreeSet::new());
    }
}

fn announce<T: PartialEq + Copy>(signal: &watch::Sender<T>, value: T) {
    signal.send_if_modified(|known| {
        let is_new = *known != value;
        *known = value;
        is_new
    });
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::model::event::{Event, GroupSet};

    #[test]
    fn a_change_to_one_group_wakes_no_other() {
        let signals = Arc::new(Signals::default());
        let notify = Arc::new(Notify::new());
        let mut listener = signals.listener(&notify);
        listener.listen_to(
            [ChangeScope::Everything, ChangeScope::Group("g".into())]
                .map(Interest::Catalog)
                .into(),
        );
        assert!(notify.notified().now_or_never().is_some());

        let mut state = State::default();
        let mut is_woken_by = |group: &str| {
            state.apply_unlogged(Event::GroupSet(GroupSet {
                group: group.into(),
                ..GroupSet::default()
            }));
            signals.on_confirm(&state, &mut std::iter::empty());
            notify.notified().now_or_never().is_some()
        };
        assert!((0..5000).all(|number| !is_woken_by(&format!("other-{number}"))));
        assert!(is_woken_by("g"));
        drop(listener);
        assert!(!is_woken_by("g"));
        assert!(signals.listeners.is_empty());
        // A reader that is too far behind to be told what has changed must assume that everything
        // has.
        assert!(
            state
                .catalog
                .scopes_changed_since(1)
                .eq([&ChangeScope::Everything])
        );
    }
}
