//! What the broker writes in the CommitLog, as protobuf. These types are the store format: never
//! change a tag or reuse one.

use bytes::Bytes;
use mrmq_proto::v1;
use mrmq_store::{Offset, Position, QueueKey, TopicId, Unit};
use prost::Message;

use crate::clock::Uptime;

/// The payload of a message record: what the producer sent, and what has happened to it since.
#[derive(Clone, Message)]
pub(crate) struct Envelope {
    /// An encoded [`v1::Message`].
    #[prost(bytes = "bytes", tag = 1)]
    pub message: Bytes,
    /// The address that it was sent from. The host that stored it is in the [`Started`] before it.
    #[prost(bytes = "bytes", tag = 2)]
    pub born_host: Bytes,
    #[prost(int64, tag = 3)]
    pub due_time_ms: i64,
    /// Deliveries that failed before this copy was made.
    #[prost(uint32, tag = 4)]
    pub failures: u32,
    #[prost(message, optional, boxed, tag = 5)]
    pub origin: Option<Box<v1::Origin>>,
    /// It has outlived several sessions, so it is leased alone.
    #[prost(bool, tag = 6)]
    pub suspect: bool,
    /// The position of the timer or half message that this was published from.
    #[prost(uint64, optional, tag = 7)]
    pub source: Option<u64>,
    #[prost(bool, tag = 8)]
    pub transactional: bool,
    /// How much larger it is with its body expanded.
    #[prost(uint32, tag = 9)]
    pub saved_bytes: u32,
}

#[derive(Clone, Message)]
struct Record {
    #[prost(
        oneof = "Event",
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25"
    )]
    event: Option<Event>,
}

/// A change of state. Most set a thing rather than adjust it, so that they can also make up a snapshot.
#[derive(Clone, prost::Oneof)]
pub(crate) enum Event {
    #[prost(message, tag = 1)]
    Started(Started),
    /// The wall clock is this many milliseconds ahead of steady time, up to the first [`Self::ClockSet`].
    #[prost(sint64, tag = 2)]
    ClockStepped(i64),
    /// Only in snapshots: the highest topic id and generation ever used.
    #[prost(message, tag = 3)]
    Counters(Counters),
    #[prost(message, tag = 4)]
    TopicSet(TopicSet),
    #[prost(message, tag = 5)]
    GroupSet(GroupSet),
    /// The group goes from this broker alone, and leaves no tombstone.
    #[prost(string, tag = 6)]
    GroupDeleted(String),
    #[prost(message, tag = 7)]
    Subscribed(Subscribed),
    #[prost(message, tag = 8)]
    Progress(Progress),
    #[prost(message, tag = 9)]
    FailedInPlace(FailedInPlace),
    #[prost(message, tag = 10)]
    DeadLettersCleared(DeadLettersCleared),
    #[prost(message, tag = 11)]
    TimerSet(TimerSet),
    /// It was published, in the same unit, or cancelled.
    #[prost(message, tag = 12)]
    TimerEnded(TimerEnded),
    #[prost(message, tag = 13)]
    HalfStored(HalfStored),
    #[prost(message, tag = 14)]
    HalfChecked(HalfChecked),
    #[prost(message, tag = 15)]
    HalfDecided(HalfDecided),
    #[prost(message, tag = 16)]
    FrameStored(FrameStored),
    #[prost(message, tag = 17)]
    Paired(Pairing),
    /// The confirming slave holds every message below this position.
    #[prost(uint64, tag = 18)]
    Replicated(u64),
    /// The master is stopping, and has acknowledged nothing that comes after this.
    #[prost(message, tag = 19)]
    Stopped(()),
    #[prost(message, tag = 20)]
    BrokerGroupSet(v1::BrokerGroupEntry),
    /// The log now starts at this position.
    #[prost(uint64, tag = 21)]
    Trimmed(u64),
    #[prost(message, tag = 22)]
    Attended(Attendance),
    #[prost(message, tag = 23)]
    ClockSet(ClockPeriod),
    /// A group or a subscription is deleted from the cluster.
    #[prost(message, tag = 24)]
    EntryDeleted(v1::Tombstone),
    #[prost(message, tag = 25)]
    WaitingDropped(WaitingDropped),
}

impl Event {
    pub(crate) fn decode(bytes: impl bytes::Buf) -> Result<Self, String> {
        Record::decode(bytes)
            .map_err(|error| error.to_string())?
            .event
            .ok_or_else(|| "its kind is unknown".into())
    }

    pub(crate) fn into_held(self) -> Option<Held> {
        match self {
            Self::TimerSet(TimerSet { held, .. }) | Self::HalfStored(HalfStored { held, .. }) => Some(held),
            _ => None,
        }
    }

    pub(crate) fn log(&self, unit: &mut Unit<'_>) -> Position {
        unit.event(|buffer| self.encode(buffer))
    }
}

/// Begins an epoch.
#[derive(Clone, Message)]
pub(crate) struct Started {
    #[prost(message, required, tag = 1)]
    pub epoch: v1::Epoch,
    #[prost(string, tag = 2)]
    pub broker_name: String,
    #[prost(string, tag = 3)]
    pub address: String,
    #[prost(uint32, tag = 4)]
    pub broker_id: u32,
    #[prost(bool, tag = 5)]
    pub sync_flush: bool,
}

/// Begins a part of the log in which the wall clock takes no step, and the machine does not restart.
#[derive(Clone, Message)]
pub(crate) struct ClockPeriod {
    #[prost(uint64, tag = 1)]
    pub start: u64,
    /// The steady time at which it began.
    #[prost(sint64, tag = 2)]
    pub steady_ms: i64,
    /// How far the wall clock is ahead of steady time.
    #[prost(sint64, tag = 3)]
    pub skew_ms: i64,
    /// That of the master's machine, when the period began.
    #[prost(message, optional, tag = 4)]
    pub uptime: Option<Uptime>,
}

/// How the master stands with its slave.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Pairing {
    /// Sends wait for the slave, unless `alone` is set.
    #[prost(bool, tag = 1)]
    pub sync: bool,
    #[prost(bool, tag = 2)]
    pub alone: bool,
    #[prost(uint32, optional, tag = 3)]
    pub slave_id: Option<u32>,
    #[prost(string, tag = 4)]
    pub slave_address: String,
    /// The position from which `sync`, `alone` and `slave_id` have held.
    #[prost(uint64, tag = 5)]
    pub since: u64,
    /// Every slave that the master expects, in order of id.
    #[prost(message, repeated, tag = 6)]
    pub expected: Vec<v1::ExpectedSlave>,
}

#[derive(Clone, Copy, Message)]
pub(crate) struct Counters {
    #[prost(uint32, tag = 1)]
    pub topic_id: u32,
    #[prost(uint64, tag = 2)]
    pub generation: u64,
}

/// If the topic had another id, everything under that id is deleted.
#[derive(Clone, Message)]
pub(crate) struct TopicSet {
    #[prost(message, required, tag = 1)]
    pub layout: v1::TopicLayout,
    /// Absent for a deleted topic.
    #[prost(uint32, optional, tag = 2)]
    pub id: Option<u32>,
    /// The most queues that it has ever had on this broker.
    #[prost(uint32, tag = 3)]
    pub readable_queues: u32,
    #[prost(message, optional, tag = 4)]
    pub last_deletion: Option<v1::Deletion>,
    /// By queue, if the topic has outlived a deletion: the offset below which its messages are deleted.
    #[prost(uint64, repeated, tag = 5)]
    pub deleted_below: Vec<u64>,
    /// The groups whose subscriptions have not outlived that deletion.
    #[prost(string, repeated, tag = 6)]
    pub ended_subscriptions: Vec<String>,
}

#[derive(Clone, Message)]
pub(crate) struct GroupSet {
    #[prost(string, tag = 1)]
    pub group: String,
    #[prost(uint32, tag = 2)]
    pub retry_topic: u32,
    #[prost(uint32, tag = 3)]
    pub dead_letter_topic: u32,
    #[prost(message, required, tag = 4)]
    pub settings: v1::GroupSettings,
    #[prost(message, required, tag = 5)]
    pub stamp: v1::Stamp,
}

/// What retention knows of a group. When the group next consumes, it has been told, and is no longer away.
#[derive(Clone, Message)]
pub(crate) struct Attendance {
    #[prost(string, tag = 1)]
    pub group: String,
    /// Messages that were removed before it had them.
    #[prost(uint64, tag = 2)]
    pub missed: u64,
    /// Those of them that no member has heard of.
    #[prost(uint64, tag = 3)]
    pub untold: u64,
    /// In steady time, and only of a named broadcast instance.
    #[prost(int64, optional, tag = 4)]
    pub away_since_ms: Option<i64>,
}

/// Keeps whatever progress the group has on the topic.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Subscribed {
    #[prost(string, tag = 1)]
    pub group: String,
    #[prost(string, tag = 2)]
    pub topic: String,
    #[prost(message, required, tag = 3)]
    pub filter: v1::Filter,
    #[prost(bool, tag = 4)]
    pub orderly: bool,
    #[prost(uint32, tag = 5)]
    pub revision: u32,
    #[prost(int64, optional, tag = 6)]
    pub start_time_ms: Option<i64>,
    #[prost(uint64, tag = 7)]
    pub generation: u64,
    /// Clients have polled it, and those get each order key in order.
    #[prost(bool, tag = 8)]
    pub polled: bool,
    #[prost(message, required, tag = 9)]
    pub stamp: v1::Stamp,
}

impl Subscribed {
    pub(crate) fn cursor_ref(&self, queue: Option<u32>) -> CursorRef {
        CursorRef { group: self.group.clone(), topic: self.topic.clone(), generation: self.generation, queue }
    }

    pub(crate) fn status(&self) -> v1::SubscriptionStatus {
        v1::SubscriptionStatus {
            group: self.group.clone(),
            topic: self.topic.clone(),
            filter: Some(self.filter.clone()),
            orderly: self.orderly,
            revision: self.revision,
            start_time_ms: self.start_time_ms,
        }
    }
}

impl From<v1::SubscriptionStatus> for Subscribed {
    fn from(status: v1::SubscriptionStatus) -> Self {
        let v1::SubscriptionStatus { group, topic, filter, orderly, revision, start_time_ms } = status;
        Self {
            group,
            topic,
            filter: filter.unwrap_or_default(),
            orderly,
            revision,
            start_time_ms,
            ..Self::default()
        }
    }
}

/// Names a group's cursor on one queue. An event for a past generation changes nothing.
#[derive(Clone, Message)]
pub(crate) struct CursorRef {
    #[prost(string, tag = 1)]
    pub group: String,
    #[prost(string, tag = 2)]
    pub topic: String,
    #[prost(uint64, tag = 3)]
    pub generation: u64,
    /// Absent for the group's retries of the topic.
    #[prost(uint32, optional, tag = 4)]
    pub queue: Option<u32>,
}

#[derive(Clone, Message)]
pub(crate) struct Progress {
    #[prost(message, required, tag = 1)]
    pub cursor: CursorRef,
    #[prost(message, repeated, tag = 2)]
    pub done: Vec<v1::OffsetRange>,
    /// `done` replaces what was done, rather than adding to it. What it adds was never delivered.
    #[prost(bool, tag = 3)]
    pub replace: bool,
    /// It did not come from the delivery engine, which has to be told.
    #[prost(bool, tag = 4)]
    pub is_external: bool,
    /// When it was logged, if members made it.
    #[prost(int64, tag = 5)]
    pub time_ms: i64,
    /// How many of `done` the group has missed: they expired, or a broadcast instance gave up on them.
    #[prost(uint64, tag = 6)]
    pub missed: u64,
}

impl Progress {
    pub(crate) fn new(cursor: CursorRef, done: impl IntoIterator<Item = std::ops::Range<Offset>>) -> Self {
        Self { cursor, done: done.into_iter().map(stored_range).collect(), ..Self::default() }
    }

    /// For a start or a reset.
    pub(crate) fn moving(cursor: CursorRef, done: impl IntoIterator<Item = std::ops::Range<Offset>>) -> Self {
        Self { replace: true, ..Self::new(cursor, done) }
    }
}

/// A message failed and stays in its queue, to be tried again there.
#[derive(Clone, Message)]
pub(crate) struct FailedInPlace {
    #[prost(message, required, tag = 1)]
    pub cursor: CursorRef,
    #[prost(uint64, tag = 2)]
    pub offset: u64,
    #[prost(uint32, tag = 3)]
    pub failures: u32,
    #[prost(string, tag = 4)]
    pub error: String,
    #[prost(int64, tag = 5)]
    pub retry_at_steady_ms: i64,
}

/// They were resent, in the same unit, or purged.
#[derive(Clone, Message)]
pub(crate) struct DeadLettersCleared {
    #[prost(string, tag = 1)]
    pub group: String,
    #[prost(message, repeated, tag = 2)]
    pub offsets: Vec<v1::OffsetRange>,
}

#[derive(Clone, Copy, Message)]
pub(crate) struct QueueRef {
    #[prost(uint32, tag = 1)]
    topic: u32,
    #[prost(uint32, tag = 2)]
    queue: u32,
}

/// A message that waits to enter a queue: in the log the message itself, in a snapshot the position
/// of the event that has it.
#[derive(Clone, Message)]
pub(crate) struct Held {
    #[prost(message, required, tag = 1)]
    pub queue: QueueRef,
    #[prost(message, optional, tag = 2)]
    pub envelope: Option<Envelope>,
    #[prost(uint64, optional, tag = 3)]
    pub position: Option<u64>,
}

impl Held {
    pub(crate) fn new(queue: QueueKey, envelope: Envelope) -> Self {
        Self { queue: queue.into(), envelope: Some(envelope), position: None }
    }

    pub(crate) fn stored_at(queue: QueueKey, position: Position) -> Self {
        Self { queue: queue.into(), envelope: None, position: Some(position.0) }
    }
}

#[derive(Clone, Message)]
pub(crate) struct TimerSet {
    #[prost(message, required, tag = 1)]
    pub held: Held,
    #[prost(int64, tag = 2)]
    pub due_ms: i64,
    /// `due_ms` is on the wall clock rather than in steady time.
    #[prost(bool, tag = 3)]
    pub on_wall_clock: bool,
    /// Of a delayed message. It is absent for a retry, in a snapshot, and in format 1.
    #[prost(int64, optional, tag = 4)]
    pub store_time_ms: Option<i64>,
}

/// Discards the delayed messages, retries and half messages that wait to enter a topic's queues.
#[derive(Clone, Copy, Message)]
pub(crate) struct WaitingDropped {
    #[prost(uint32, tag = 1)]
    pub topic: u32,
    /// Every queue if absent.
    #[prost(uint32, optional, tag = 2)]
    pub queue: Option<u32>,
    /// Only those that were stored before this position.
    #[prost(uint64, tag = 3)]
    pub before: u64,
}

impl WaitingDropped {
    /// All that waits to enter one queue.
    pub(crate) fn of_queue(queue: QueueKey) -> Self {
        Self { topic: queue.topic.0, queue: Some(queue.queue), before: u64::MAX }
    }

    pub(crate) fn covers(&self, queue: QueueKey) -> bool {
        queue.topic.0 == self.topic && self.queue.is_none_or(|only| only == queue.queue)
    }
}

#[derive(Clone, Copy, Message)]
pub(crate) struct TimerEnded {
    #[prost(int64, tag = 1)]
    pub due_ms: i64,
    #[prost(uint64, tag = 2)]
    pub position: u64,
}

#[derive(Clone, Message)]
pub(crate) struct HalfStored {
    #[prost(message, required, tag = 1)]
    pub held: Held,
    #[prost(string, tag = 2)]
    pub topic: String,
    #[prost(string, tag = 3)]
    pub producer_group: String,
    #[prost(int64, tag = 4)]
    pub store_time_ms: i64,
    #[prost(uint32, tag = 5)]
    pub checks: u32,
    #[prost(int64, tag = 6)]
    pub next_check_steady_ms: i64,
}

#[derive(Clone, Copy, Message)]
pub(crate) struct HalfChecked {
    #[prost(uint64, tag = 1)]
    pub position: u64,
    #[prost(int64, tag = 2)]
    pub next_check_steady_ms: i64,
}

/// If it was committed, the same unit publishes it.
#[derive(Clone, Copy, Message)]
pub(crate) struct HalfDecided {
    #[prost(uint64, tag = 1)]
    pub position: u64,
    #[prost(int64, tag = 2)]
    pub store_time_ms: i64,
    #[prost(bool, tag = 3)]
    pub committed: bool,
}

/// Ends the unit that holds a producer's frame.
#[derive(Clone, Message)]
pub(crate) struct FrameStored {
    #[prost(bytes = "vec", tag = 1)]
    pub producer_id: Vec<u8>,
    #[prost(uint64, tag = 2)]
    pub sequence: u64,
    #[prost(message, repeated, tag = 3)]
    pub results: Vec<v1::SendResult>,
    /// Only in snapshots: the position of the event that has the results.
    #[prost(uint64, optional, tag = 4)]
    pub position: Option<u64>,
}

impl From<QueueKey> for QueueRef {
    fn from(key: QueueKey) -> Self {
        Self { topic: key.topic.0, queue: key.queue }
    }
}

impl From<QueueRef> for QueueKey {
    fn from(stored: QueueRef) -> Self {
        Self { topic: TopicId(stored.topic), queue: stored.queue }
    }
}

pub(crate) fn stored_range(range: std::ops::Range<Offset>) -> v1::OffsetRange {
    (range.start.0..range.end.0).into()
}

/// The ranges that are not empty.
pub(crate) fn offset_ranges(ranges: Vec<v1::OffsetRange>) -> impl Iterator<Item = std::ops::Range<Offset>> {
    ranges.into_iter().map(|range| Offset(range.start)..Offset(range.end)).filter(|range| !range.is_empty())
}
