//! How a producer's or a consumer's background task is told to stop, and says how that went.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::{Error, Result};

/// Longer than any process lives, and short enough to add to an `Instant`.
pub(crate) const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Default)]
pub(crate) struct Lifecycle {
    /// When the task must have stopped. `None` until it is asked to.
    deadline: watch::Sender<Option<Instant>>,
    /// `None` until the task has ended.
    outcome: watch::Sender<Option<Result<()>>>,
    /// The producer's or consumer's own `shutdown` has returned the outcome, so the client's need not.
    is_reported: AtomicBool,
}

/// A client's producers, or its consumers.
#[derive(Default)]
pub(crate) struct Lifecycles(Mutex<Tracked>);

#[derive(Default)]
struct Tracked {
    running: Vec<Arc<Lifecycle>>,
    /// What those that have ended left undone, which their own `shutdown` did not report.
    unreported: Option<Error>,
}

impl Tracked {
    fn forget_ended(&mut self) {
        let ended = self
            .running
            .extract_if(.., |lifecycle| lifecycle.outcome.borrow().is_some());
        let unreported = ended.filter(|lifecycle| !lifecycle.is_reported.load(Ordering::Relaxed));
        let errors = unreported.filter_map(|lifecycle| lifecycle.outcome.borrow().clone()?.err());
        self.unreported = self
            .unreported
            .take()
            .into_iter()
            .chain(errors)
            .reduce(Error::merge);
    }
}

impl Lifecycles {
    pub(crate) fn add(&self) -> Arc<Lifecycle> {
        let lifecycle = Arc::default();
        let mut tracked = self.0.lock();
        tracked.forget_ended();
        tracked.running.push(Arc::clone(&lifecycle));
        lifecycle
    }

    /// Stops them all, and merges their errors. The call can be cancelled or repeated, and every caller gets
    /// the whole report.
    pub(crate) async fn stop(&self, timeout: Duration) -> Result<()> {
        let (running, earlier) = {
            let mut tracked = self.0.lock();
            tracked.forget_ended();
            (tracked.running.clone(), tracked.unreported.clone())
        };
        let outcomes = join_all(
            running
                .iter()
                .map(|lifecycle| lifecycle.end_within(timeout)),
        )
        .await;
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .chain(earlier)
            .reduce(Error::merge)
            .map_or(Ok(()), Err)
    }
}

impl Lifecycle {
    /// Runs the task whose end is this lifecycle's.
    pub(crate) fn spawn(self: &Arc<Self>, work: impl Future<Output = Result<()>> + Send + 'static) {
        /// Reports an outcome even if the task is dropped with its runtime.
        struct Reporter(Arc<Lifecycle>, Result<()>);
        impl Drop for Reporter {
            fn drop(&mut self) {
                self.0.outcome.send_replace(Some(self.1.clone()));
            }
        }
        let reporter = Reporter(Arc::clone(self), Err(Error::closed("client's runtime")));
        tokio::spawn(async move {
            let mut reporter = reporter;
            reporter.1 = work.await;
            drop(reporter);
        });
    }

    /// Tells the task to stop, and does not wait for it. A task that is stopping already keeps its deadline.
    pub(crate) fn ask_to_stop(&self, timeout: Duration) {
        self.deadline.send_modify(|deadline| {
            deadline.get_or_insert(deadline_after(timeout));
        });
    }

    /// Tells the task to stop, and waits for its outcome. Of several deadlines, the earliest counts.
    async fn end_within(&self, timeout: Duration) -> Result<()> {
        let asked = deadline_after(timeout);
        self.deadline
            .send_modify(|deadline| *deadline = Some(deadline.unwrap_or(asked).min(asked)));
        wait_for_some(&self.outcome).await
    }

    pub(crate) async fn stop(&self, timeout: Duration) -> Result<()> {
        let outcome = self.end_within(timeout).await;
        self.is_reported.store(true, Ordering::Relaxed);
        outcome
    }

    pub(crate) async fn stop_asked(&self) {
        wait_for_some(&self.deadline).await;
    }

    /// Waits for the deadline, which may be brought forward meanwhile.
    pub(crate) async fn time_up(&self) {
        let mut changes = self.deadline.subscribe();
        loop {
            let deadline = wait_for_some(&self.deadline).await;
            let changed = timeout_at(deadline, changes.changed()).await;
            if changed.is_err() {
                return;
            }
        }
    }

    pub(crate) fn is_time_up(&self) -> bool {
        self.deadline
            .borrow()
            .is_some_and(|deadline| deadline <= Instant::now())
    }
}

fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(FOREVER)
}

async fn wait_for_some<T: Clone>(value: &watch::Sender<Option<T>>) -> T {
    let mut changes = value.subscribe();
    loop {
        if let Some(value) = changes.borrow_and_update().clone() {
            return value;
        }
        // The wait cannot fail while the sender is borrowed.
        _ = changes.changed().await;
    }
}
