//! The delivery engine. One mechanism serves every mode: a member *leases* messages from a *lane*,
//! which is one queue as one group reads it. Modes differ only in who may take a lease.
//!
//! A member's `feed` claims free offsets in its `lane`s, reads them (`fetch`), and leases what it read, to a
//! stream's `session` or for `polling`. Acknowledgements are saved in batches, here; a `failure` is logged
//! before anything follows it.

mod assignment;
mod expiry;
mod failure;
mod feed;
mod fetch;
mod group;
mod lane;
mod member;
mod membership;
mod policy;
mod polling;
#[cfg(test)]
mod properties;
mod session;
mod subscribe;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) use failure::Cause;
pub(crate) use group::LiveGroup;
pub(crate) use lane::Lane;
#[cfg(feature = "fuzzing")]
pub use member::reencode_receipt;
pub(crate) use membership::ensure_group;
pub(crate) use policy::{Policy, check_retry_policy};
pub(crate) use polling::{Batch, Poll, Polled, Verdict, require_consumer};
pub(crate) use session::Session;
pub(crate) use subscribe::{Terms, Wanted, offsets_at_time};

use self::group::Seat;
use crate::clock::SteadyMs;
use crate::core::Core;
use crate::error::Result;
use crate::event::{Event, Progress};
use crate::limits::MAX_SESSIONS;
use crate::state::GroupName;

const SAVE_INTERVAL: Duration = Duration::from_millis(200);
/// How long an unnamed broadcast instance has to come back after its session is lost.
const UNNAMED_INSTANCE_GRACE_MS: i64 = 60_000;
/// Unnamed instances are looked for once in this many saves.
const SAVES_PER_SWEEP: usize = 10;

pub(crate) struct Delivery {
    /// The groups that have members, or have something in memory that the log does not.
    groups: DashMap<String, Arc<Mutex<LiveGroup>>>,
    sessions: Arc<Semaphore>,
    desks: polling::Desks,
    /// Held from checking who is connected until the change to the catalog that depends on it is stored.
    pub membership: tokio::sync::Mutex<()>,
    /// Held while progress is on its way to the log, so that a second saver waits for it too.
    saving: tokio::sync::Mutex<()>,
    /// Nothing is leased while consumers move between a slave and its master.
    is_held: AtomicBool,
}

impl Default for Delivery {
    fn default() -> Self {
        let (groups, desks, membership, saving, is_held) = Default::default();
        Self { groups, desks, sessions: Arc::new(Semaphore::new(MAX_SESSIONS)), membership, saving, is_held }
    }
}

impl Delivery {
    fn live(&self, group: &str) -> Option<Arc<Mutex<LiveGroup>>> {
        self.groups.get(group).map(|live| Arc::clone(&live))
    }

    /// Stops leasing and asks for back what is prefetched, or starts again.
    pub(crate) fn set_held(&self, is_held: bool) {
        if self.is_held.swap(is_held, Ordering::SeqCst) != is_held {
            self.groups.iter().for_each(|live| live.lock().set_held(is_held));
        }
    }

    pub(crate) fn has_leases(&self) -> bool {
        self.groups.iter().any(|live| live.lock().seats.values().any(|seat| seat.member.load().messages > 0))
    }

    /// Ends every session, and returns whether there were any.
    pub(crate) fn dismiss_members(&self) -> bool {
        let dismissed =
            self.groups.iter().map(|live| live.lock().seats.values_mut().map(Seat::dismiss).count());
        dismissed.sum::<usize>() > 0
    }

    /// Forgets all that is not in the state. There must be no members.
    pub(crate) fn forget(&self) {
        self.groups.clear();
    }

    pub(crate) fn has_members(&self, group: &str) -> bool {
        self.live(group).is_some_and(|live| !live.lock().seats.is_empty())
    }

    /// Whether a connected member of a group has subscribed to a topic.
    pub(crate) fn has_readers(&self, group: &str, topic: &str) -> bool {
        self.live(group)
            .is_some_and(|live| live.lock().seats.values().any(|seat| seat.revisions.contains_key(topic)))
    }
}

impl Core {
    /// Looks at a group as it is now, whether or not it has members.
    pub(crate) fn inspect_group<T>(&self, name: &str, look: impl FnOnce(&LiveGroup) -> T) -> T {
        let live = self.delivery.live(name).unwrap_or_else(|| Arc::new(Mutex::new(LiveGroup::new(name))));
        look(live.lock().current(self))
    }

    /// Returns once all that has been acknowledged so far is in the log.
    pub(crate) async fn save_progress(&self) -> Result<()> {
        let _saving = self.delivery.saving.lock().await;
        let groups: Vec<_> = self.delivery.groups.iter().map(|live| Arc::clone(&live)).collect();
        let unsaved: Vec<_> = groups.iter().map(|live| live.lock().unsaved_progress()).collect();
        let time_ms = self.clock.wall_ms();
        let event = |(_, progress): &(_, Progress)| Event::Progress(Progress { time_ms, ..progress.clone() });
        let events: Vec<_> = unsaved.iter().flatten().map(event).collect();
        if !events.is_empty() {
            self.record(|_| Ok(events)).await?;
            groups.iter().zip(unsaved).for_each(|(live, saved)| live.lock().note_saved(saved));
        }
        self.delivery.groups.retain(|_, live| !live.lock().current(self).is_idle());
        Ok(())
    }

    pub(crate) async fn run_group_upkeep(self: Arc<Self>) {
        let (mut absent_since, mut was_failing) = (HashMap::new(), false);
        for round in (0..SAVES_PER_SWEEP).cycle().take_while(|_| self.store.failure().is_none()) {
            tokio::time::sleep(SAVE_INTERVAL).await;
            let mut outcome = self.save_progress().await;
            if round == 0 && self.is_master {
                outcome = outcome.and(self.forget_absent_instances(&mut absent_since).await);
            }
            if let (Err(error), false) = (&outcome, was_failing) {
                tracing::warn!("consumers' progress is not being saved: {error}");
            }
            was_failing = outcome.is_err();
        }
    }

    async fn forget_absent_instances(&self, absent_since: &mut HashMap<String, SteadyMs>) -> Result<()> {
        let _membership = self.delivery.membership.lock().await;
        let (groups, now) = (self.state().catalog.groups.clone(), self.clock.steady());
        let absent = groups
            .keys()
            .filter(|name| GroupName(name).is_unnamed_instance() && !self.delivery.has_members(name));
        *absent_since =
            absent.map(|name| (name.clone(), absent_since.get(name).copied().unwrap_or(now))).collect();
        let expired = absent_since.iter().filter(|(_, since)| now.0 - since.0 >= UNNAMED_INSTANCE_GRACE_MS);
        let deletions: Vec<_> = expired.map(|(name, _)| Event::GroupDeleted(name.clone())).collect();
        if deletions.is_empty() { Ok(()) } else { self.record(|_| Ok(deletions)).await }
    }
}
