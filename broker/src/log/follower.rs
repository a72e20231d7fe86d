//! What a follower keeps beside its log, because it cannot write there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::model::event::Event;
use crate::model::state::State;

#[derive(Default)]
pub(crate) struct FollowerState {
    /// The log's state, plus what consumers have done on this slave since its master went away.
    overlay: Mutex<Option<Arc<State>>>,
    /// This slave takes consumers, because its master is away.
    stands_in: AtomicBool,
    /// Why this follower is not replicating.
    problem: Mutex<Option<String>>,
}

impl FollowerState {
    pub(crate) fn stands_in(&self) -> bool {
        self.stands_in.load(Ordering::SeqCst)
    }

    /// Returns whether the value has changed.
    pub(crate) fn set_stands_in(&self, stands_in: bool) -> bool {
        self.stands_in.swap(stands_in, Ordering::SeqCst) != stands_in
    }

    pub(crate) fn overlay(&self) -> Option<Arc<State>> {
        self.overlay.lock().clone()
    }

    /// Begins the overlay as a copy of the log's state, unless there is an overlay already.
    pub(crate) fn begin_overlay(&self, logged: Arc<State>) {
        self.overlay.lock().get_or_insert(logged);
    }

    pub(crate) fn end_overlay(&self) {
        *self.overlay.lock() = None;
    }

    /// Applies to the overlay the events that `decide` draws from it.
    pub(crate) fn change_overlay(
        &self,
        decide: impl FnOnce(&State) -> Result<Vec<Event>>,
    ) -> Result<()> {
        let mut overlay = self.overlay.lock();
        let Some(state) = overlay.as_mut() else {
            return Err(Error::TryAgain("this slave's master is back".into()));
        };
        let state = Arc::make_mut(state);
        for event in decide(state)? {
            state.apply_unlogged(event);
        }
        Ok(())
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// A problem is logged when it first appears.
    pub(crate) fn set_problem(&self, problem: Option<String>) {
        let earlier = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        if let Some(problem) = problem
            && earlier.as_ref() != Some(&problem)
        {
            tracing::warn!("{problem}");
        }
    }
}
