//! Asking their producers about transactions. They have no producer groups, so any producer of the topic may be asked.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use mrmq_proto::apache::telemetry_command::Command;
use mrmq_proto::apache::{MessageType, RecoverOrphanedTransactionCommand, Resource, SystemProperties};
use mrmq_proto::names;
use mrmq_proto::v1::{TransactionCheck, WatchTransactionsRequest};
use mrmq_transport::Connection;
use mrmq_transport::access::{self, Principal, Right};
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;

use super::Adapter;
use super::message::outgoing;
use super::namespace::Name;
use super::telemetry::{Outbound, command};
use crate::cluster::Connections;
use crate::core::Core;
use crate::transactions::Stake;

/// How often a client that hears only from this broker has the other masters looked at anew.
const RELAY_PAUSE: Duration = Duration::from_secs(1);

/// A topic that a producer sends to.
pub(super) struct SentTopic {
    pub full_name: String,
    /// The producer's own words for the topic, which a check repeats.
    given: Resource,
}

impl SentTopic {
    pub(super) fn new(name: &Name<'_>, given: &Resource) -> Self {
        Self { full_name: name.full().into(), given: given.clone() }
    }
}

impl Adapter {
    /// With `others`, it passes on the checks of every master.
    pub(super) async fn pass_checks_on(
        self,
        by: Principal,
        watched: SentTopic,
        stake: Stake,
        others: Option<Arc<Connections>>,
        outbound: Outbound,
    ) {
        let group = names::producers_of_topic(&watched.full_name);
        let own = self.core.checkers.join(group.clone(), stake, by.clone()).map(ReceiverStream::new);
        let request = WatchTransactionsRequest { producer_group: group };
        let watch_others = move |others: Arc<_>| {
            let (core, request) = (Arc::clone(&self.core), request.clone());
            stream::repeat_with(move || watch_other_masters(Arc::clone(&core), &others, &request)).flatten()
        };
        let mut checks =
            stream::select(stream::iter(own).flatten(), stream::iter(others).flat_map(watch_others));
        while let Some(TransactionCheck { handle, topic, message, .. }) = checks.next().await {
            // The other masters have judged this broker's rights, not the client's.
            if !by.may(Right::Send, access::Resource::Topic(&topic)) {
                continue;
            }
            let known =
                SystemProperties { message_type: MessageType::Transaction.into(), ..Default::default() };
            let topic = if topic == watched.full_name {
                watched.given.clone()
            } else {
                Resource { name: topic, ..Default::default() }
            };
            if let Ok(message) = outgoing(Some(topic), &message, known) {
                let check =
                    RecoverOrphanedTransactionCommand { message: Some(message), transaction_id: handle };
                drop(outbound.send(Ok(command(Command::RecoverOrphanedTransactionCommand(check)))).await);
            }
        }
    }
}

fn other_masters(core: &Core) -> Vec<String> {
    core.masters()
        .into_iter()
        .map(|master| master.address)
        .filter(|address| *address != core.address)
        .collect()
}

/// Ends, after a pause, when the list of masters changes or any of them hangs up.
fn watch_other_masters(
    core: Arc<Core>,
    connections: &Connections,
    request: &WatchTransactionsRequest,
) -> BoxStream<'static, TransactionCheck> {
    let addresses = other_masters(&core);
    let watches = addresses.iter().filter_map(|address| connections.to(&core, address).ok());
    let checks = stream::select_all(watches.map(|connection| watch(connection, request.clone())));
    let has_changed = async move {
        while other_masters(&core) == addresses {
            sleep(RELAY_PAUSE).await;
        }
    };
    let pause = stream::once(async { sleep(RELAY_PAUSE).await }).filter_map(|()| ready(None));
    checks
        .chain(stream::pending())
        .scan((), |(), check| ready(check))
        .take_until(has_changed)
        .chain(pause)
        .boxed()
}

/// `None` marks its end.
fn watch(
    connection: Connection,
    request: WatchTransactionsRequest,
) -> BoxStream<'static, Option<TransactionCheck>> {
    let opened = async move {
        connection.messaging().watch_transactions(request).await.map(tonic::Response::into_inner)
    };
    let checks = stream::once(opened).flat_map(|checks| stream::iter(checks).flatten());
    checks.map(Result::ok).chain(stream::iter([None])).boxed()
}
