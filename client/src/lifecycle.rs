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
    deadline: watch::Sender<Option<Instant>>,
    outcome: watch::Sender<Option<Result<()>>>,
    /// Its own `shutdown` has returned the outcome.
    is_reported: AtomicBool,
}

/// A client's producers, or its consumers.
#[derive(Default)]
pub(crate) struct Children(Mutex<Family>);

#[derive(Default)]
struct Family {
    running: Vec<Arc<Lifecycle>>,
    /// What those that have ended left undone, which their own `shutdown` did not report.
    unreported: Option<Error>,
}

impl Family {
    fn forget_ended(&mut self) {
        let ended = self.running.extract_if(.., |child| child.outcome.borrow().is_some());
        let unreported = ended.filter(|child| !child.is_reported.load(Ordering::Relaxed));
        let errors = unreported.filter_map(|child| child.outcome.borrow().clone()?.err());
        self.unreported = self.unreported.take().into_iter().chain(errors).reduce(Error::merge);
    }
}

impl Children {
    pub(crate) fn add(&self) -> Arc<Lifecycle> {
        let (mut family, child) = (self.0.lock(), Arc::default());
        family.forget_ended();
        family.running.push(Arc::clone(&child));
        child
    }

    /// It can be cancelled or repeated, and every caller gets the whole report.
    pub(crate) async fn stop(&self, timeout: Duration) -> Result<()> {
        let (running, earlier) = {
            let mut family = self.0.lock();
            family.forget_ended();
            (family.running.clone(), family.unreported.clone())
        };
        let outcomes = join_all(running.iter().map(|child| child.end_within(timeout))).await;
        outcomes.into_iter().filter_map(Result::err).chain(earlier).reduce(Error::merge).map_or(Ok(()), Err)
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

    /// Without waiting. It changes nothing if the task is stopping already.
    pub(crate) fn ask_to_stop(&self, timeout: Duration) {
        self.deadline.send_modify(|deadline| _ = deadline.get_or_insert(deadline_after(timeout)));
    }

    /// Of several deadlines, the earliest stands.
    async fn end_within(&self, timeout: Duration) -> Result<()> {
        let asked = deadline_after(timeout);
        self.deadline.send_modify(|deadline| *deadline = Some(deadline.unwrap_or(asked).min(asked)));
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
        while timeout_at(wait_for_some(&self.deadline).await, changes.changed()).await.is_ok() {}
    }

    pub(crate) fn is_time_up(&self) -> bool {
        self.deadline.borrow().is_some_and(|deadline| deadline <= Instant::now())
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
        // It cannot fail while the sender is borrowed.
        drop(changes.changed().await);
    }
}
