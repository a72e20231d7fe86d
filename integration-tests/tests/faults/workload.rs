//! What is sent, and who reads it. All about a message follows from its serial, so anyone can check it.

use std::time::{Duration, SystemTime};

use mrmq_client::{Message, Queue, Received, Subscription};

pub const BROKER_GROUPS: [&str; 2] = ["broker-a", "broker-b"];
pub const QUEUES: u32 = 2;
pub const TOPICS: [&str; 4] = ["plain", "keyed", "held", "news"];
const KEYS_PER_PRODUCER: u64 = 8;
/// A key's messages come in runs, so that even with no backlog, some are ready to overtake one that has failed.
const MESSAGES_PER_KEY_RUN: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sort {
    /// To whichever queue is up.
    Roaming,
    Oneway,
    /// To one queue, and sent again until the outcome is known.
    Pinned,
    Batched,
    Keyed,
    Delayed,
    Scheduled,
    Cancelled,
    Committed,
    RolledBack,
    /// These two are left to the checker.
    CommittedLate,
    RolledBackLate,
    News,
}

#[rustfmt::skip]
pub const SORTS: [Sort; 13] = {
    use Sort::*;
    [Roaming, Oneway, Pinned, Batched, Keyed, Delayed, Scheduled, Cancelled, Committed, RolledBack, CommittedLate,
     RolledBackLate, News]
};

/// The producer, the sort, and a number that rises.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serial(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    /// It fails some messages once, and a few for ever.
    Retrying,
    Tagged,
    Sql,
    Orderly,
    /// Two broadcast instances.
    FirstListener,
    SecondListener,
}

pub const GROUPS: [Group; 6] =
    [Group::Retrying, Group::Tagged, Group::Sql, Group::Orderly, Group::FirstListener, Group::SecondListener];

impl Serial {
    pub fn new(producer: u16, sort: Sort, number: u64) -> Self {
        Self(u64::from(producer) << 48 | (sort as u64) << 40 | number)
    }

    pub fn producer(self) -> u16 {
        (self.0 >> 48) as u16
    }

    pub fn sort(self) -> Sort {
        SORTS[(self.0 >> 40 & 0xff) as usize % SORTS.len()]
    }

    pub fn number(self) -> u64 {
        self.0 & ((1 << 40) - 1)
    }

    pub fn topic(self) -> &'static str {
        match self.sort() {
            Sort::Roaming | Sort::Oneway | Sort::Pinned | Sort::Batched => "plain",
            Sort::Keyed => "keyed",
            Sort::News => "news",
            _ => "held",
        }
    }

    pub fn order_key(self) -> (u16, u64) {
        (self.producer(), self.number() / MESSAGES_PER_KEY_RUN % KEYS_PER_PRODUCER)
    }

    /// It may move to another broker group when it is retried, and so be stored twice.
    pub fn roams(self) -> bool {
        matches!(self.sort(), Sort::Roaming | Sort::Oneway)
    }

    pub fn is_rolled_back(self) -> bool {
        matches!(self.sort(), Sort::RolledBack | Sort::RolledBackLate)
    }

    pub fn delay(self) -> Option<Duration> {
        let is_delayed = matches!(self.sort(), Sort::Delayed | Sort::Scheduled | Sort::Cancelled);
        is_delayed.then(|| Duration::from_millis(200 + self.number() * 397 % 3000))
    }

    /// How many of its deliveries the retrying and the orderly group fail.
    pub fn failures(self) -> u32 {
        match self.number() {
            number if number % 5003 == 7 && self.sort() != Sort::Keyed => u32::MAX,
            number => u32::from(number % 499 == 7),
        }
    }

    fn tag(self) -> &'static str {
        if self.number().is_multiple_of(10) { "rare" } else { "common" }
    }

    fn body(self) -> Vec<u8> {
        // Now and then it is large enough to be compressed.
        let copies = if self.number() % 211 == 3 { 1000 } else { 1 + self.number() as usize % 7 };
        [self.0.to_le_bytes(), self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()]
            .concat()
            .repeat(copies)
    }

    /// `queue` is for the sorts that name one.
    pub fn message(self, queue: &Queue) -> Message {
        let message = Message::new(self.topic(), self.body()).tag(self.tag());
        let message = message.property("size", (self.number() % 100).to_string());
        match (self.sort(), self.delay()) {
            _ if self.roams() => message,
            (Sort::Keyed, _) => message.order_key(format!("{:?}", self.order_key())),
            (Sort::Scheduled, Some(delay)) => {
                message.queue(queue.clone()).deliver_at(SystemTime::now() + delay)
            }
            (_, Some(delay)) => message.queue(queue.clone()).delay(delay),
            (_, None) => message.queue(queue.clone()),
        }
    }

    /// `None` unless the message is intact.
    pub fn of(message: &Received) -> Option<Self> {
        let serial = Self(u64::from_le_bytes(*message.body().first_chunk()?));
        (*message.body() == serial.body() && message.tag() == Some(serial.tag())).then_some(serial)
    }
}

impl std::fmt::Debug for Serial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {} of producer {}", self.sort(), self.number(), self.producer())
    }
}

impl Group {
    pub fn name(self) -> &'static str {
        ["retrying", "tagged", "sql", "orderly", "listeners", "listeners"][self as usize]
    }

    pub fn subscriptions(self) -> Vec<Subscription> {
        match self {
            Self::Retrying => vec!["plain".into(), "held".into()],
            Self::Tagged => vec![Subscription::new("plain").tags(["rare"])],
            Self::Sql => vec![Subscription::new("held").sql("size >= 30 AND TAGS = 'common'")],
            Self::Orderly => vec!["keyed".into()],
            Self::FirstListener | Self::SecondListener => vec!["news".into()],
        }
    }

    pub fn wants(self, serial: Serial) -> bool {
        match (self, serial.topic()) {
            (Self::Retrying, "plain" | "held") | (Self::Orderly, "keyed") => true,
            (Self::FirstListener | Self::SecondListener, "news") => true,
            (Self::Tagged, "plain") => serial.tag() == "rare",
            (Self::Sql, "held") => serial.number() % 100 >= 30 && serial.tag() == "common",
            _ => false,
        }
    }
}
