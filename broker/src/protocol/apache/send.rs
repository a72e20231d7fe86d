//! Sending messages, ending transactions and recalling delayed messages. A client may call any
//! broker, so a call is forwarded to the master that it concerns.

use std::time::Duration;

use mrmq_proto::Handle;
use mrmq_proto::apache::messaging_service_client::MessagingServiceClient;
use mrmq_proto::apache::{self as wire, Code, SendResultEntry, TransactionResolution};
use mrmq_proto::limits::MAX_SENDS_PER_FRAME;
use mrmq_transport::access::{Resource, Right};
use mrmq_transport::{Connection, describe};
use tonic::metadata::MetadataValue;
use tonic::{Request, Response};

use super::checks::SentTopic;
use super::message::{Bodies, Incoming};
use super::status::{
    Outcome, ensure, not_found_as, outcome_of, overall, refusal, status_of, with_code,
};
use super::{Adapter, Caller, FORWARDED_HEADER};
use crate::api;

/// Shorter than the 3 s that Apache's SDKs allow a call.
const FORWARD_TIMEOUT: Duration = Duration::from_millis(2500);

fn message_id(message: &wire::Message) -> String {
    let system = message.system_properties.as_ref();
    system
        .map(|system| system.message_id.clone())
        .unwrap_or_default()
}

/// Apache's protocol calls an order key a message group.
fn has_order_key(message: &wire::Message) -> bool {
    let system = message.system_properties.as_ref();
    system.is_some_and(|system| !system.message_group().is_empty())
}

fn result_entry(
    caller: &Caller,
    message_id: String,
    outcome: Outcome<SendResultEntry>,
) -> SendResultEntry {
    let outcome = outcome.map_err(|status| match status.code() {
        // Apache's Rust SDK panics on this code.
        Code::MessageBodyEmpty if caller.is_rust => refusal(Code::BadRequest, status.message),
        _ => status,
    });
    SendResultEntry {
        status: status_of(&outcome),
        message_id,
        ..outcome.unwrap_or_default()
    }
}

impl Adapter {
    pub(super) async fn send(
        &self,
        caller: &Caller,
        messages: Vec<wire::Message>,
    ) -> wire::SendMessageResponse {
        let is_one_topic = messages.windows(2).all(|pair| {
            caller.name_of(&pair[0].topic).full() == caller.name_of(&pair[1].topic).full()
        });
        if !is_one_topic || !(1..=MAX_SENDS_PER_FRAME).contains(&messages.len()) {
            let status = refusal(
                Code::MessageCorrupted,
                format_args!("a request needs 1 to {MAX_SENDS_PER_FRAME} messages of one topic"),
            );
            return wire::SendMessageResponse {
                status: Some(status),
                entries: Vec::new(),
            };
        }
        let message_ids: Vec<_> = messages.iter().map(message_id).collect();
        let bodies = Bodies::new(self.api.config().max_body_bytes);
        let outcomes = api::send_batch(messages, has_order_key, |message| {
            self.send_one(caller, message, &bodies)
        })
        .await;
        let entries: Vec<_> = message_ids
            .into_iter()
            .zip(outcomes)
            .map(|(id, outcome)| result_entry(caller, id, outcome))
            .collect();
        wire::SendMessageResponse {
            status: overall(entries.iter().map(|entry| &entry.status)),
            entries,
        }
    }

    /// Stores one message, or forwards it to the master that must store it.
    async fn send_one(
        &self,
        caller: &Caller,
        message: wire::Message,
        bodies: &Bodies,
    ) -> Outcome<SendResultEntry> {
        let api = &self.api;
        let topic = caller.name_of(&message.topic);
        self.check_topic_is_not_left_behind(caller, &topic).await?;
        caller
            .principal
            .require(Right::Send, Resource::Topic(topic.full()))
            .map_err(with_code(Code::Unauthorized))?;
        let Incoming {
            publish,
            order_key,
            born_host,
        } = Incoming::check(topic.full(), &message, bodies, api.now_ms())?;
        let is_transaction = publish.transaction_group.is_some();
        if is_transaction && let Some(given) = &message.topic {
            self.producers
                .note_topic(&caller.client_id, SentTopic::new(&topic, given));
        }
        if let Some(owner) = api
            .owner_of_send(&caller.principal, &publish.topic, order_key.as_deref())
            .await?
        {
            let message = wire::Message {
                topic: Some(topic.to_resolved_resource()),
                ..message
            };
            let request = wire::SendMessageRequest {
                messages: vec![message],
            };
            let mut answer = self
                .forward(caller, &owner, request, async |mut client, request| {
                    client.send_message(request).await
                })
                .await?;
            return outcome_of(answer.status).map(|()| answer.entries.pop().unwrap_or_default());
        }
        let born_host = if born_host.is_empty() {
            caller.address.clone()
        } else {
            born_host
        };
        let sender = api::Caller {
            principal: caller.principal.clone(),
            address: born_host,
        };
        let result = api.send(&sender, publish).await?;
        let (transaction_id, recall_handle) = if is_transaction {
            (result.handle, String::new())
        } else {
            (String::new(), result.handle)
        };
        Ok(SendResultEntry {
            offset: result.offset.unwrap_or(0) as i64,
            transaction_id,
            recall_handle,
            ..Default::default()
        })
    }

    /// Repeats a client's call on the master of the broker group `owner`, and returns its answer.
    async fn forward<T, R, F>(
        &self,
        caller: &Caller,
        owner: &str,
        message: T,
        call: impl FnOnce(MessagingServiceClient<Connection>, Request<T>) -> F,
    ) -> Outcome<R>
    where
        F: Future<Output = Result<Response<R>, tonic::Status>>,
    {
        let unreachable = |why: &dyn std::fmt::Display| {
            refusal(
                Code::InternalServerError,
                format_args!("that is for the master of {owner}, and {why}"),
            )
        };
        // A call that has been passed on once goes no further.
        let master = if caller.is_forwarded {
            None
        } else {
            self.api.connection_to_master(owner)?
        };
        let master = master.ok_or_else(|| unreachable(&"it is down"))?;
        // The call carries the client's credentials, so the other broker checks the client's
        // rights.
        let mut request =
            Request::from_parts(caller.credentials.clone(), Default::default(), message);
        request
            .metadata_mut()
            .insert(FORWARDED_HEADER, MetadataValue::from_static("1"));
        let answer = tokio::time::timeout(
            FORWARD_TIMEOUT,
            call(MessagingServiceClient::new(master), request),
        )
        .await;
        Ok(answer
            .map_err(|_| unreachable(&"it does not answer"))?
            .map_err(|status| unreachable(&describe(&status)))?
            .into_inner())
    }

    pub(super) async fn end(
        &self,
        caller: &Caller,
        request: wire::EndTransactionRequest,
    ) -> Outcome<()> {
        let owner = request
            .transaction_id
            .parse::<Handle>()
            .map_err(with_code(Code::InvalidTransactionId))?
            .broker;
        match request.resolution() {
            TransactionResolution::Unspecified => Ok(()),
            _ if !self.api.is_master_of(&owner) => outcome_of(
                self.forward(caller, &owner, request, async |mut client, request| {
                    client.end_transaction(request).await
                })
                .await?
                .status,
            ),
            resolution => {
                let ended = self
                    .api
                    .end_transaction(
                        &caller.principal,
                        &request.transaction_id,
                        resolution == TransactionResolution::Commit,
                    )
                    .await;
                ended.map_err(not_found_as(Code::InvalidTransactionId))
            }
        }
    }

    /// Cancels a delayed message, and returns its id.
    pub(super) async fn recall(
        &self,
        caller: &Caller,
        request: wire::RecallMessageRequest,
    ) -> Outcome<String> {
        let topic = caller.name_of(&request.topic);
        let handle = &request.recall_handle;
        ensure(
            !topic.full().is_empty(),
            Code::IllegalTopic,
            "the topic is missing",
        )?;
        let owner = handle
            .parse::<Handle>()
            .map_err(with_code(Code::BadRequest))?
            .broker;
        if !self.api.is_master_of(&owner) {
            let request = wire::RecallMessageRequest {
                topic: Some(topic.to_resolved_resource()),
                ..request
            };
            let answer = self
                .forward(caller, &owner, request, async |mut client, request| {
                    client.recall_message(request).await
                })
                .await?;
            return outcome_of(answer.status).map(|()| answer.message_id);
        }
        let id = self
            .api
            .delayed_id(&caller.principal, handle, topic.full())
            .await
            .map_err(not_found_as(Code::BadRequest))?;
        self.api
            .cancel_delayed(&caller.principal, handle)
            .await
            .map(|()| id)
            .map_err(not_found_as(Code::BadRequest))
    }
}
