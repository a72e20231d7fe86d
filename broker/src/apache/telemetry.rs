//! A client's lasting stream: it is told its settings there, and a producer is asked about its transactions.
//! No other call depends on it, since several SDKs do not open it again when it breaks.

use std::collections::BTreeSet;
use std::time::Duration;

use dashmap::DashMap;
use futures_util::stream::{self, BoxStream, StreamExt};
use mrmq_proto::apache::retry_policy::Strategy;
use mrmq_proto::apache::settings::PubSub;
use mrmq_proto::apache::telemetry_command::Command;
use mrmq_proto::apache::{
    self as wire, Code, MessageType, Resource, RetryPolicy, Settings, SystemProperties, TelemetryCommand,
};
use mrmq_proto::names;
use mrmq_proto::v1::{TransactionCheck, WatchTransactionsRequest};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::message::outgoing;
use super::receive::{USUAL_WAIT, filter_of};
use super::status::{Outcome, status_of, with_code};
use super::{Adapter, Caller, name_of};
use crate::delivery::Policy;

/// A producer is asked about the transactions of this many topics.
const MAX_TOPICS: usize = 256;
const BATCH_MESSAGES: i32 = 32;
/// How often a client that hears only from this broker has the other masters looked at anew.
const RELAY_PAUSE: Duration = Duration::from_secs(1);

type Outbound = mpsc::Sender<Result<TelemetryCommand, Status>>;

/// The open streams, by client id. Each can be told of a topic that its settings did not name.
#[derive(Default)]
pub(super) struct Producers(DashMap<String, mpsc::Sender<String>>);

impl Producers {
    pub(super) fn note_topic(&self, client_id: &str, topic: &str) {
        // If there is no room, its next transaction says so again.
        self.0.get(client_id).into_iter().for_each(|stream| drop(stream.try_send(topic.into())));
    }
}

fn wire_duration(ms: u64) -> prost_types::Duration {
    prost_types::Duration { seconds: (ms / 1000) as i64, nanos: (ms % 1000) as i32 * 1_000_000 }
}

fn command(command: Command) -> TelemetryCommand {
    TelemetryCommand { status: status_of(&Ok(())), command: Some(command) }
}

impl Adapter {
    pub(super) fn converse(
        &self,
        caller: Caller,
        inbound: Streaming<TelemetryCommand>,
    ) -> BoxStream<'static, Result<TelemetryCommand, Status>> {
        let ((outbound, commands), adapter) = (mpsc::channel(1), self.clone());
        self.core.spawn_until_stop(async move {
            let (noted, topics) = mpsc::channel(8);
            adapter.producers.0.insert(caller.client_id.clone(), noted.clone());
            tokio::select! {
                Err(refusal) = adapter.answer(&caller, inbound, topics, &outbound) => drop(outbound.send(Err(Status::invalid_argument(refusal.message))).await),
                () = outbound.closed() => {}
            }
            adapter.producers.0.remove_if(&caller.client_id, |_, stream| stream.same_channel(&noted));
        });
        ReceiverStream::new(commands).boxed()
    }

    /// Ends only with the error for bad settings. A client that has no more to say may still be listening.
    async fn answer(
        &self,
        caller: &Caller,
        inbound: Streaming<TelemetryCommand>,
        mut noted: mpsc::Receiver<String>,
        outbound: &Outbound,
    ) -> Outcome<()> {
        let (mut inbound, mut watched, mut watchers) = (inbound.fuse(), BTreeSet::new(), JoinSet::new());
        loop {
            let topics = tokio::select! {
                Some(topic) = noted.recv() => vec![topic],
                Some(next) = inbound.next() => {
                    let Ok(TelemetryCommand { command: Some(Command::Settings(settings)), .. }) = next else { continue };
                    let settings = self.settings(settings)?;
                    let topics = match &settings.pub_sub {
                        Some(PubSub::Publishing(publishing)) => publishing.topics.iter().map(|topic| topic.name.clone()).collect(),
                        _ => Vec::new(),
                    };
                    drop(outbound.send(Ok(command(Command::Settings(settings)))).await);
                    topics
                }
            };
            for topic in topics {
                if watched.len() < MAX_TOPICS && watched.insert(topic.clone()) {
                    watchers.spawn(self.clone().pass_checks_on(
                        topic,
                        caller.stays_at_access_point,
                        outbound.clone(),
                    ));
                }
            }
        }
    }

    /// Fills in a client's own settings.
    fn settings(&self, mut settings: Settings) -> Outcome<Settings> {
        settings.metric = Some(wire::Metric { on: false });
        match &mut settings.pub_sub {
            Some(PubSub::Publishing(publishing)) => {
                publishing
                    .topics
                    .iter()
                    .try_for_each(|topic| names::check_topic(&topic.name))
                    .map_err(with_code(Code::IllegalTopic))?;
                (publishing.max_body_size, publishing.validate_message_type) =
                    (self.core.config.max_body_bytes as i32, true);
                let backoff = wire::ExponentialBackoff {
                    initial: Some(wire_duration(10)),
                    max: Some(wire_duration(1000)),
                    multiplier: 2.0,
                };
                settings.backoff_policy = Some(RetryPolicy {
                    max_attempts: 3,
                    strategy: Some(Strategy::ExponentialBackoff(backoff)),
                });
            }
            Some(PubSub::Subscription(subscription)) => {
                let name = name_of(&subscription.group);
                names::check_group(name).map_err(with_code(Code::IllegalConsumerGroup))?;
                for entry in &subscription.subscriptions {
                    names::check_readable_topic(name_of(&entry.topic))
                        .map_err(with_code(Code::IllegalTopic))?;
                    filter_of(entry.expression.as_ref())?;
                }
                let group = self
                    .core
                    .state()
                    .catalog
                    .groups
                    .get(name)
                    .map(|group| group.settings.clone())
                    .unwrap_or_default();
                (subscription.fifo, subscription.receive_batch_size) =
                    (Some(group.ordered()), Some(BATCH_MESSAGES));
                subscription.long_polling_timeout = Some(wire_duration(USUAL_WAIT.as_millis() as u64));
                let (attempts, waits_ms) =
                    Policy(group.retry.unwrap_or_default()).schedule_ms(&self.core.config);
                // Their clients cannot ask for a message to be hidden for longer.
                let next = waits_ms.into_iter().map(|ms| wire_duration(ms.min(12 * 3_600_000))).collect();
                let strategy = Some(Strategy::CustomizedBackoff(wire::CustomizedBackoff { next }));
                settings.backoff_policy =
                    Some(RetryPolicy { max_attempts: attempts.min(i32::MAX as u32) as i32, strategy });
            }
            None => {}
        }
        Ok(settings)
    }

    /// They have no producer groups: any producer of a topic is asked about its transactions.
    async fn pass_checks_on(self, topic: String, from_every_master: bool, outbound: Outbound) {
        let group = names::producers_of_topic(&topic);
        let own = self.core.checkers.join(group.clone()).map(ReceiverStream::new);
        let others = from_every_master.then(|| self.checks_of_other_masters(group));
        let mut checks =
            std::pin::pin!(stream::select(stream::iter(own).flatten(), stream::iter(others).flatten()));
        while let Some(TransactionCheck { handle, topic, message, .. }) = checks.next().await {
            let known =
                SystemProperties { message_type: MessageType::Transaction.into(), ..Default::default() };
            if let Ok(message) =
                outgoing(Some(Resource { name: topic, ..Default::default() }), &message, known)
            {
                let check = wire::RecoverOrphanedTransactionCommand {
                    message: Some(message),
                    transaction_id: handle,
                };
                drop(outbound.send(Ok(command(Command::RecoverOrphanedTransactionCommand(check)))).await);
            }
        }
    }

    /// Watches the masters that are up, until that list changes or any of them hangs up, and then again.
    fn checks_of_other_masters(&self, producer_group: String) -> BoxStream<'static, TransactionCheck> {
        let others = |core: &crate::core::Core| {
            core.masters()
                .into_iter()
                .map(|master| master.address)
                .filter(|address| *address != core.address)
                .collect::<Vec<_>>()
        };
        let rounds = stream::repeat((std::sync::Arc::clone(&self.core), producer_group)).flat_map(
            move |(core, producer_group)| {
                let addresses = others(&core);
                let watch = |address: &String| {
                    let (connection, request) = (
                        core.cluster.connection(address),
                        WatchTransactionsRequest { producer_group: producer_group.clone() },
                    );
                    let opened = async move {
                        connection
                            .ok()?
                            .messaging()
                            .watch_transactions(request)
                            .await
                            .ok()
                            .map(tonic::Response::into_inner)
                    };
                    let checks = stream::once(opened)
                        .flat_map(|checks| stream::iter(checks).flatten())
                        .map(Result::ok);
                    checks.chain(stream::iter([None])).boxed()
                };
                let checks = stream::select_all(addresses.iter().map(watch)).chain(stream::pending());
                let checks = checks.scan((), |(), check| std::future::ready(check));
                let has_changed = async move {
                    while others(&core) == addresses {
                        tokio::time::sleep(RELAY_PAUSE).await;
                    }
                };
                checks.take_until(has_changed).chain(
                    stream::once(tokio::time::sleep(RELAY_PAUSE)).filter_map(|()| std::future::ready(None)),
                )
            },
        );
        rounds.boxed()
    }
}
