//! What a broker does while it is not the master: find the one that is, or find that it should be.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use mrmq_proto::Invalid;
use mrmq_proto::v1::{DescribeLogRequest, LogSummary, Role as Listed};
use mrmq_store::Position;
use tokio::time::{Instant, sleep};

use super::history::{History, Plan};
use crate::cluster::answer_of;
use crate::config::Role;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::run::Next;

const ROUND_PAUSE: Duration = Duration::from_millis(100);
/// How long a master that can do without its slave's answer waits for it.
const SLAVE_PATIENCE: Duration = Duration::from_secs(3);

/// This broker's log, and those of the others that answered.
pub(super) struct Survey {
    pub mine: LogSummary,
    pub peers: Vec<LogSummary>,
}

impl Survey {
    pub(super) fn master(&self) -> Option<&LogSummary> {
        self.peers.iter().filter(|peer| peer.is_master()).max_by_key(|peer| peer.term())
    }

    /// The logs that are, or could become, the same as this one.
    pub(super) fn related(&self) -> impl Iterator<Item = &LogSummary> {
        self.peers.iter().filter(|peer| self.mine.plan(peer) != Plan::Refuse)
    }

    /// A log that has something which this one should have.
    pub(super) fn better(&self) -> Option<&LogSummary> {
        let is_better = |peer: &&LogSummary| match self.mine.plan(peer) {
            Plan::Copy => peer.end > self.mine.end,
            plan => matches!(plan, Plan::SetAside(_) | Plan::Adopt),
        };
        self.peers.iter().filter(is_better).max_by_key(|peer| (peer.term(), peer.end))
    }
}

fn unrelated(other: &LogSummary) -> Error {
    Error::Conflict(format!(
        "this broker and the one at {} both have messages, in unrelated stores; give one an empty --data-dir, \
         or another --name",
        other.address()
    ))
}

impl Core {
    /// `hold_off` is how long this broker will not become the master, unless it is promoted.
    pub(crate) async fn seek_master(self: Arc<Self>, hold_off: Duration) {
        let (mut leads_from, patient_until) = (Instant::now() + hold_off, Instant::now() + SLAVE_PATIENCE);
        let mut promotions = self.replication.promotions.requests.lock().await;
        loop {
            let round = async {
                if let Err(error) = self.seek_once(&mut leads_from, patient_until).await {
                    self.replication.set_problem(Some(format!("not replicating: {error}")));
                }
                sleep(ROUND_PAUSE).await;
            };
            // A promotion first closes the link to the old master.
            let promotion = tokio::select! {
                () = round => None,
                promotion = promotions.recv() => promotion,
            };
            if let Some((request, reply)) = promotion {
                drop(reply.send(self.take_over(request).await));
            }
        }
    }

    pub(super) async fn survey(&self) -> Result<Survey> {
        let lineage = Arc::clone(&self.store.state().lineage);
        // The addresses in the log serve when no name server does.
        let remembered = [lineage.started.address.clone(), lineage.pairing.slave_address.clone()];
        let mut addresses: BTreeSet<_> =
            self.peers().into_iter().map(|peer| peer.address).chain(remembered).collect();
        addresses.remove(&self.address);
        let ask = async |address: String| {
            let mut client = self.connect(&address).ok()?.replica();
            let peer = answer_of(client.describe_log(DescribeLogRequest {})).await?;
            let is_peer = peer
                .broker
                .as_ref()
                .is_some_and(|broker| broker.name == self.config.name && broker.id != self.config.id());
            is_peer.then_some(peer)
        };
        let peers = join_all(addresses.into_iter().map(ask)).await.into_iter().flatten().collect();
        Ok(Survey { mine: self.log_summary().await?, peers })
    }

    async fn seek_once(&self, leads_from: &mut Instant, patient_until: Instant) -> Result<()> {
        let survey = self.survey().await?;
        let should_lead = survey.master().is_none() && self.is_designated(&survey);
        let role = if should_lead { Listed::Restoring } else { Listed::Slave };
        if self.replication.surveyed_role.lock().replace(role).unwrap_or(Listed::Slave) != role {
            self.signals.announce_broker();
        }
        if let Some(master) = survey.master() {
            // Unless the master is about to give way, in which case it must not find a stand-in gone.
            if !matches!(survey.mine.plan(master), Plan::Keep | Plan::Refuse) {
                self.hand_back(master).await?;
            }
            if self.config.role() != Role::Slave
                && !self.replication.has_told_role.swap(true, Ordering::Relaxed)
            {
                tracing::info!(
                    "broker {} is the master at term {}, so this one is its slave, whatever brokerRole says",
                    master.id(),
                    master.term()
                );
            }
            return self.catch_up_with(master, &survey.mine).await;
        }
        if !self.cluster.has_nameserver() {
            // This broker may be the one that is cut off, and would not hear of it if the master went on alone.
            self.replication.has_followed.store(false, Ordering::Relaxed);
        }
        if !should_lead {
            self.set_standing_in(self.should_stand_in(&survey));
            if let Some(stranger) = survey.peers.iter().find(|peer| survey.mine.plan(peer) == Plan::Refuse) {
                return Err(unrelated(stranger));
            }
            return Err(Error::TryAgain(format!("the master of {} is away", self.config.name)));
        }
        if let Some(better) = survey.better() {
            *leads_from = Instant::now();
            return self.catch_up_with(better, &survey.mine).await;
        }
        let slave_id = self.store.state().lineage.pairing.slave_id;
        let has_answered = survey.peers.iter().any(|peer| slave_id.is_none_or(|id| id == peer.id()));
        // An empty store that went ahead would be a second store, which could never be joined with its slave's.
        let has_lost_its_log =
            survey.mine.epochs.is_empty() && !(self.peers().is_empty() && self.absent_peers().is_empty());
        if survey.mine.headless || !has_answered && (has_lost_its_log || self.may_lack_acknowledged()) {
            return Err(Error::TryAgain(
                "this master may lack acknowledged messages, and waits for its slave; if that is gone for good, \
                 run `mrmq cluster promote --force --alone`"
                    .into(),
            ));
        }
        if Instant::now() >= *leads_from && (has_answered || Instant::now() >= patient_until) {
            self.restart(Next::Lead { progress: self.stand_down().await?, expects_slave: has_answered });
        }
        Ok(())
    }

    /// One slave serves consumers, and only from a log whose messages are all confirmed.
    fn should_stand_in(&self, Survey { mine, peers }: &Survey) -> bool {
        let is_ahead_in_line = |peer: &LogSummary| {
            let is_slave = peer.broker.as_ref().is_some_and(|broker| broker.role() == Listed::Slave);
            is_slave && !peer.partial && peer.id() < mine.id() && mine.plan(peer) != Plan::Refuse
        };
        let is_chosen = match mine.confirming_slave {
            Some(id) => id == mine.id(),
            None => !peers.iter().any(is_ahead_in_line),
        };
        let listed_terms = self.peers().into_iter().map(|listed| listed.term);
        let is_outdated = listed_terms.chain(peers.iter().map(History::term)).any(|term| term > mine.term());
        is_chosen && !is_outdated && !mine.partial && !mine.epochs.is_empty()
    }

    /// The newest log that can be seen says who the master is. Until there has been a promotion, the settings do.
    fn is_designated(&self, survey: &Survey) -> bool {
        let newest = survey
            .related()
            .fold(&survey.mine, |newest, peer| if peer.term() > newest.term() { peer } else { newest });
        let is_outdated = self.peers().iter().any(|listed| listed.term > newest.term());
        !is_outdated
            && if newest.term() == 0 {
                self.config.role() != Role::Slave
            } else {
                newest.master_id == self.config.id()
            }
    }

    pub(super) fn may_lack_acknowledged(&self) -> bool {
        let lineage = &self.store.state().lineage;
        self.store.is_partial()
            || self.replicates_synchronously() && !lineage.pairing.alone && !lineage.is_whole()
    }

    /// Takes one step towards holding what `source` does.
    pub(super) async fn catch_up_with(&self, source: &LogSummary, mine: &LogSummary) -> Result<()> {
        match mine.plan(source) {
            // A master that finds its follower's log should stand gives way.
            Plan::Copy | Plan::Keep => return self.follow(source, mine.clone()).await,
            Plan::SetAside(fork) => self.restart(Next::SetAside(fork)),
            Plan::Adopt => {
                let store_id = source
                    .store_id
                    .parse()
                    .map_err(|_| Invalid("the other broker's store id is malformed".into()))?;
                let start = Position(source.start);
                self.restart(Next::Adopt {
                    store_id,
                    first_segment: start..start + source.first_segment_bytes,
                });
            }
            Plan::Refuse => {
                return Err(unrelated(source));
            }
        }
        Ok(())
    }
}
