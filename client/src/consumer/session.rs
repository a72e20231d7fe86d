//! A consumer's stream to one broker group, made again whenever it breaks.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, Stream, StreamExt};
use mrmq_proto::v1::{ConsumeRequest, ConsumeResponse, GetStatusRequest, Role};
use mrmq_transport::Backoff;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::Shared;
use super::inbox::Mailbox;
use super::roster::{Roster, Stage, Standing};
use crate::routes::Broker;
use crate::{Error, ErrorKind, Result};

/// How often a session shows that it is awake, and reports the handlers that have started and not ended.
const TICK: Duration = Duration::from_millis(250);
const JOIN_TIMEOUT: Duration = Duration::from_secs(3);
const MASTER_PROBE_INTERVAL: Duration = Duration::from_secs(4);
/// The pause before asking again for a subscription that was refused after it had once been granted.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);

/// Consumes from a broker group's master, or from whichever of its slaves serves while that is away.
pub(super) async fn stay_joined(shared: Arc<Shared>, name: String) {
    let (mut backoff, mut last_kind, mut has_just_failed) = (Backoff::default(), None, None);
    loop {
        let mut group = shared.cluster.table.borrow().groups.get(&name).cloned().unwrap_or_default();
        // One that has just fallen silent would only keep the consumer waiting.
        group.sort_by_key(|broker| has_just_failed == Some(broker.info.id));
        let mut outcome = Err(Error::unavailable(format!("{name} is down")));
        for (tried, broker) in group.iter().enumerate() {
            let (attempt, has_joined) = attend(&shared, broker).await;
            if has_joined
                || tried == 0
                || attempt.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unavailable)
            {
                outcome = attempt;
            }
            has_just_failed = has_joined.then_some(broker.info.id);
            if has_joined {
                backoff.reset();
                break;
            }
        }
        let has_left = outcome.is_ok() || shared.roster.borrow().stage == Stage::Leaving;
        let kind = outcome.as_ref().err().map(Error::kind);
        let is_news = std::mem::replace(&mut last_kind, kind) != kind || backoff.is_fresh();
        if let Some(error) = outcome.as_ref().err().filter(|_| is_news && shared.has_started()) {
            tracing::warn!(group = shared.join.group, "not consuming from {name}, and trying again: {error}");
        }
        let standing = Standing { answers: BTreeMap::new(), failure: outcome.err(), has_left };
        shared.roster.send_modify(|roster| _ = roster.standings.insert(name.clone(), standing));
        if has_left {
            return;
        }
        sleep(backoff.next_pause()).await;
    }
}

/// Runs one session. Also returns whether the broker took the member in.
async fn attend(shared: &Shared, broker: &Broker) -> (Result<()>, bool) {
    let (name, (requests, outbound)) = (&broker.info.name, mpsc::unbounded_channel());
    let (asked, unanswered, ask_again_at, has_joined, is_leaving) = Default::default();
    let mut session = Session {
        shared,
        broker: name,
        mailbox: shared.inbox.open(name),
        requests,
        asked,
        unanswered,
        ask_again_at,
        has_joined,
        is_leaving,
    };
    let outcome = tokio::select! {
        outcome = session.run(broker, outbound) => outcome,
        () = shared.cluster.superseded(broker) => Err(Error::unavailable(format!("{name} has moved"))),
        () = master_is_back(shared, broker) => Err(Error::unavailable(format!("the master of {name} is back"))),
    };
    (outcome, session.has_joined)
}

/// A slave sends its members back itself, after telling the master what they have done. This is for when the
/// consumer can reach the master and the slave cannot.
async fn master_is_back(shared: &Shared, serving: &Broker) {
    loop {
        sleep(MASTER_PROBE_INTERVAL).await;
        let master = shared
            .cluster
            .table
            .borrow()
            .master(&serving.info.name)
            .filter(|master| master.info.id != serving.info.id)
            .cloned();
        if let Some(master) = master
            && let Ok(status) = master.answer(master.connection.admin().get_status(GetStatusRequest {})).await
            && status.broker.is_some_and(|broker| broker.role() == Role::Master)
        {
            return sleep(MASTER_PROBE_INTERVAL).await;
        }
    }
}

struct Session<'a> {
    shared: &'a Shared,
    broker: &'a str,
    mailbox: Mailbox,
    /// Only changes of subscription go here, each after the last has been answered.
    requests: mpsc::UnboundedSender<ConsumeRequest>,
    /// The serial of what was last asked for on each topic.
    asked: BTreeMap<String, u64>,
    /// The serials that have no answer yet, in order.
    unanswered: VecDeque<u64>,
    ask_again_at: Option<Instant>,
    has_joined: bool,
    is_leaving: bool,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.mailbox.end();
    }
}

impl Session<'_> {
    /// Succeeds once the member has left, with its progress stored.
    async fn run(
        &mut self,
        broker: &Broker,
        outbound: mpsc::UnboundedReceiver<ConsumeRequest>,
    ) -> Result<()> {
        let (name, mut client) = (self.broker, broker.connection.messaging());
        let broken = |status: Status| Error::from_status(name, &status);
        let first = ConsumeRequest {
            join: Some(self.shared.join.clone()),
            credit: Some(self.shared.credit),
            ..Default::default()
        };
        let requests = stream::iter([first])
            .chain(stream::select(UnboundedReceiverStream::new(outbound), reports(self.mailbox.clone())));
        let joining = async {
            let mut responses = client.consume(requests).await?.into_inner();
            Ok((responses.message().await?.unwrap_or_default(), responses))
        };
        let joined = timeout(JOIN_TIMEOUT, joining)
            .await
            .unwrap_or_else(|_| Err(Status::unavailable("it does not answer")));
        let (mut first_response, mut responses) = joined.map_err(broken)?;
        self.mailbox.receive(&mut first_response);
        self.has_joined = true;
        self.shared
            .roster
            .send_modify(|roster| _ = roster.standings.insert(name.into(), Standing::default()));
        // What was finished since the last session goes first, so that it is not leased again.
        drop(self.requests.send(ConsumeRequest {
            reports: self.mailbox.take_reports().unwrap_or_default(),
            ..Default::default()
        }));

        let mut roster = self.shared.roster.subscribe();
        roster.mark_changed();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let response = tokio::select! {
                response = responses.message() => Some(response.map_err(broken)?),
                _ = roster.changed() => {
                    self.follow(&roster.borrow_and_update());
                    None
                }
                now = ticks.tick() => {
                    self.mailbox.bell.notify_one();
                    if self.ask_again_at.take_if(|at| *at <= now).is_some() {
                        self.follow(&roster.borrow());
                    }
                    None
                }
            };
            if !self.mailbox.stay_awake() {
                return Err(Error::unavailable(
                    "this process was frozen for so long that its queues may have moved",
                ));
            }
            match response {
                Some(Some(response)) => self.on_response(response),
                Some(None) if self.is_leaving => return Ok(()),
                Some(None) => return Err(broken(Status::unavailable("it has closed the stream"))),
                None => {}
            }
        }
    }

    /// Asks the broker for whatever it lacks of what the consumer wants.
    fn follow(&mut self, roster: &Roster) {
        let mut request = ConsumeRequest::default();
        if roster.stage == Stage::Leaving && !std::mem::replace(&mut self.is_leaving, true) {
            request = ConsumeRequest {
                reports: self.mailbox.take_reports().unwrap_or_default(),
                leave: true,
                ..request
            };
        } else if self.unanswered.is_empty() && !self.is_leaving {
            let is_running = roster.stage == Stage::Running;
            let unwanted =
                self.asked.extract_if(.., |topic, _| !is_running || !roster.wanted.contains_key(topic));
            request.unsubscribe = unwanted.map(|(topic, _)| topic).collect();
            for (topic, wanted) in roster.wanted.iter().filter(|_| is_running) {
                let was_refused = || {
                    roster
                        .standings
                        .get(self.broker)
                        .and_then(|standing| standing.answers.get(topic))
                        .is_some_and(|(_, answer)| answer.is_err())
                };
                if self.asked.insert(topic.clone(), wanted.serial) != Some(wanted.serial)
                    || self.ask_again_at.is_none() && was_refused()
                {
                    request.subscribe.push(wanted.subscription.clone());
                    self.unanswered.push_back(wanted.serial);
                }
            }
        }
        if request != ConsumeRequest::default() {
            // If the stream has broken, its other half will say why.
            drop(self.requests.send(request));
        }
    }

    fn on_response(&mut self, mut response: ConsumeResponse) {
        self.mailbox.receive(&mut response);
        let group = &self.shared.join.group;
        for warning in response.warnings {
            tracing::warn!(group, broker = self.broker, "{warning}");
        }
        for answer in response.subscribed {
            if let Some(refusal) = &answer.refusal {
                self.ask_again_at = Some(Instant::now() + REFUSAL_PAUSE);
                if self.shared.has_started() {
                    tracing::warn!(
                        group,
                        broker = self.broker,
                        "not consuming {}: {}",
                        answer.topic,
                        refusal.reason
                    );
                }
            }
            let serial = self.unanswered.pop_front().unwrap_or_default();
            self.shared.roster.send_modify(|roster| roster.note_answer(self.broker, serial, answer));
        }
    }
}

/// Takes reports only as fast as the connection takes them, so that they gather into ranges meanwhile.
fn reports(mailbox: Mailbox) -> impl Stream<Item = ConsumeRequest> {
    stream::unfold(mailbox, async |mailbox| {
        loop {
            mailbox.bell.notified().await;
            let reports = mailbox.take_reports()?;
            if !reports.is_empty() {
                return Some((ConsumeRequest { reports, ..Default::default() }, mailbox));
            }
        }
    })
}
