//! How a producer's or a consumer's background task is told to stop, and says how that went.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::{Error, Result};

/// Longer than any process lives, and short enough to add to an `Instant`.
pub(crate) const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Default)]
pub(crate) struct Lifecycle {
    deadline: watch::Sender<Option<Instant>>,
    outcome: watch::Sender<Option<Result<()>>>,
    /// Someone has asked for the outcome.
    is_reported: AtomicBool,
}

/// A client's producers, or its consumers.
#[derive(Default)]
pub(crate) struct Children(Mutex<Family>);

#[derive(Default)]
struct Family {
    running: Vec<Arc<Lifecycle>>,
    /// What those that have ended left undone, with nobody to tell.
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

    pub(crate) async fn stop(&self, timeout: Duration) -> Result<()> {
        let mut family = std::mem::take(&mut *self.0.lock());
        family.forget_ended();
        let outcomes = join_all(family.running.iter().map(|child| child.stop(timeout))).await;
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .chain(family.unreported)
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

    /// The first deadline that is asked for stands.
    pub(crate) fn ask_to_stop(&self, timeout: Duration) {
        self.deadline
            .send_modify(|deadline| _ = deadline.get_or_insert(Instant::now() + timeout.min(FOREVER)));
    }

    pub(crate) async fn stop(&self, timeout: Duration) -> Result<()> {
        self.ask_to_stop(timeout);
        self.is_reported.store(true, Ordering::Relaxed);
        wait_for_some(&self.outcome).await
    }

    /// Waits to be asked to stop, and returns the deadline for that.
    pub(crate) async fn stop_asked(&self) -> Instant {
        wait_for_some(&self.deadline).await
    }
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
