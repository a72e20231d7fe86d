//! A producer's stream to one broker.
//!
//! When the stream breaks, the frames that had no reply are in doubt. The next stream opens with an empty
//! frame under a new number, which shuts the old stream out, and then asks after each of them by its old
//! number. Nothing new is sent until all are answered, so a resend can neither duplicate nor overtake.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use mrmq_proto::limits::{MAX_BATCH_MESSAGES, MAX_SENDS_PER_FRAME, REMEMBERED_FRAMES};
use mrmq_proto::v1::{LayoutVersion, SendReply, SendRequest, SendResult};
use mrmq_transport::Backoff;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::Queue;
use super::frame::{self, Frame, Request};
use super::ledger::{Ledger, Pending};
use super::message::Route;
use super::outcome::Stored;
use crate::Error;
use crate::routes::Broker;

const FRAME_BYTES: usize = 512 << 10;
/// The rest of what a broker remembers is left for the frames that open new streams.
const MAX_FRAMES_IN_FLIGHT: usize = REMEMBERED_FRAMES / 2;
/// With this many in flight, the next reply is near, so only a full frame is worth sending.
const FRAMES_BEFORE_GATHERING: usize = 4;

pub(super) enum LinkEvent {
    Opened,
    Reply(SendReply),
    Broken(Status),
}

/// A send whose queue is chosen.
pub(super) struct Placed {
    pub pending: Pending,
    pub queue: u32,
    pub layout: Option<LayoutVersion>,
}

/// One send within a frame.
struct Part {
    /// Which of the frame's requests has it, and how many messages are before it there.
    request: usize,
    messages_before: u64,
    waiter: Waiter,
}

enum Waiter {
    Pending(Pending),
    /// The send has failed, and may yet be retried by its caller.
    Fate(oneshot::Sender<Option<Stored>>),
    /// The send has moved to another broker.
    Gone,
}

/// A frame that has no reply yet.
struct Flight {
    sequence: u64,
    parts: Vec<Part>,
    sent_at: Instant,
    first_deadline: Instant,
    /// It was sent on an earlier stream.
    in_doubt: bool,
}

enum Stream {
    Closed {
        until: Instant,
    },
    Opening {
        frames: mpsc::UnboundedSender<Frame>,
        since: Instant,
    },
    /// The channel is bounded by [`MAX_FRAMES_IN_FLIGHT`].
    Open {
        frames: mpsc::UnboundedSender<Frame>,
    },
}

pub(super) struct Link {
    pub name: Arc<str>,
    /// `None` while its address is unknown.
    pub broker: Option<Arc<Broker>>,
    /// Why sends that can go elsewhere should.
    pub trouble: Option<Error>,
    /// The last dial was refused on this side, to keep the secret off the network, so no send waits for the next.
    pub is_barred: bool,
    producer_id: Bytes,
    unsent: VecDeque<Placed>,
    unsent_bytes: usize,
    in_flight: VecDeque<Flight>,
    last_sequence: u64,
    stream: Stream,
    backoff: Backoff,
}

impl Link {
    pub(super) fn new(name: Arc<str>, broker: Option<Arc<Broker>>) -> Self {
        Self {
            trouble: broker.is_none().then(|| Error::unavailable(format!("{name} is down"))),
            name,
            broker,
            is_barred: false,
            producer_id: uuid::Uuid::new_v4().into_bytes().to_vec().into(),
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            in_flight: VecDeque::new(),
            last_sequence: 0,
            stream: Stream::Closed { until: Instant::now() },
            backoff: Backoff::default(),
        }
    }

    pub(super) fn push(&mut self, placed: Placed) {
        self.unsent_bytes += placed.pending.outgoing.size_bytes;
        self.unsent.push_back(placed);
    }

    fn pop_if(&mut self, is_wanted: impl FnOnce(&mut Placed) -> bool) -> Option<Placed> {
        self.unsent
            .pop_front_if(is_wanted)
            .inspect(|placed| self.unsent_bytes -= placed.pending.outgoing.size_bytes)
    }

    pub(super) fn take_unsent(&mut self) -> impl Iterator<Item = Pending> {
        std::iter::from_fn(|| self.pop_if(|_| true)).map(|placed| placed.pending)
    }

    pub(super) fn fail_unsent_if_barred(&mut self, ledger: &mut Ledger) {
        if self.is_barred
            && let Some(refusal) = self.trouble.clone()
        {
            for pending in self.take_unsent() {
                ledger.fail(pending, refusal.clone());
            }
        }
    }

    /// Whether a send that must stay in order is in flight to `topic`.
    pub(super) fn carries_routed(&self, topic: &str) -> bool {
        let mut parts = self.in_flight.iter().flat_map(|frame| &frame.parts);
        parts.any(|part| matches!(&part.waiter, Waiter::Pending(sent) if sent.outgoing.route.is_some() && sent.outgoing.topic == topic))
    }

    /// Whether time alone can give it something to do.
    pub(super) fn is_restless(&self) -> bool {
        !self.unsent.is_empty()
            || !self.in_flight.is_empty()
            || self.trouble.is_some() && self.broker.is_some()
    }

    /// Begins a new stream if one is due, and returns its events.
    pub(super) fn connect(&mut self, now: Instant) -> Option<BoxStream<'static, LinkEvent>> {
        let is_due = matches!(self.stream, Stream::Closed { until } if until <= now) && self.is_restless();
        let connection = self.broker.as_ref().filter(|_| is_due)?.connection.clone();
        let (frames, outbound) = mpsc::unbounded_channel();
        self.stream = Stream::Opening { frames, since: now };
        let events = async move {
            match frame::stream(connection, UnboundedReceiverStream::new(outbound)).await {
                Ok(replies) => {
                    let replies = replies.map(|reply| reply.map_or_else(LinkEvent::Broken, LinkEvent::Reply));
                    let end = LinkEvent::Broken(Status::unavailable("it has closed the stream"));
                    stream::iter([LinkEvent::Opened]).chain(replies).chain(stream::iter([end])).boxed()
                }
                Err(status) => stream::iter([LinkEvent::Broken(status)]).boxed(),
            }
        };
        Some(events.flatten_stream().boxed())
    }

    pub(super) fn on_opened(&mut self, now: Instant) {
        let Stream::Opening { frames, .. } = &self.stream else { return };
        self.stream = Stream::Open { frames: frames.clone() };
        // Its reply also shows that the broker takes writes again.
        if !self.in_flight.is_empty() || self.trouble.is_some() {
            self.last_sequence += 1;
            let fence = Flight {
                sequence: self.last_sequence,
                parts: Vec::new(),
                sent_at: now,
                first_deadline: now,
                in_doubt: false,
            };
            self.in_flight.push_front(fence);
            self.in_flight.iter().for_each(|frame| self.transmit(frame.sequence, Vec::new()));
        }
    }

    fn transmit(&self, sequence: u64, requests: Vec<Request>) {
        if let Stream::Open { frames } = &self.stream {
            // If the stream has broken, its events will say so.
            drop(frames.send(Frame::new(self.producer_id.clone(), sequence, requests)));
        }
    }

    /// Sends what is waiting, as far as there is room in flight.
    pub(super) fn send_frames(&mut self, now: Instant, transaction_group: &str) {
        let is_clear = matches!(self.stream, Stream::Open { .. })
            && self.in_flight.back().is_none_or(|frame| !frame.in_doubt);
        while is_clear
            && !self.unsent.is_empty()
            && self.in_flight.len()
                < if self.unsent_bytes >= FRAME_BYTES {
                    MAX_FRAMES_IN_FLIGHT
                } else {
                    FRAMES_BEFORE_GATHERING
                }
        {
            self.send_frame(now, transaction_group);
        }
    }

    /// Plain sends to one queue share a request, which the broker treats as a batch.
    fn send_frame(&mut self, now: Instant, transaction_group: &str) {
        let max_bytes =
            FRAME_BYTES.min(self.broker.as_ref().map_or(0, |broker| broker.info.max_body_bytes as usize));
        let (mut requests, mut parts, mut bytes) = (Vec::<Request>::new(), Vec::new(), 0);
        let mut shared_requests = BTreeMap::<u32, Vec<usize>>::new();
        let mut first_deadline = None;
        const { assert!(FRAME_BYTES / 32 <= MAX_BATCH_MESSAGES, "no message is shorter than its id") };
        while requests.len() < MAX_SENDS_PER_FRAME
            && let Some(Placed { pending, queue, layout }) =
                self.pop_if(|next| bytes == 0 || bytes + next.pending.outgoing.size_bytes <= max_bytes)
        {
            let outgoing = &pending.outgoing;
            let is_plain = !outgoing.is_held();
            let same_queue = shared_requests.entry(queue).or_default();
            let index = same_queue
                .iter()
                .copied()
                .find(|index| is_plain && requests[*index].fields.topic == outgoing.topic)
                .unwrap_or_else(|| {
                    same_queue.extend(is_plain.then_some(requests.len()));
                    let transaction_group =
                        if outgoing.is_transaction { transaction_group } else { "" }.into();
                    let (topic, delay) = (outgoing.topic.to_string(), outgoing.delay);
                    let fields = SendRequest {
                        topic,
                        queue: Some(queue),
                        delay,
                        transaction_group,
                        ..SendRequest::default()
                    };
                    requests.push(Request::new(fields));
                    requests.len() - 1
                });
            let request = &mut requests[index];
            if matches!(outgoing.route, Some(Route::OrderKey(_) | Route::Selector(_))) {
                request.fields.layout = layout;
            }
            let messages_before = request.add(outgoing);
            bytes += outgoing.size_bytes;
            first_deadline = Some(pending.deadline.min(first_deadline.unwrap_or(pending.deadline)));
            parts.push(Part { request: index, messages_before, waiter: Waiter::Pending(pending) });
        }
        self.last_sequence += 1;
        self.transmit(self.last_sequence, requests);
        let first_deadline = first_deadline.unwrap_or(now);
        self.in_flight.push_back(Flight {
            sequence: self.last_sequence,
            parts,
            sent_at: now,
            first_deadline,
            in_doubt: false,
        });
    }

    /// Ends the sends of the oldest frame. Those that it never stored are added to `again`.
    pub(super) fn on_results(
        &mut self,
        results: &[SendResult],
        ledger: &mut Ledger,
        again: &mut Vec<Pending>,
    ) {
        let Some(frame) = self.in_flight.pop_front() else { return };
        if !frame.parts.is_empty() {
            self.backoff.reset();
        }
        self.trouble = None;
        for Part { request, messages_before, waiter } in frame.parts {
            let outcome = results.get(request).map(|result| match &result.refusal {
                Some(refusal) => Err(Error::from_refusal(&self.name, refusal.clone())),
                None => Ok(Stored {
                    queue: Queue { broker: Arc::clone(&self.name), id: result.queue },
                    offset: result.offset.map(|first| first + messages_before),
                    handle: result.handle.clone(),
                }),
            });
            match (waiter, outcome) {
                (Waiter::Pending(pending), Some(Ok(stored))) => ledger.succeed(pending, stored),
                (Waiter::Pending(pending), Some(Err(error))) => ledger.fail(pending, error),
                (Waiter::Pending(pending), None) => again.push(pending),
                (Waiter::Fate(fate), outcome) => drop(fate.send(outcome.and_then(Result::ok))),
                (Waiter::Gone, _) => {}
            }
        }
    }

    fn close(&mut self, cause: Error, now: Instant) {
        self.stream = Stream::Closed { until: now + self.backoff.next_pause() };
        self.trouble = Some(cause);
    }

    /// The broker has stored nothing that is in flight on this stream, so that is added to `again`.
    pub(super) fn on_interrupted(&mut self, cause: Error, now: Instant, again: &mut Vec<Pending>) {
        self.close(cause, now);
        for part in
            self.in_flight.iter_mut().filter(|frame| !frame.in_doubt).flat_map(|frame| frame.parts.drain(..))
        {
            match part.waiter {
                Waiter::Pending(pending) => again.push(pending),
                Waiter::Fate(fate) => drop(fate.send(None)),
                Waiter::Gone => {}
            }
        }
        self.in_flight.retain(|frame| frame.in_doubt);
    }

    /// What is in flight is now in doubt, which costs each send a retry.
    pub(super) fn on_broken(&mut self, cause: Error, now: Instant, ledger: &mut Ledger) {
        self.in_flight.retain(|frame| !frame.parts.is_empty());
        for frame in self.in_flight.iter_mut().filter(|frame| !frame.in_doubt) {
            frame.in_doubt = true;
            for part in &mut frame.parts {
                part.update(|mut pending| match pending.retries_left.checked_sub(1) {
                    Some(left) => {
                        (pending.retries_left, pending.may_be_stored) = (left, true);
                        Waiter::Pending(pending)
                    }
                    None => Waiter::Fate(ledger.abandon(pending, cause.clone())),
                });
            }
        }
        self.close(cause, now);
    }

    /// When the oldest thing that the broker has not answered was asked.
    pub(super) fn silent_since(&self) -> Option<Instant> {
        match self.stream {
            Stream::Opening { since, .. } => Some(since),
            _ => self.in_flight.front().map(|frame| frame.sent_at),
        }
    }

    /// Moves to `again` the sends in flight that `can_move`, and that have a retry for it.
    pub(super) fn hand_over(&mut self, can_move: impl Fn(&Pending) -> bool, again: &mut Vec<Pending>) {
        for frame in &mut self.in_flight {
            // A frame in doubt has been paid for.
            let cost = u32::from(!frame.in_doubt);
            for part in &mut frame.parts {
                part.update(|mut pending| {
                    if pending.retries_left < cost || !can_move(&pending) {
                        return Waiter::Pending(pending);
                    }
                    (pending.retries_left, pending.may_be_stored) = (pending.retries_left - cost, true);
                    again.push(pending);
                    Waiter::Gone
                });
            }
        }
    }

    /// Fails the sends whose deadline is at or before `time`.
    pub(super) fn expire(&mut self, time: Instant, ledger: &mut Ledger, why: impl Fn(&Self) -> Error) {
        let mut error = None;
        while let Some(placed) = self.pop_if(|next| next.pending.deadline <= time) {
            ledger.fail(placed.pending, error.get_or_insert_with(|| why(self)).clone());
        }
        if self.in_flight.iter().any(|frame| frame.first_deadline <= time) {
            let error = why(self);
            for part in self
                .in_flight
                .iter_mut()
                .filter(|frame| frame.first_deadline <= time)
                .flat_map(|frame| &mut frame.parts)
            {
                part.update(|pending| match pending.deadline <= time {
                    true => Waiter::Fate(ledger.abandon(pending, error.clone())),
                    false => Waiter::Pending(pending),
                });
            }
        }
    }
}

impl Part {
    fn update(&mut self, update: impl FnOnce(Pending) -> Waiter) {
        self.waiter = match std::mem::replace(&mut self.waiter, Waiter::Gone) {
            Waiter::Pending(pending) => update(pending),
            other => other,
        };
    }
}
