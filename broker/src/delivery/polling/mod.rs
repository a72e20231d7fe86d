//! Delivery to clients that poll, rather than hold a stream.
//!
//! For each group and topic that is polled, one `desk` is a member of the group on behalf of them all. It keeps what
//! it is leased in `lines`, one for each order key, and hands messages out under tickets that run out.

mod desk;
mod lines;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mrmq_proto::v1::{self, StoredMessage};
use mrmq_proto::{names, require};
use mrmq_transport::access::{Principal, Resource, Right};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::desk::{Command, Ticket};
use crate::core::Core;
use crate::error::{Error, Result};
use crate::limits::MAX_LEASE;
use crate::limits::MAX_SESSIONS;

const MAX_BATCH_MESSAGES: usize = 32;
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_ID_BYTES: usize = 256;
const COMMAND_BACKLOG: usize = 1024;

/// By group, and then by topic.
#[derive(Default)]
pub(super) struct Desks(Mutex<BTreeMap<(String, String), mpsc::Sender<Command>>>);

#[derive(Clone)]
pub(crate) struct Poll {
    pub client: String,
    pub filter: v1::Filter,
    /// Taken as at least 1 and at most 32.
    pub max_messages: usize,
    /// How long to wait for a message; at most 30 s.
    pub wait: Duration,
    /// How long the messages stay hidden. With none, it is for as long as the client lives.
    pub lease: Option<Duration>,
    /// A client that repeats this never got the answer to the poll that first had it.
    pub attempt_id: Option<String>,
}

pub(crate) struct Polled {
    pub handle: String,
    /// Where it was first delivered from.
    pub queue: u32,
    /// Its body may be compressed.
    pub stored: StoredMessage,
}

/// The answer to a poll. If it is dropped before it is delivered, its messages go back at no cost.
#[derive(Default)]
pub(crate) struct Batch {
    pub messages: Vec<Polled>,
    undelivered: Option<(mpsc::Sender<Command>, Vec<Ticket>)>,
}

/// What a client says of a message that it was handed.
pub(crate) enum Verdict {
    Handled,
    Failed(v1::Failure),
    /// It is to stay hidden for this long from now, and then fail. Of a message that was hidden for as long as its
    /// client lived, that is how the client says that it has failed.
    Hide(Duration),
}

impl Batch {
    pub(crate) fn deliver(mut self) -> Vec<Polled> {
        self.undelivered = None;
        std::mem::take(&mut self.messages)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let Some((desk, tickets)) = self.undelivered.take() {
            // If the desk is too busy to hear of it, the tickets run out.
            drop(desk.try_send(Command::Undelivered(tickets)));
        }
    }
}

pub(crate) fn require_consumer(by: &Principal, group: &str, topic: &str) -> Result<()> {
    by.require(Right::Consume, Resource::Group(group))?;
    Ok(by.require(Right::Consume, Resource::Topic(topic))?)
}

fn stale() -> Error {
    Error::NotFound(
        "that handle is not, or is no longer, valid: its lease has ended, and the message may come again"
            .into(),
    )
}

impl Core {
    pub(crate) async fn poll(
        self: &Arc<Self>,
        by: &Principal,
        group: &str,
        topic: &str,
        mut poll: Poll,
    ) -> Result<Batch> {
        require_consumer(by, group, topic)?;
        names::check_group(group)?;
        names::check_readable_topic(topic)?;
        require!(
            poll.lease.is_none_or(|lease| !lease.is_zero() && lease <= MAX_LEASE),
            "a lease must be from 1 ms to 12 hours"
        );
        require!(
            poll.client.len().max(poll.attempt_id.as_ref().map_or(0, String::len)) <= MAX_ID_BYTES,
            "an id is over {MAX_ID_BYTES} bytes"
        );
        (poll.max_messages, poll.wait) =
            (poll.max_messages.clamp(1, MAX_BATCH_MESSAGES), poll.wait.min(MAX_WAIT));
        // The desk may be closing, and then the next one takes the poll.
        for _ in 0..2 {
            let (reply, batch) = oneshot::channel();
            drop(self.open_desk(group, topic)?.send(Command::Poll(poll.clone(), reply)).await);
            if let Ok(batch) = batch.await {
                return batch;
            }
        }
        Err(Error::TryAgain(format!("{topic} cannot be polled just now")))
    }

    fn open_desk(self: &Arc<Self>, group: &str, topic: &str) -> Result<mpsc::Sender<Command>> {
        let (mut desks, key) = (self.delivery.desks.0.lock(), (group.to_owned(), topic.to_owned()));
        if let Some(open) = desks.get(&key) {
            return Ok(open.clone());
        }
        if desks.len() >= MAX_SESSIONS {
            return Err(Error::Limit(format!("{MAX_SESSIONS} subscriptions are being polled already")));
        }
        if self.stop.is_cancelled() {
            return Err(Error::stopping());
        }
        let ((commands, mut inbox), core) = (mpsc::channel(COMMAND_BACKLOG), Arc::clone(self));
        desks.insert(key.clone(), commands.clone());
        let own = commands.clone();
        self.tasks.spawn(async move {
            desk::run(&core, &key.0, &key.1, own, &mut inbox).await;
            // Only now, or the next desk could hand out a key's later message while this one held an earlier.
            core.delivery.desks.0.lock().remove(&key);
        });
        Ok(commands)
    }

    /// The error is [`Error::NotFound`] for any handle that is not current, and nothing changes.
    pub(crate) async fn settle_polled(
        &self,
        by: &Principal,
        group: &str,
        topic: &str,
        handle: &str,
        verdict: Verdict,
    ) -> Result<()> {
        require_consumer(by, group, topic)?;
        require!(
            !matches!(verdict, Verdict::Hide(time) if time > MAX_LEASE),
            "a lease can be at most 12 hours"
        );
        let desk =
            self.delivery.desks.0.lock().get(&(group.into(), topic.into())).cloned().ok_or_else(stale)?;
        let (reply, outcome) = oneshot::channel();
        drop(desk.send(Command::Settle(handle.parse().map_err(|_| stale())?, verdict, reply)).await);
        outcome.await.unwrap_or_else(|_| Err(stale()))
    }

    /// Notes that a client of a group is alive, or that it has stopped.
    pub(crate) async fn note_poller(&self, by: &Principal, group: &str, client: &str, is_alive: bool) {
        let desks: Vec<_> = {
            let desks = self.delivery.desks.0.lock();
            desks
                .range((group.to_owned(), String::new())..)
                .take_while(|((of, _), _)| of == group)
                .filter(|((_, topic), _)| {
                    by.may(Right::Consume, Resource::Group(group)) && by.may_read(topic)
                })
                .map(|(_, desk)| desk.clone())
                .collect()
        };
        for desk in desks {
            drop(desk.send(Command::Presence { client: client.into(), is_alive }).await);
        }
    }
}
