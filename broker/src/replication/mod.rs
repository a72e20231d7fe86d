//! Keeping the brokers of one broker group on one log.
//!
//! A broker that is not the master runs `seek`: it asks the others for their logs' `history`, and then follows the
//! master, takes over, or serves consumers as a `stand_in`. The master's side is `lead`. Both ends of the stream
//! between them are in `link`, and they are the same when a master restores itself from its slave.

mod forwarding;
mod history;
mod lead;
mod link;
mod promotion;
mod seek;
mod stand_in;

use std::sync::atomic::{AtomicBool, Ordering};

use mrmq_proto::v1::{Epoch, ExpectedSlave, LogSummary, Role};
use parking_lot::Mutex;

use crate::core::Core;
use crate::error::Result;

#[derive(Default)]
pub(crate) struct Replication {
    pub stand_in: stand_in::StandIn,
    slaves: Mutex<lead::Slaves>,
    /// Held while a pairing is on its way to the log, so that an older one cannot follow it there.
    pairing_changes: tokio::sync::Mutex<()>,
    promotions: promotion::Promotions,
    /// What its last survey found it to be: a slave, or restoring if it is to be the master.
    surveyed_role: Mutex<Option<Role>>,
    /// It has copied from a master, and since that ended it has always been able to ask a name server about it.
    has_followed: AtomicBool,
    /// The last that a name server said of the master is that it acknowledged messages with no slave.
    master_went_without_slave: AtomicBool,
    /// Those of the log that it last copied from. A headless log does not say its own.
    source_epochs: Mutex<Vec<Epoch>>,
    /// It has said that the log overrides its settings.
    has_told_role: AtomicBool,
    problem: Mutex<Option<String>>,
}

impl Replication {
    pub(crate) fn follower_role(&self) -> Role {
        self.surveyed_role.lock().unwrap_or(Role::Slave)
    }

    /// On a slave: whether it can rule out that its master has gone on without it.
    pub(crate) fn is_informed(&self) -> bool {
        self.has_followed.load(Ordering::Relaxed) && !self.master_went_without_slave.load(Ordering::Relaxed)
    }

    pub(crate) fn expected_slaves(&self) -> Vec<ExpectedSlave> {
        self.slaves.lock().expected()
    }

    pub(crate) fn goes_without_slave(&self) -> bool {
        self.slaves.lock().go_without()
    }

    pub(crate) fn has_surveyed(&self) -> bool {
        self.surveyed_role.lock().is_some()
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// Logs it if it is new.
    fn set_problem(&self, problem: Option<String>) {
        let earlier = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        if let Some(problem) = problem.filter(|problem| earlier.as_ref() != Some(problem)) {
            tracing::warn!("{problem}");
        }
    }
}

impl Core {
    /// On a slave: notes what the name servers say of its master, or last knew of it.
    pub(crate) fn note_masters_listing(&self) {
        let known = self.peers().into_iter().chain(self.absent_peers());
        let masters: Vec<_> = known.filter(|peer| peer.role() == Role::Master).collect();
        let Some(term) = masters.iter().map(|master| master.term).max() else { return };
        let went_without = masters.iter().any(|master| master.term == term && master.goes_without_slave);
        self.replication.master_went_without_slave.store(went_without, Ordering::Relaxed);
    }

    pub(crate) async fn log_summary(&self) -> Result<LogSummary> {
        let (state, end) = match self.is_master {
            // Only the end moves on a master, and a job could have to wait for a slave.
            true => (self.store.state(), self.store.written_end()),
            false => {
                self.store
                    .submit(0, |writer| (writer.state().clone().into(), writer.end()))
                    .await?
                    .wait()
                    .await?
            }
        };
        let (lineage, log) = (&state.lineage, self.store.reader());
        let (first_segment, headless) =
            (log.segments().into_iter().next().unwrap_or_default(), log.is_awaiting_snapshot());
        let copied = || {
            self.replication
                .source_epochs
                .lock()
                .iter()
                .filter(|epoch| epoch.start < end.0)
                .copied()
                .collect()
        };
        Ok(LogSummary {
            broker: Some(self.info()),
            store_id: self.store.id().to_string(),
            start: first_segment.start.0,
            first_segment_bytes: first_segment.end - first_segment.start,
            headless,
            epochs: if headless { copied() } else { lineage.epochs.clone() },
            end: end.0,
            has_messages: log.has_messages()
                || state.timers.len() > 0
                || !state.transactions.undecided.is_empty(),
            master_id: lineage.started.broker_id,
            confirming_slave: lineage.pairing.slave_id.filter(|_| lineage.pairing.waits_for_slave()),
            confirming_since: lineage.pairing.since,
            confirmed: lineage.replicated.0,
            partial: self.store.is_partial(),
        })
    }
}
