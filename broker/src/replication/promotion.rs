//! An operator makes a broker the master of its group.

use std::sync::Arc;
use std::time::Duration;

use mrmq_proto::v1::{PromoteRequest, StepDownRequest};
use mrmq_transport::describe;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::history::{History, Plan};
use super::seek::Survey;
use crate::cluster::PEER_TIMEOUT;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::Pairing;
use crate::run::Next;

/// How long a live master has to step down and come back as a source of its log.
const STEP_DOWN_PATIENCE: Duration = Duration::from_secs(6);

type Promotion = (PromoteRequest, oneshot::Sender<Result<u64>>);

/// Promotions go to the task that follows the master, since that must stop first.
pub(super) struct Promotions {
    asked: mpsc::Sender<Promotion>,
    pub requests: Mutex<mpsc::Receiver<Promotion>>,
}

impl Default for Promotions {
    fn default() -> Self {
        let (asked, requests) = mpsc::channel(1);
        Self { asked, requests: requests.into() }
    }
}

impl Core {
    /// Returns the term at which this broker is, or is about to be, the master.
    pub(crate) async fn promote(&self, request: PromoteRequest) -> Result<u64> {
        if self.is_master {
            if !request.alone {
                return Err(Error::Conflict(format!(
                    "broker {} is already the master of {}",
                    self.config.id(),
                    self.config.name
                )));
            }
            return self.run_alone().await.map(|()| self.store.state().lineage.term());
        }
        let (reply, outcome) = oneshot::channel();
        self.replication
            .promotions
            .asked
            .try_send((request, reply))
            .map_err(|_| Error::Conflict("a promotion is under way".into()))?;
        tokio::select! {
            biased;
            outcome = outcome => outcome.map_err(|_| Error::stopping())?,
            () = self.closed.cancelled() => Err(Error::stopping()),
        }
    }

    pub(super) async fn take_over(
        self: &Arc<Self>,
        PromoteRequest { alone, force }: PromoteRequest,
    ) -> Result<u64> {
        let survey = match self.gather_log().await {
            Err(Error::Conflict(_)) if force => self.survey().await?,
            gathered => gathered?,
        };
        if survey.mine.headless {
            return Err(Error::Conflict(
                "this broker has too little of its group's log to make anything of it".into(),
            ));
        }
        if let Some(doubt) = self.doubt(&survey).filter(|_| !force) {
            return Err(Error::Conflict(format!(
                "{doubt}; bring that broker back, or pass --force to go on without what it has"
            )));
        }
        let terms = survey
            .peers
            .iter()
            .chain([&survey.mine])
            .map(History::term)
            .chain(self.peers().into_iter().map(|listed| listed.term));
        let (term, sync, progress) = (
            terms.max().unwrap_or(0).saturating_add(1),
            self.replicates_synchronously(),
            self.stand_down().await?,
        );
        let core = Arc::clone(self);
        let mut pairing = Pairing { sync, alone: sync && alone, ..Pairing::default() };
        if !alone {
            let lineage = Arc::clone(&self.store.state().lineage);
            pairing.expected = lineage.pairing.expected.clone();
            if !lineage.epochs.is_empty() {
                pairing.expect(lineage.started.broker_id, lineage.started.address.clone());
            }
            pairing.expected.retain(|slave| slave.id != self.config.id());
        }
        // The store is flushed when it closes, before anything is written at the new term.
        self.store.submit(0, move |writer| core.begin_epoch(writer, term, pairing)).await?.wait().await??;
        self.restart(Next::Lead { progress, expects_slave: false });
        Ok(term)
    }

    /// Copies whatever the others have and this broker lacks. A live master steps down first, so that it loses nothing.
    async fn gather_log(&self) -> Result<Survey> {
        let (mut survey, deadline) = (self.survey().await?, Instant::now() + STEP_DOWN_PATIENCE);
        if let Some(master) = survey.master().cloned() {
            if survey.mine.plan(&master) != Plan::Copy {
                return Err(Error::Conflict(
                    "the master is up, and this broker is not following it; see `mrmq cluster status`".into(),
                ));
            }
            let mut client = self.connect(master.address())?.replica();
            let stepped_down = timeout(PEER_TIMEOUT, client.step_down(StepDownRequest {})).await;
            stepped_down
                .map_err(|_| Error::Conflict("the master is up, and does not answer".into()))?
                .map_err(|status| Error::Conflict(describe(&status)))?;
            while !survey.peers.iter().any(|peer| peer.id() == master.id() && !peer.is_master()) {
                if Instant::now() >= deadline {
                    return Err(Error::Conflict("the master has not handed over its log; try again".into()));
                }
                sleep(Duration::from_millis(20)).await;
                survey = self.survey().await?;
            }
        }
        while let Some(better) = survey.better() {
            if survey.mine.plan(better) != Plan::Copy {
                return Err(Error::Conflict(format!(
                    "broker {} has a newer log; promote that one, or pass --force",
                    better.id()
                )));
            }
            self.follow(better, survey.mine.clone()).await?;
            survey = self.survey().await?;
        }
        Ok(survey)
    }

    /// Why a broker that has not answered may hold acknowledged messages that this one does not. This broker has
    /// already copied all that the brokers which did answer have.
    fn doubt(&self, survey: &Survey) -> Option<&'static str> {
        let lineage = Arc::clone(&self.store.state().lineage);
        let pairing = &lineage.pairing;
        let has_answered = |id: u32| survey.related().any(|peer| peer.id() == id);
        if lineage.epochs.is_empty() {
            return Some("this broker has nothing of its group's log, and another may");
        }
        if survey.mine.partial {
            return Some("this broker has not finished copying its group's log");
        }
        let has_paired_slave_answered = pairing.slave_id.is_some_and(has_answered);
        if lineage.started.broker_id == self.config.id() {
            let may_lack = !has_paired_slave_answered && self.may_lack_acknowledged();
            return may_lack.then_some("this master may have lost what its slave holds");
        }
        if has_answered(lineage.started.broker_id) {
            return None;
        }
        // The master is away, so it depends on how that ended.
        if lineage.has_stopped && self.replication.is_informed() {
            return None;
        }
        if !pairing.sync {
            return Some("the master did not wait for its slave, so this one may lack acknowledged messages");
        }
        let is_paired_slave = pairing.slave_id == Some(self.config.id());
        if pairing.alone || !is_paired_slave && !has_paired_slave_answered {
            return Some("the master did not wait for this slave, which may lack acknowledged messages");
        }
        let may_have_run_alone = is_paired_slave && !self.replication.is_informed();
        may_have_run_alone
            .then_some("the master may have run --alone while this slave was stopped or cut off")
    }
}
