//! A slave that serves consumers while its master is away.
//!
//! It cannot write to the log, so the delivery engine's events are applied to a copy of the state instead. What
//! they added up to is forwarded when the master returns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mrmq_proto::v1::{LogSummary, SlaveProgress};
use mrmq_transport::describe;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use super::forwarding::progress_beyond;
use super::history::History;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::state::State;

/// How long running handlers have to finish before their members are sent back to the master.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
const FORWARD_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct StandIn {
    supposed: Mutex<Option<Arc<State>>>,
    takes_members: AtomicBool,
}

impl StandIn {
    pub(crate) fn takes_members(&self) -> bool {
        self.takes_members.load(Ordering::SeqCst)
    }

    pub(crate) fn supposed_state(&self) -> Option<Arc<State>> {
        self.supposed.lock().clone()
    }

    pub(crate) fn suppose(&self, decide: impl FnOnce(&State) -> Result<Vec<Event>>) -> Result<()> {
        let mut supposed = self.supposed.lock();
        let state = Arc::make_mut(
            supposed.as_mut().ok_or_else(|| Error::TryAgain("this slave's master is back".into()))?,
        );
        decide(state)?.into_iter().for_each(|event| state.suppose(event));
        Ok(())
    }
}

impl Core {
    pub(crate) fn require_serving(&self, orderly: bool) -> Result<()> {
        match self.replication.stand_in.takes_members() {
            true if orderly => Err(Error::TryAgain(format!(
                "an orderly group waits for the master of {}, which is away",
                self.config.name
            ))),
            true => Ok(()),
            false => self.require_master(),
        }
    }

    pub(super) fn set_standing_in(&self, is_standing_in: bool) {
        let stand_in = &self.replication.stand_in;
        if is_standing_in {
            stand_in.supposed.lock().get_or_insert_with(|| self.store.state());
            self.delivery.set_held(false);
        }
        if stand_in.takes_members.swap(is_standing_in, Ordering::SeqCst) != is_standing_in {
            self.signals.announce_broker();
        }
    }

    /// Stops leasing, and returns what has been done so far. The members stay, so that none goes to the master
    /// before this has.
    async fn drain(&self) -> Result<SlaveProgress> {
        let membership = self.delivery.membership.lock().await;
        self.set_standing_in(false);
        drop(membership);
        self.delivery.set_held(true);
        wait_briefly_while(|| self.delivery.has_leases()).await;
        self.save_progress().await?;
        let (logged, supposed) = (self.store.state(), self.state());
        Ok(SlaveProgress {
            epoch: supposed.lineage.started.epoch.id,
            subscriptions: progress_beyond(&logged.catalog, &supposed.catalog),
        })
    }

    /// Ends every session, and returns all that was done here.
    pub(super) async fn stand_down(&self) -> Result<SlaveProgress> {
        self.drain().await?;
        wait_briefly_while(|| self.delivery.disconnect_members()).await;
        self.drain().await
    }

    /// Sends this broker's consumers, and what they have done, to the master.
    pub(super) async fn hand_back(&self, master: &LogSummary) -> Result<()> {
        if self.replication.stand_in.supposed_state().is_none() {
            return Ok(());
        }
        let forward = async |progress: SlaveProgress| {
            if progress.subscriptions.is_empty() {
                return Ok(());
            }
            let mut client = self.connect(master.address())?.replica();
            match timeout(FORWARD_TIMEOUT, client.forward_progress(progress)).await {
                Ok(Ok(_)) => Ok(()),
                // Replication must not wait on what can never be taken. Those messages are delivered again.
                Ok(Err(status))
                    if matches!(
                        status.code(),
                        Code::InvalidArgument | Code::ResourceExhausted | Code::OutOfRange
                    ) =>
                {
                    tracing::warn!(
                        "the master has not taken all of the consumers' progress: {}",
                        describe(&status)
                    );
                    Ok(())
                }
                _ => Err(Error::TryAgain("the master has not taken the consumers' progress yet".into())),
            }
        };
        forward(self.drain().await?).await?;
        forward(self.stand_down().await?).await?;
        self.delivery.forget();
        *self.replication.stand_in.supposed.lock() = None;
        Ok(())
    }
}

async fn wait_briefly_while(is_waiting: impl Fn() -> bool) {
    let deadline = Instant::now() + DRAIN_PATIENCE;
    while is_waiting() && Instant::now() < deadline {
        sleep(Duration::from_millis(5)).await;
    }
}
