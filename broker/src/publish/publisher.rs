//! Taking messages in: check them, choose their queues, append them, and recognise a resend.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use mrmq_proto::limits::{
    MAX_BATCH_MESSAGES, MAX_DELAY, MAX_GRPC_MESSAGE_BYTES, MAX_SENDS_PER_FRAME,
};
use mrmq_proto::v1::{self, LayoutVersion, SendResult, TopicLayout};
use mrmq_proto::{MessageView, names, new_message_id, require};
use mrmq_store::{Confirmation, Position, QueueKey, Unit};
use mrmq_transport::access::{Principal, Resource, Right};
use prost::Message as _;

use crate::clock::Clock;
use crate::cluster::spread::Spread;
use crate::cluster::topics::Creator;
use crate::cluster::topics::Topics;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::limits::{MAX_TIMERS_FOR_SENDS, MAX_TRANSACTIONS};
use crate::log::Log;
use crate::log::Writer;
use crate::log::store_time_ms;
use crate::metrics::Metrics;
use crate::model::envelope::{Arrival, tag_hash};
use crate::model::event::{Envelope, Event, FrameStored, HalfStored, Held};
use crate::model::state::{Due, FrameId, State};

/// Messages for one queue, to be stored at consecutive offsets or not at all.
pub(crate) struct Publish {
    pub topic: String,
    /// Each an encoded [`v1::Message`].
    pub messages: Vec<Bytes>,
    pub queue: Option<u32>,
    /// The layout by which the sender worked out `queue` from an order key.
    pub layout: Option<LayoutVersion>,
    pub delay: Option<Delay>,
    pub transaction_group: Option<String>,
    /// When a half message is first checked, if not after the usual time.
    pub first_check: Option<Duration>,
}

#[derive(Clone, Copy)]
pub(crate) enum Delay {
    Level(u32),
    For(Duration),
    UntilMs(i64),
}

/// One connection's sends, which must be stored in order or not at all.
pub(crate) struct ProducerSession {
    publisher: Arc<Publisher>,
    principal: Principal,
    born_host: Bytes,
    /// Set by the first frame that is interrupted, so that none behind it overtakes its resend.
    interrupted: Arc<AtomicBool>,
}

/// A [`Publish`] that has passed every check that does not depend on the state.
struct Checked {
    topic: String,
    messages: Vec<Arrival>,
    born_host: Bytes,
    queue: Option<u32>,
    layout: Option<LayoutVersion>,
    order_key: Option<String>,
    hold: Option<Hold>,
}

enum Hold {
    Timer {
        due: Due,
        due_time_ms: i64,
    },
    Transaction {
        producer_group: String,
        first_check: Duration,
    },
}

enum Outcome {
    Stored(Vec<SendResult>),
    /// The frame's number has been used. Its results are in the log, if it was ever stored.
    Repeated(Option<Position>),
}

/// A frame that is on its way through the writer.
pub(crate) struct PendingFrame(Confirmation<Result<Outcome>>, Instant);

impl PendingFrame {
    /// One result for each send. After an error, nothing was stored, unless the outcome is unknown.
    pub(crate) async fn results(self, publisher: &Publisher) -> Result<Vec<SendResult>> {
        let outcome = self.0.wait().await.map_err(Error::from).flatten();
        publisher
            .metrics
            .send_seconds
            .observe(self.1.elapsed().as_secs_f64());
        match outcome.inspect_err(|_| _ = publisher.metrics.failed_sends.inc())? {
            Outcome::Stored(results) => Ok(results),
            Outcome::Repeated(None) => Ok(Vec::new()),
            Outcome::Repeated(Some(position)) => {
                let stored = publisher
                    .log
                    .read(move |log| Ok(log.event(position)?))
                    .await;
                match stored.map(Event::decode) {
                    Ok(Ok(Event::FrameStored(frame))) => Ok(frame.results),
                    _ => Err(mrmq_store::Error::Unconfirmed(
                        "it was sent too long ago to tell".into(),
                    )
                    .into()),
                }
            }
        }
    }
}

impl ProducerSession {
    pub(crate) fn new(publisher: Arc<Publisher>, principal: Principal, born_host: String) -> Self {
        Self {
            publisher,
            principal,
            born_host: born_host.into(),
            interrupted: Arc::default(),
        }
    }

    /// Stores one send, and returns its result with the ids of its messages.
    pub(crate) async fn publish(&self, publish: Publish) -> Result<SendResult> {
        let mut bytes = 0;
        let checked = self.check(publish, &mut bytes)?;
        let ids = checked
            .messages
            .iter()
            .map(|arrival| Ok(MessageView::parse(&arrival.message)?.id().to_owned()));
        let message_ids = ids.collect::<Result<_>>()?;
        let results = self
            .submit(None, vec![Ok(checked)], bytes)
            .await?
            .results(&self.publisher)
            .await?;
        Ok(SendResult {
            message_ids,
            ..results.into_iter().next().unwrap_or_default()
        })
    }

    /// Queues a frame behind this session's earlier ones.
    pub(crate) async fn publish_frame(
        &self,
        frame: FrameId,
        sends: Vec<Publish>,
    ) -> Result<PendingFrame> {
        require!(
            sends.len() <= MAX_SENDS_PER_FRAME,
            "a frame can hold at most {MAX_SENDS_PER_FRAME} sends; split it"
        );
        let mut frame_bytes = 0;
        let check = |publish| self.check(publish, &mut frame_bytes).map_err(refusal);
        let sends = sends.into_iter().map(check).collect();
        self.submit(Some(frame), sends, frame_bytes).await
    }

    /// Adds all that it expands to `frame_bytes`, also of a send that it then refuses, so that a frame's work is bounded.
    fn check(&self, publish: Publish, frame_bytes: &mut usize) -> Result<Checked> {
        let Publish {
            topic,
            messages,
            queue,
            layout,
            delay,
            transaction_group,
            first_check,
        } = publish;
        self.principal
            .require(Right::Send, Resource::Topic(&topic))?;
        names::check_topic(&topic)?;
        let (count, max_bytes) = (messages.len(), self.publisher.config.max_body_bytes);
        require!(
            (1..=MAX_BATCH_MESSAGES).contains(&count),
            "a send needs 1 to {MAX_BATCH_MESSAGES} messages, not {count}"
        );
        let hold = self.hold_for(
            delay,
            transaction_group.map(|group| (group, first_check)),
            count,
        )?;

        let (arrivals, born_host) = (Vec::with_capacity(count), self.born_host.clone());
        let mut checked = Checked {
            topic,
            messages: arrivals,
            born_host,
            queue,
            layout,
            order_key: None,
            hold,
        };
        let mut bytes = 0;
        for mut message in messages {
            let view = MessageView::parse(&message)?;
            view.check(max_bytes)?;
            bytes += view.size_bytes();
            require!(
                count == 1 || bytes <= max_bytes,
                "the batch is over the limit of {max_bytes} bytes; split it"
            );
            require!(
                *frame_bytes + view.size_bytes() <= MAX_GRPC_MESSAGE_BYTES,
                "the frame expands to over {MAX_GRPC_MESSAGE_BYTES} bytes; split it"
            );
            *frame_bytes += view.size_bytes();
            // A body that cannot be expanded would fail every consumer, so it is tried here.
            view.body()?;
            if checked.messages.is_empty() {
                checked.order_key = view
                    .order_key
                    .filter(|_| queue.is_none())
                    .map(str::to_owned);
            }
            require!(
                queue.is_some() || view.order_key == checked.order_key.as_deref(),
                "the messages of a batch go to one queue, so they must have the same order key; send a batch for each key"
            );
            let (tag_hash, saved_bytes) = (
                tag_hash(view.tag),
                (view.size_bytes() - message.len()) as u32,
            );
            if view.id_bytes().is_empty() {
                // A field that comes later in a protobuf message replaces an earlier one.
                let id = String::from_utf8_lossy(&new_message_id(self.publisher.clock.wall_ms()))
                    .into_owned();
                message = [
                    &message[..],
                    &v1::Message {
                        id,
                        ..Default::default()
                    }
                    .encode_to_vec(),
                ]
                .concat()
                .into();
            }
            checked.messages.push(Arrival {
                message,
                tag_hash,
                saved_bytes,
            });
        }
        Ok(checked)
    }

    fn hold_for(
        &self,
        delay: Option<Delay>,
        transaction: Option<(String, Option<Duration>)>,
        count: usize,
    ) -> Result<Option<Hold>> {
        if let Some((producer_group, first_check)) = transaction {
            names::check_producer_group(&producer_group)?;
            require!(
                delay.is_none(),
                "a transactional message cannot have a delay; use one or the other"
            );
            require!(
                count == 1,
                "a batch cannot be transactional; send one message for each transaction"
            );
            let first_check = first_check.unwrap_or(self.publisher.config.first_transaction_check);
            return Ok(Some(Hold::Transaction {
                producer_group,
                first_check,
            }));
        }
        let Some(delay) = delay else { return Ok(None) };
        require!(
            count == 1,
            "a batch cannot have a delay; send delayed messages one by one"
        );
        let now_ms = self.publisher.clock.wall_ms();
        let wait = match delay {
            Delay::Level(level) => self.publisher.config.delay_of_level(level),
            Delay::For(wait) => wait,
            Delay::UntilMs(time_ms) => {
                Duration::from_millis(time_ms.saturating_sub(now_ms).max(0) as u64)
            }
        };
        require!(
            wait <= MAX_DELAY,
            "the delay is {} s, over the limit of 40 days; use a shorter one",
            wait.as_secs()
        );
        let wait_ms = wait.as_millis() as u64;
        let due = match delay {
            _ if wait_ms == 0 => return Ok(None),
            Delay::UntilMs(time_ms) => Due::WallMs(time_ms),
            Delay::Level(_) | Delay::For(_) => {
                Due::Steady(self.publisher.clock.steady_after(wait_ms))
            }
        };
        Ok(Some(Hold::Timer {
            due,
            due_time_ms: now_ms + wait_ms as i64,
        }))
    }

    async fn submit(
        &self,
        frame: Option<FrameId>,
        mut sends: Vec<Result<Checked, SendResult>>,
        bytes: usize,
    ) -> Result<PendingFrame> {
        let publisher = Arc::clone(&self.publisher);
        let arrived = Instant::now();
        publisher.spread.catch_up_after_start().await;
        if publisher.config.auto_create_topics {
            let state = publisher.log.store.state();
            let topics = sends.iter().flatten().map(|send| &send.topic);
            let missing = topics.filter(|topic| state.catalog.live_topic(topic).is_none());
            for topic in missing.cloned().collect::<BTreeSet<_>>() {
                match publisher
                    .topics
                    .create_topic(&topic, Creator::FirstSend)
                    .await
                {
                    // A limit lasts, so it must not hold up the sends that share the frame.
                    Err(error @ Error::Limit(_)) if frame.is_some() => {
                        let refused = refusal(error);
                        let its = sends
                            .iter_mut()
                            .filter(|send| send.as_ref().is_ok_and(|send| send.topic == topic));
                        its.for_each(|send| *send = Err(refused.clone()));
                    }
                    created => drop(created?),
                }
            }
        }
        let interrupted = Arc::clone(&self.interrupted);
        let job = move |writer: &mut Writer| {
            if interrupted.load(Ordering::Relaxed) {
                return Err(Error::TryAgain(
                    "an earlier frame on this stream was not stored".into(),
                ));
            }
            publisher
                .store_frame(writer, frame, &sends)
                .map_err(|error| publisher.log.explain_shortage(error))
                .inspect_err(|_| interrupted.store(true, Ordering::Relaxed))
        };
        let submitted = self.publisher.log.submit(bytes, job).await;
        Ok(PendingFrame(
            submitted.inspect_err(|_| _ = self.publisher.metrics.failed_sends.inc())?,
            arrived,
        ))
    }
}

/// For a message that was named by its handle. The error does not say which topic that is.
pub(crate) fn require_sender(by: &Principal, topic: &str) -> Result<()> {
    if by.may(Right::Send, Resource::Topic(topic)) {
        return Ok(());
    }
    Err(by.denial("may not send to that message's topic").into())
}

fn refusal(error: Error) -> SendResult {
    SendResult {
        refusal: Some(error.into()),
        ..SendResult::default()
    }
}

/// Stores the sends of all producers.
pub(crate) struct Publisher {
    config: Arc<Config>,
    clock: Clock,
    log: Arc<Log>,
    spread: Arc<Spread>,
    topics: Arc<Topics>,
    metrics: Arc<Metrics>,
}

impl Publisher {
    pub(crate) fn new(
        config: Arc<Config>,
        clock: Clock,
        log: Arc<Log>,
        spread: Arc<Spread>,
        topics: Arc<Topics>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            config,
            clock,
            log,
            spread,
            topics,
            metrics,
        }
    }

    /// On the writer: appends a whole frame as one unit, or none of it.
    fn store_frame(
        &self,
        writer: &mut Writer,
        frame: Option<FrameId>,
        sends: &[Result<Checked, SendResult>],
    ) -> Result<Outcome> {
        self.log.require_replicated_write(writer)?;
        let state = writer.state();
        if let Some(frame) = frame.filter(|frame| state.producers.has_passed(*frame)) {
            return Ok(Outcome::Repeated(state.producers.results_of(frame)));
        }
        for topic in self.spread.pending_deletions.topics(&state.catalog) {
            if sends.iter().flatten().any(|send| send.topic == topic) {
                return Err(Error::TryAgain(format!(
                    "{topic} is being deleted; try again in a moment"
                )));
            }
        }
        let mut placed = Vec::with_capacity(sends.len());
        for send in sends {
            placed.push(
                match send.as_ref().map(|send| (send, self.place(state, send))) {
                    Ok((send, Ok(queue))) => Ok((send, queue)),
                    Ok((_, Err(error @ Error::Limit(_)))) if frame.is_some() => Err(refusal(error)),
                    Ok((_, Err(error))) => return Err(error),
                    Err(refused) => Err(refused.clone()),
                },
            );
        }
        if !placed.is_empty() {
            writer.require_room()?;
        }
        let now_ms = store_time_ms(&self.clock, writer)?;
        let results = writer.append(now_ms, |unit, _| {
            let store = |placed: &Result<(&Checked, QueueKey), SendResult>| match placed {
                Ok((send, queue)) => self.store_send(unit, send, *queue, now_ms),
                Err(refused) => refused.clone(),
            };
            let results: Vec<_> = placed.iter().map(store).collect();
            if let Some(FrameId { producer, sequence }) = frame {
                let stored = FrameStored {
                    producer_id: producer.into(),
                    sequence,
                    results: results.clone(),
                    position: None,
                };
                Event::FrameStored(stored).log(unit);
            }
            results
        })?;
        self.metrics.received.inc_by(
            placed
                .iter()
                .flatten()
                .map(|(send, _)| send.messages.len() as u64)
                .sum(),
        );
        Ok(Outcome::Stored(results))
    }

    /// Chooses a send's queue.
    fn place(&self, state: &State, send: &Checked) -> Result<QueueKey> {
        let (topic, broker) = (&send.topic, &self.config.name);
        let Some((found, id)) = state.catalog.live_topic(topic) else {
            let tombstone = state
                .catalog
                .topics
                .get(topic)
                .map(|deleted| deleted.layout.clone());
            let held = tombstone.unwrap_or_else(|| TopicLayout {
                topic: topic.clone(),
                ..TopicLayout::default()
            });
            return Err(Error::Layout {
                reason: Error::no_topic(topic).to_string(),
                held: held.into(),
            });
        };
        let layout = &found.layout;
        let mismatch = |reason| {
            Err(Error::Layout {
                reason,
                held: layout.clone().into(),
            })
        };
        if send.layout.is_some() && send.layout != layout.version {
            return mismatch(format!(
                "{broker} has another layout of {topic}; fetch the route again"
            ));
        }
        if (send.layout.is_some() || send.order_key.is_some())
            && self.topics.keyed_holds.is_held(layout)
        {
            return Err(Error::TryAgain(format!(
                "the layout of {topic} is being changed; try again in a moment"
            )));
        }
        let queues = layout.queues_on(broker);
        let keyed = send
            .order_key
            .as_ref()
            .and_then(|key| layout.queues().nth(layout.index_for_key(key)?));
        let queue = match (send.queue, keyed) {
            (Some(queue), _) => queue,
            (None, Some((owner, _))) if owner != broker => {
                return mismatch(format!(
                    "that order key belongs to a queue on {owner}; send it there"
                ));
            }
            (None, Some((_, queue))) => queue,
            (None, None) => fastrand::u32(..queues.max(1)),
        };
        if queue >= queues {
            return mismatch(format!(
                "{topic} has {queues} queues on {broker}, numbered from 0, so there is no queue {queue}"
            ));
        }
        match send.hold {
            Some(Hold::Timer { .. }) if state.timers.len() >= MAX_TIMERS_FOR_SENDS => {
                Err(Error::Limit(format!(
                    "{broker} already holds {MAX_TIMERS_FOR_SENDS} delayed messages; wait for some to fall due"
                )))
            }
            Some(Hold::Transaction { .. })
                if state.transactions.undecided.len() >= MAX_TRANSACTIONS =>
            {
                Err(Error::Limit(format!(
                    "{broker} already holds {MAX_TRANSACTIONS} undecided transactions; see `mrmq transaction list`"
                )))
            }
            _ => Ok(QueueKey { topic: id, queue }),
        }
    }

    fn store_send(
        &self,
        unit: &mut Unit<'_>,
        send: &Checked,
        queue: QueueKey,
        now_ms: i64,
    ) -> SendResult {
        let mut result = SendResult {
            queue: queue.queue,
            ..SendResult::default()
        };
        for arrival in &send.messages {
            let envelope = || arrival.envelope(send.born_host.clone());
            match &send.hold {
                None => {
                    _ = result
                        .offset
                        .get_or_insert(arrival.publish(unit, queue, &send.born_host).0)
                }
                &Some(Hold::Timer { due, due_time_ms }) => {
                    let timer = due.hold(
                        queue,
                        Envelope {
                            due_time_ms,
                            ..envelope()
                        },
                        Some(now_ms),
                    );
                    result.handle = self.log.handle(due.ms(), timer.log(unit));
                }
                Some(Hold::Transaction {
                    producer_group,
                    first_check,
                }) => {
                    let first_check_ms = first_check.as_millis() as u64;
                    let half = Event::HalfStored(HalfStored {
                        held: Held::new(
                            queue,
                            Envelope {
                                transactional: true,
                                ..envelope()
                            },
                        ),
                        topic: send.topic.clone(),
                        producer_group: producer_group.clone(),
                        store_time_ms: now_ms,
                        checks: 0,
                        next_check_steady_ms: self.clock.steady_after(first_check_ms).0,
                    });
                    result.handle = self.log.handle(now_ms, half.log(unit));
                }
            }
        }
        result
    }
}
