//! The `Messaging` service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use mrmq_proto::limits::REMEMBERED_FRAMES;
use mrmq_proto::v1::messaging_server::Messaging;
use mrmq_proto::v1::{self, Decision, SendFrame, SendReply, send_request};
use mrmq_proto::{Invalid, require};
use mrmq_transport::access::Principal;
use mrmq_transport::server::Peer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::audit::Operator;
use super::{Replies, Reply, Service, given, reply};
use crate::core::Core;
use crate::error::{Error, Result};
use crate::publish::{Delay, Publish, Publisher, Publishing};
use crate::state::FrameId;
use crate::transactions::Stake;

/// What one stream may have waiting for the disk, so that it cannot fill the queue that all producers share.
const STREAM_BYTES: usize = 8 << 20;

impl Service {
    fn publisher<T>(&self, request: &Request<T>) -> Publisher {
        Publisher::new(Arc::clone(&self.0), Principal::of(request), Peer::address_of(request))
    }
}

/// A stream's requests, which end if it breaks, and fail if one of them cannot be decoded.
pub(super) fn decoded<T: Send + 'static>(requests: Streaming<T>) -> BoxStream<'static, Result<T>> {
    let is_malformed = |status: &Status| {
        status.code() == Code::OutOfRange
            || status.code() == Code::Internal && std::error::Error::source(status).is_none()
    };
    let decoded = requests.scan((), move |(), request| {
        std::future::ready(match request {
            Ok(request) => Some(Ok(request)),
            Err(status) if is_malformed(&status) => Some(Err(Invalid(format!(
                "the request is malformed ({}); encode it as mrmq.v1 says",
                status.message()
            ))
            .into())),
            Err(_) => None,
        })
    });
    decoded.boxed()
}

impl From<v1::SendRequest> for Publish {
    fn from(request: v1::SendRequest) -> Self {
        let v1::SendRequest { topic, messages, queue, layout, delay, transaction_group } = request;
        let delay = delay.map(|delay| match delay {
            send_request::Delay::DelayLevel(level) => Delay::Level(level),
            send_request::Delay::DelayMs(ms) => Delay::For(Duration::from_millis(ms)),
            send_request::Delay::DeliverAtMs(time_ms) => Delay::UntilMs(time_ms),
        });
        Self {
            topic,
            messages,
            queue,
            layout,
            delay,
            transaction_group: given(transaction_group),
            first_check: None,
        }
    }
}

async fn publish_frame(publisher: &Publisher, frame: SendFrame) -> Result<Publishing> {
    let SendFrame { producer_id, sequence, sends } = frame;
    let producer =
        producer_id[..].try_into().map_err(|_| Invalid("the producer id must be 16 bytes".into()))?;
    require!(sequence > 0, "frames are numbered from 1");
    publisher
        .publish_frame(FrameId { producer, sequence }, sends.into_iter().map(Publish::from).collect())
        .await
}

/// Hands frames to the writer as they come, without waiting for their replies.
async fn read_frames(
    publisher: Publisher,
    frames: Streaming<SendFrame>,
    pending: mpsc::Sender<(u64, Result<Publishing>, OwnedSemaphorePermit)>,
) {
    let (mut frames, room) = (decoded(frames), Arc::new(Semaphore::new(STREAM_BYTES)));
    while let Some(frame) = frames.next().await {
        let Ok(slot) = pending.reserve().await else { return };
        let messages = frame.iter().flat_map(|frame| &frame.sends).flat_map(|send| &send.messages);
        let bytes = messages.map(|message| message.len()).sum::<usize>().min(STREAM_BYTES);
        let Ok(room) = Arc::clone(&room).acquire_many_owned(bytes as u32).await else { return };
        let sequence = frame.as_ref().map_or(0, |frame| frame.sequence);
        let publishing = async { publish_frame(&publisher, frame?).await }.await;
        let is_last = publishing.is_err();
        slot.send((sequence, publishing, room));
        if is_last {
            return;
        }
    }
}

async fn reply_to_frame(
    core: &Core,
    sequence: u64,
    publishing: Result<Publishing>,
) -> Result<SendReply, Status> {
    match async { publishing?.results(core).await }.await {
        Ok(results) => Ok(SendReply { sequence, results, interruption: None }),
        Err(error) if error.outcome_is_unknown() || matches!(error, Error::Invalid(_)) => Err(error.into()),
        Err(error) => {
            let layout = if let Error::Layout { held, .. } = &error { Some((**held).clone()) } else { None };
            Ok(SendReply {
                sequence,
                results: Vec::new(),
                interruption: Some(v1::Interruption { refusal: Some(error.into()), layout }),
            })
        }
    }
}

#[tonic::async_trait]
impl Messaging for Service {
    async fn send(&self, request: Request<v1::SendRequest>) -> Reply<v1::SendResult> {
        reply(self.publisher(&request).publish(request.into_inner().into()).await)
    }

    type SendStreamStream = Replies<SendReply>;

    async fn send_stream(&self, request: Request<Streaming<SendFrame>>) -> Reply<Self::SendStreamStream> {
        if self.0.stop.is_cancelled() {
            return Err(Error::stopping().into());
        }
        let publisher = self.publisher(&request);
        let (pending, in_order) = mpsc::channel(REMEMBERED_FRAMES);
        self.0.spawn_until_stop(read_frames(publisher, request.into_inner(), pending));
        let replies = stream::unfold(Some((Arc::clone(&self.0), in_order)), async |open| {
            let (core, mut in_order) = open?;
            let (sequence, publishing, _room) = in_order.recv().await?;
            let reply = reply_to_frame(&core, sequence, publishing).await;
            let goes_on = reply.as_ref().is_ok_and(|reply| reply.interruption.is_none());
            Some((reply, goes_on.then_some((core, in_order))))
        });
        Ok(Response::new(replies.fuse().boxed()))
    }

    async fn cancel_delayed(
        &self,
        request: Request<v1::CancelDelayedRequest>,
    ) -> Reply<v1::CancelDelayedResponse> {
        reply(
            self.0
                .cancel_delayed(&Principal::of(&request), &request.get_ref().handle)
                .await
                .map(|()| v1::CancelDelayedResponse {}),
        )
    }

    async fn end_transaction(
        &self,
        request: Request<v1::EndTransactionRequest>,
    ) -> Reply<v1::EndTransactionResponse> {
        let by = Operator::of(&request);
        let request = request.get_ref();
        require!(
            request.decision() != Decision::Unspecified,
            "the decision is missing; use COMMIT or ROLLBACK"
        );
        let commit = request.decision() == Decision::Commit;
        self.0.end_transaction(&by.principal, &request.handle, commit).await?;
        if request.by_operator {
            let done = if commit { "committed" } else { "rolled back" };
            by.log(format_args!("{done} the transaction {:?}", request.handle));
        }
        reply(Ok(v1::EndTransactionResponse {}))
    }

    type WatchTransactionsStream = Replies<v1::TransactionCheck>;

    async fn watch_transactions(
        &self,
        request: Request<v1::WatchTransactionsRequest>,
    ) -> Reply<Self::WatchTransactionsStream> {
        self.0.require_master()?;
        let by = Principal::of(&request);
        let checks = ReceiverStream::new(self.0.checkers.join(
            request.into_inner().producer_group,
            Stake::Sender,
            by,
        )?);
        Ok(Response::new(checks.map(Ok).take_until(self.0.stop.clone().cancelled_owned()).boxed()))
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Reply<v1::ReceiveResponse> {
        reply(self.receive_messages(request).await)
    }

    async fn settle(&self, request: Request<v1::SettleRequest>) -> Reply<v1::SettleResponse> {
        reply(self.settle_message(request).await)
    }

    type ConsumeStream = Replies<v1::ConsumeResponse>;

    async fn consume(&self, request: Request<Streaming<v1::ConsumeRequest>>) -> Reply<Self::ConsumeStream> {
        self.open_consume_stream(request)
    }
}
