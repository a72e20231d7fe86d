//! Deciding half messages, and asking producers about the ones that stay undecided.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dashmap::DashMap;
use mrmq_proto::v1::TransactionCheck;
use mrmq_proto::{MessageView, names};
use mrmq_store::{Position, Replica};
use mrmq_transport::access::{Principal, Resource, Right};
use tokio::sync::mpsc;

use super::publisher::require_sender;
use crate::clock::Clock;
use crate::clock::SteadyMs;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::limits::{MAX_SESSIONS, PAGE_MESSAGES};
use crate::log;
use crate::log::Log;
use crate::model::event::{Envelope, Event, HalfChecked, HalfDecided};
use crate::model::state::{Half, State};

const SCAN_INTERVAL: Duration = Duration::from_millis(200);
/// Checks that may wait to be sent to one producer.
const CHECK_BACKLOG: usize = 4;
/// How long a round waits for a producer to make room before it gives up on that producer.
const CHECKER_TIMEOUT: Duration = Duration::from_millis(50);

/// One check in this many goes to a producer that only sends to the topic, although a sender is connected.
const CHECKS_PER_TOPIC_ONLY_CHECK: usize = 4;

/// How likely a producer is to know about its group's transactions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CheckerKind {
    /// It has asked to be checked, or has sent a half message.
    Sender,
    /// It only sends to the same topic, and may never answer.
    TopicOnly,
}

/// The rounds of checks made on a full disk, which the log does not count.
#[derive(Default)]
struct UncountedChecks {
    made: u32,
    next: SteadyMs,
}

type Checker = mpsc::Sender<TransactionCheck>;

/// The connected producers that answer checks, by producer group.
#[derive(Default)]
pub(crate) struct Checkers(DashMap<String, Vec<(Checker, CheckerKind, Principal)>>);

impl Checkers {
    pub(crate) fn join(
        &self,
        producer_group: String,
        kind: CheckerKind,
        by: Principal,
    ) -> Result<mpsc::Receiver<TransactionCheck>> {
        names::check_producer_group(&producer_group)?;
        self.0.retain(|_, checkers| {
            checkers.retain(|(checker, ..)| !checker.is_closed());
            !checkers.is_empty()
        });
        if self.0.iter().map(|checkers| checkers.len()).sum::<usize>() >= MAX_SESSIONS {
            return Err(Error::Limit(format!(
                "{MAX_SESSIONS} transactional producers are connected already; close some"
            )));
        }
        let (checker, checks) = mpsc::channel(CHECK_BACKLOG);
        self.0
            .entry(producer_group)
            .or_default()
            .push((checker, kind, by));
        Ok(checks)
    }

    /// Successive checks of one transaction go to different producers, in case one cannot tell.
    fn pick(&self, half: &Half, uncounted_checks: u32, stalled: &[Checker]) -> Option<Checker> {
        let checkers = self.0.get(&half.producer_group)?;
        let is_ready = |checker: &Checker| {
            !checker.is_closed() && !stalled.iter().any(|s| s.same_channel(checker))
        };
        let mut ready: Vec<_> = checkers
            .iter()
            .filter(|(checker, _, by)| {
                is_ready(checker) && by.may(Right::Send, Resource::Topic(&half.topic))
            })
            .collect();
        let check = half.checks as usize + uncounted_checks as usize;
        let mut turn = check;
        if ready.windows(2).any(|pair| pair[0].1 != pair[1].1) {
            // Each kind counts its own turns, so that none of it is always stepped over.
            let topic_only_turns = check / CHECKS_PER_TOPIC_ONLY_CHECK;
            let (wanted, own_turn) = match (check + 1).is_multiple_of(CHECKS_PER_TOPIC_ONLY_CHECK) {
                true => (CheckerKind::TopicOnly, topic_only_turns),
                false => (CheckerKind::Sender, check - topic_only_turns),
            };
            ready.retain(|(_, kind, _)| *kind == wanted);
            turn = own_turn;
        }
        let turn = (half.store_time_ms as usize).wrapping_add(turn);
        Some(ready[turn.checked_rem(ready.len())?].0.clone())
    }
}

/// Decides half messages, and checks back with producers.
pub(crate) struct TransactionCoordinator {
    config: Arc<Config>,
    clock: Clock,
    log: Arc<Log>,
    pub checkers: Checkers,
}

impl TransactionCoordinator {
    pub(crate) fn new(config: Arc<Config>, clock: Clock, log: Arc<Log>) -> Self {
        Self {
            config,
            clock,
            log,
            checkers: Checkers::default(),
        }
    }

    /// The first decision wins, because it is made on the writer.
    pub(crate) async fn end_transaction(
        self: &Arc<Self>,
        by: &Principal,
        handle: &str,
        commit: bool,
    ) -> Result<()> {
        let (store_time_ms, position) = self.log.parse_handle(handle)?;
        let decision = HalfDecided {
            position: position.0,
            store_time_ms,
            committed: commit,
        };
        self.log.require_master()?;
        let topic = undecided(&self.log.store.state(), decision)?.map(|half| half.topic.clone());
        topic
            .iter()
            .try_for_each(|topic| require_sender(by, topic))?;
        let must_publish = topic.is_some() && commit;
        let envelope = if must_publish {
            Some(
                self.log
                    .read(move |log| Envelope::read_held(log, position))
                    .await?,
            )
        } else {
            None
        };
        let coordinator = Arc::clone(self);
        // Even a repeat goes through the writer, because the slave may not hold the first decision yet.
        self.log
            .write(
                envelope
                    .as_ref()
                    .map_or(0, |envelope| envelope.message.len()),
                move |writer| {
                    coordinator.log.require_replicated_write(writer)?;
                    let Some(queue) = undecided(writer.state(), decision)?.map(|half| half.queue)
                    else {
                        return Ok(());
                    };
                    envelope.iter().try_for_each(|_| writer.require_room())?;
                    let now_ms = log::store_time_ms(&coordinator.clock, writer)?;
                    Ok(writer.append(now_ms, |unit, _| {
                        Event::HalfDecided(decision).log(unit);
                        envelope
                            .iter()
                            .for_each(|envelope| _ = envelope.publish(unit, queue));
                    })?)
                },
            )
            .await
    }

    pub(crate) async fn run_transaction_checks(self: Arc<Self>) {
        let mut uncounted = UncountedChecks::default();
        while self.log.store.failure().is_none() {
            tokio::time::sleep(SCAN_INTERVAL).await;
            if let Err(error) = self.check_transactions(&mut uncounted).await {
                tracing::warn!("transaction checks are held up: {error}");
            }
        }
    }

    /// No check counts while its answer could be refused. With the slave away none is made. On a full disk they are
    /// made and not counted, in one round for each interval, because a rollback still works and may be what makes room.
    async fn check_transactions(&self, uncounted: &mut UncountedChecks) -> Result<()> {
        let (undecided, now) = (
            self.log.store.state().transactions.undecided.clone(),
            self.clock.steady(),
        );
        let next_check = self
            .clock
            .steady_after(self.config.transaction_check_interval.as_millis() as u64);
        let is_uncounted = self.log.shortage.cause().is_some();
        if matches!(self.log.store.replica(), Replica::Away(_))
            || is_uncounted && now < uncounted.next
        {
            return Ok(());
        }
        let uncounted_checks = if is_uncounted { uncounted.made } else { 0 };
        let is_due = |half: &Half| {
            half.next_check <= now && half.checks < self.config.max_transaction_checks
        };
        let (mut checked, mut stalled) = (Vec::new(), Vec::new());
        for (&position, half) in undecided.iter().filter(|(_, half)| is_due(half)) {
            // With no producer to reach, the check is not made and does not count.
            let Some(checker) = self.checkers.pick(half, uncounted_checks, &stalled) else {
                continue;
            };
            let Ok(Ok(slot)) =
                tokio::time::timeout(CHECKER_TIMEOUT, checker.clone().reserve_owned()).await
            else {
                stalled.push(checker);
                continue;
            };
            match read_half(&self.log, position).await {
                Ok(message) => {
                    let handle = self.log.handle(half.store_time_ms, position);
                    slot.send(TransactionCheck {
                        handle,
                        topic: half.topic.clone(),
                        message,
                        check: half.checks + 1,
                    });
                }
                Err(error) => tracing::error!("a half message cannot be checked: {error}"),
            }
            if is_uncounted {
                *uncounted = UncountedChecks {
                    made: uncounted_checks.wrapping_add(1),
                    next: next_check,
                };
                continue;
            }
            if half.checks + 1 == self.config.max_transaction_checks {
                tracing::warn!(
                    half.producer_group,
                    "last check of a transaction; see `mrmq transaction list`"
                );
            }
            checked.push(Event::HalfChecked(HalfChecked {
                position: position.0,
                next_check_steady_ms: next_check.0,
            }));
            if checked.len() == PAGE_MESSAGES {
                break;
            }
        }
        if checked.is_empty() {
            Ok(())
        } else {
            self.log.write_events(|_| Ok(checked)).await
        }
    }
}

/// The half message at `position`, with its body expanded.
pub(crate) async fn read_half(log: &Log, position: Position) -> Result<Bytes> {
    log.read(move |log| {
        Ok(MessageView::expand(
            Envelope::read_held(log, position)?.message,
        )?)
    })
    .await
}

/// The half message that `decision` is about, or `None` if it has been decided that way already.
fn undecided(state: &State, decision: HalfDecided) -> Result<Option<&Half>> {
    let position = Position(decision.position);
    // The time tells a handle from one for the same position in a tail that a power cut took.
    if let Some(half) = state
        .transactions
        .undecided
        .get(&position)
        .filter(|half| half.store_time_ms == decision.store_time_ms)
    {
        return Ok(Some(half));
    }
    match state
        .transactions
        .decided
        .get(&position)
        .filter(|first| first.store_time_ms == decision.store_time_ms)
    {
        Some(first) if first.committed == decision.committed => Ok(None),
        Some(first) => {
            let outcome = if first.committed {
                "committed"
            } else {
                "rolled back"
            };
            Err(Error::Conflict(format!(
                "that transaction has already been {outcome}, and the first decision stands"
            )))
        }
        None => Err(Error::NotFound(
            "there is no such transaction: it was decided long ago, or its topic was deleted"
                .into(),
        )),
    }
}
