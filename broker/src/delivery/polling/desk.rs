//! The task that serves all the polls of one group on one topic.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use mrmq_proto::limits::MAX_CREDIT_MESSAGES;
use mrmq_proto::v1::{self, ConsumeResponse};
use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use super::lines::{DeskMessage, Lines};
use super::{Batch, Poll, Polled, Verdict, stale};
use crate::clock::SteadyMs;
use crate::core::Core;
use crate::delivery::expiry::Expiry;
use crate::delivery::failure::{Cause, Fate, Setback};
use crate::delivery::feed::Feed;
use crate::delivery::lane::{Lane, SUSPICIOUS_LOSSES};
use crate::delivery::member::{Load, Member, Receipt};
use crate::delivery::membership::{Departure, Membership};
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::limits::{MAX_SESSIONS, PAGE_BYTES};

/// How far the desk looks in one queue, past order keys that are out, for a message that it can hand out.
const LOOK_AHEAD_MESSAGES: usize = 4096;
/// A client counts as connected for this long after a poll. Until then, another cannot change the filter.
const CONNECTED_MS: i64 = 30_000;
/// A client that has sent nothing for this long has died.
const CLIENT_SILENCE_MS: i64 = 60_000;
/// A lease that lasts for as long as its client lives ends after this all the same.
const LONGEST_RENEWAL_MS: u64 = 3 * 3_600_000;
/// After a client has said that it is stopping, its last acknowledgements may still be on their way.
const STOP_GRACE_MS: u64 = 1000;
/// Some clients ask for no wait at all before a retry.
const SHORTEST_RETRY: Duration = Duration::from_secs(1);
const ROLL_CALL_INTERVAL_MS: i64 = 1000;
const CLIENTS_SHOWN: usize = 16;

/// Names one handing-out of one message. It is random, so a stale, foreign or garbled one names nothing.
pub(super) type Ticket = Uuid;
type Answer<T> = oneshot::Sender<Result<T>>;

pub(super) enum Command {
    Poll(Poll, Answer<Batch>),
    Settle(Ticket, Verdict, Answer<()>),
    Undelivered(Vec<Ticket>),
    Presence { client: String, is_alive: bool },
}

/// A message that is hidden from polls.
struct Out {
    held: DeskMessage,
    until: SteadyMs,
    /// Whether it has failed when that time comes, and how.
    then: Option<v1::Failure>,
    /// The client whose life the lease follows.
    renewed_by: Option<Arc<str>>,
}

#[derive(Default)]
struct Client {
    polled_at: SteadyMs,
    heard_at: SteadyMs,
    /// The attempt id of its last poll that was answered, and the answer.
    last_attempt: Option<(String, Vec<Ticket>)>,
}

struct Desk<'a> {
    core: &'a Arc<Core>,
    topic: &'a str,
    feed: Feed,
    commands: mpsc::Sender<Command>,
    /// What it has subscribed with.
    filter: Option<v1::Filter>,
    polls: VecDeque<(Poll, SteadyMs, Answer<Batch>)>,
    lines: Lines,
    out: HashMap<Ticket, Out>,
    deadlines: BTreeSet<(SteadyMs, Ticket)>,
    clients: HashMap<Arc<str>, Client>,
    roll_call_at: SteadyMs,
}

fn failure(error: &str, retry_after: Duration) -> v1::Failure {
    v1::Failure {
        error: error.into(),
        retry_after_ms: Some(retry_after.as_millis() as u64),
        ..Default::default()
    }
}

/// Serves until nobody has polled for a while, or the broker stops.
pub(super) async fn run(
    core: &Arc<Core>,
    group: &str,
    topic: &str,
    commands: mpsc::Sender<Command>,
    inbox: &mut mpsc::Receiver<Command>,
) {
    let feed = match Membership::join(Arc::clone(core), Member::for_polls(group)).await {
        Ok(membership) => Feed::new(membership),
        Err(error) => {
            if let Some(Command::Poll(_, reply)) = inbox.recv().await {
                drop(reply.send(Err(error)));
            }
            return;
        }
    };
    let (filter, polls, lines, out, deadlines, clients, roll_call_at) = Default::default();
    let mut desk =
        Desk { core, topic, feed, commands, filter, polls, lines, out, deadlines, clients, roll_call_at };
    if let Err(error) = desk.serve(inbox).await {
        tracing::debug!(group, topic, "polling has ended: {error}");
    }
    drop(desk.feed.leave(Departure::Dismissed).await);
}

impl Desk<'_> {
    async fn serve(&mut self, inbox: &mut mpsc::Receiver<Command>) -> Result<()> {
        let (core, member) = (self.core, Arc::clone(&self.feed.membership.member));
        let mut catalog_changes = core.signals.catalog_version.subscribe();
        let mut commands = Vec::from_iter(inbox.recv().await);
        loop {
            for command in commands.drain(..) {
                self.obey(command).await;
            }
            let now = core.clock.steady();
            if now >= self.roll_call_at {
                self.call_roll(now);
            }
            self.end_overdue(now).await;
            self.finish_handled();
            let had_ready = self.lines.has_ready() && !self.is_paused();
            self.feed.passes_over = self.lines.queues_with_waiting(LOOK_AHEAD_MESSAGES);
            let leased = self.feed.next(self.credit()).await?;
            self.take_in(leased);
            self.answer_polls(now);
            if !self.polls.is_empty() && had_ready {
                // Those that are left were counting on messages that went to others.
                member.bell.notify_one();
            }
            if self.clients.is_empty() && self.polls.is_empty() && self.out.is_empty() {
                return Ok(());
            }
            let deadlines = self
                .polls
                .iter()
                .map(|(_, until, _)| *until)
                .chain(self.deadlines.first().map(|(until, _)| *until));
            let wake_at = deadlines.fold(self.roll_call_at.min(self.feed.wake_at), SteadyMs::min);
            tokio::select! {
                () = core.stop.cancelled() => return Err(Error::stopping()),
                _ = inbox.recv_many(&mut commands, 256) => {}
                () = member.bell.notified() => {}
                _ = catalog_changes.changed() => {}
                () = self.feed.sleep_towards(wake_at) => {}
            }
        }
    }

    /// It takes more only for polls that are waiting, so that it hoards little from other members.
    fn credit(&self) -> Load {
        let wanted: usize = self.polls.iter().map(|(poll, ..)| poll.max_messages).sum();
        // All that waits may be behind keys that are out, and then it looks twice as far each round.
        let more = match self.lines.has_ready() {
            _ if wanted == 0 => 0,
            true => wanted.saturating_sub(self.lines.waiting()),
            false => wanted.max(self.lines.waiting()).min(LOOK_AHEAD_MESSAGES),
        };
        let messages = self.feed.membership.member.load().messages + more as u64;
        Load { messages: messages.min(MAX_CREDIT_MESSAGES.into()), bytes: u64::MAX }
    }

    async fn obey(&mut self, command: Command) {
        match command {
            Command::Poll(poll, reply) => match self.admit(&poll).await {
                Ok(()) => {
                    let until = self.core.clock.steady_after(poll.wait.as_millis() as u64);
                    self.polls.push_back((poll, until, reply));
                }
                Err(error) => drop(reply.send(Err(error))),
            },
            Command::Settle(ticket, verdict, reply) => drop(reply.send(self.settle(ticket, verdict).await)),
            Command::Undelivered(tickets) => self.give_back(tickets),
            Command::Presence { client, is_alive: true } => {
                self.clients
                    .get_mut(&*client)
                    .into_iter()
                    .for_each(|known| known.heard_at = self.core.clock.steady());
            }
            Command::Presence { client, is_alive: false } => {
                self.end_polls(|poll| poll.client == client);
                if self.clients.remove(&*client).is_some() {
                    self.end_renewals(&client, self.core.clock.steady_after(STOP_GRACE_MS), Departure::Clean);
                }
            }
        }
    }

    /// They are answered with nothing.
    fn end_polls(&mut self, is_over: impl Fn(&Poll) -> bool) {
        for (poll, until, _) in self.polls.iter_mut().filter(|(poll, ..)| is_over(poll)) {
            (poll.max_messages, *until) = (0, SteadyMs(0));
        }
    }

    async fn admit(&mut self, poll: &Poll) -> Result<()> {
        if self.polls.len().max(self.clients.len()) >= MAX_SESSIONS {
            return Err(Error::Limit(format!(
                "{MAX_SESSIONS} clients are polling {} for this group already",
                self.topic
            )));
        }
        let (now, group) = (
            self.core.clock.steady(),
            self.core.state().catalog.groups.get(&self.feed.membership.group_name).cloned(),
        );
        self.core.require_serving(group.is_some_and(|group| group.settings.ordered()))?;
        if self.filter.as_ref() != Some(&poll.filter) {
            self.subscribe(poll, now).await?;
        }
        if poll.attempt_id.is_some() {
            self.end_polls(|earlier| {
                (&earlier.client, &earlier.attempt_id) == (&poll.client, &poll.attempt_id)
            });
        }
        let is_new = !self.clients.contains_key(&*poll.client);
        let client = self.clients.entry(poll.client.as_str().into()).or_default();
        (client.polled_at, client.heard_at) = (now, now);
        if let Some((_, lost)) = client.last_attempt.take_if(|(id, _)| poll.attempt_id.as_ref() == Some(id)) {
            self.give_back(lost);
        }
        if is_new {
            self.show_clients();
        }
        Ok(())
    }

    async fn subscribe(&mut self, poll: &Poll, now: SteadyMs) -> Result<()> {
        let parse =
            |filter| Filter::from_wire(filter).map_err(|error| mrmq_proto::Invalid(error.to_string()));
        let (wanted, held) = (parse(&poll.filter)?, self.filter.as_ref().map(parse).transpose()?);
        let is_connected = |(id, client): &(&Arc<str>, &Client)| {
            ***id != poll.client && now.0 - client.polled_at.0 < CONNECTED_MS
        };
        match (held, self.clients.iter().find(is_connected)) {
            (Some(held), _) if held == wanted => return Ok(()),
            (Some(held), Some((other, _))) => {
                return Err(Error::Conflict(format!(
                    "{other} polls {} with {held}, and this client asks for {wanted}; make them agree, use another group, or \
                     stop that one, which counts as connected for 30 s after its last poll",
                    self.topic
                )));
            }
            _ => {}
        }
        // Such clients have no revisions, so they go by the group's.
        let membership = &self.feed.membership;
        let revision = self
            .core
            .state()
            .catalog
            .subscription(&membership.group_name, self.topic)
            .map_or(0, |found| found.terms.revision);
        let subscription = v1::Subscription {
            topic: self.topic.into(),
            filter: Some(poll.filter.clone()),
            start: None,
            revision,
            keeps_stored_terms: false,
        };
        membership
            .subscribe(vec![subscription])
            .await
            .into_iter()
            .try_for_each(|outcome| outcome.map(drop))?;
        self.filter = Some(poll.filter.clone());
        self.withdraw(|_| true);
        Ok(())
    }

    fn take_in(&mut self, response: ConsumeResponse) {
        if !response.warnings.is_empty() {
            // It may be standing by, so the next poll subscribes anew.
            self.filter = None;
        }
        let revoked: BTreeSet<_> =
            response.revoked.iter().filter_map(|receipt| Receipt::decode(receipt)).collect();
        if !revoked.is_empty() {
            self.withdraw(|receipt| revoked.contains(receipt));
        }
        let now = self.core.clock.steady();
        for v1::Lease { receipt, queue, messages, .. } in response.leases {
            let Some(receipt) = Receipt::decode(&receipt) else { continue };
            for held in messages.into_iter().map(|stored| DeskMessage::new(receipt, queue, stored)) {
                let retry_at = self.in_lane(&held, |lane| Some(lane.failing.get(&held.offset())?.retry_at));
                match retry_at.flatten().filter(|retry_at| *retry_at > now) {
                    Some(until) => {
                        self.lines.add_as_out(&held);
                        self.hide(Uuid::new_v4(), Out { held, until, then: None, renewed_by: None });
                    }
                    None => self.lines.add(held),
                }
            }
        }
    }

    /// `None` if the message's queue has been reset or deleted.
    fn in_lane<T>(&self, held: &DeskMessage, act: impl FnOnce(&mut Lane) -> T) -> Option<T> {
        self.feed
            .membership
            .with_group(|group| group.lane(held.receipt.queue, held.receipt.generation).map(act))
    }

    /// Gives back to their lanes the messages that wait under some receipts.
    fn withdraw(&mut self, is_revoked: impl Fn(&Receipt) -> bool) {
        for held in self.lines.withdraw(is_revoked) {
            let (member, offset) = (&self.feed.membership.member, held.offset());
            self.in_lane(&held, |lane| lane.take_back(member, held.receipt.turn, offset..offset + 1));
        }
    }

    fn is_paused(&self) -> bool {
        self.feed.membership.with_group(|group| group.paused)
    }

    fn answer_polls(&mut self, now: SteadyMs) {
        let group = self.core.state().catalog.groups.get(&self.feed.membership.group_name).cloned();
        let (is_ordered, is_paused) = (group.is_some_and(|group| group.settings.ordered()), self.is_paused());
        for (poll, until, reply) in
            std::mem::take(&mut self.polls).into_iter().filter(|(.., reply)| !reply.is_closed())
        {
            let taken =
                if is_paused { Vec::new() } else { self.take_unexpired(poll.max_messages, is_ordered) };
            if taken.is_empty() && now < until {
                self.polls.push_back((poll, until, reply));
            } else {
                drop(reply.send(Ok(self.hand_out(poll, taken))));
            }
        }
    }

    /// A message can pass its maximum age while it waits here, behind its order key or for a poll.
    fn take_unexpired(&mut self, max_messages: usize, is_ordered: bool) -> Vec<DeskMessage> {
        let state = self.core.store.state();
        let max_age =
            self.core.config.max_age_of(state.catalog.live_topic(self.topic).map(|(topic, _)| &topic.layout));
        loop {
            let taken = self.lines.take(max_messages, PAGE_BYTES, is_ordered);
            let Some(max_age) = max_age.filter(|_| !taken.is_empty()) else { return taken };
            let expiry = Expiry::now(self.core, max_age);
            let (expired, unexpired): (Vec<_>, Vec<_>) =
                taken.into_iter().partition(|held| expiry.covers_store_time(held.stored.store_time_ms));
            for held in expired {
                self.in_lane(&held, |lane| lane.expire_leased(held.offset()));
                self.lines.finish(&held);
            }
            if !unexpired.is_empty() {
                return unexpired;
            }
        }
    }

    fn hand_out(&mut self, poll: Poll, taken: Vec<DeskMessage>) -> Batch {
        let until = self
            .core
            .clock
            .steady_after(poll.lease.map_or(LONGEST_RENEWAL_MS, |lease| lease.as_millis() as u64));
        let renewed_by = poll.lease.is_none().then(|| Arc::from(poll.client.as_str()));
        let (mut messages, mut tickets) = (Vec::new(), Vec::new());
        for held in taken {
            let (queue, stored) = (
                held.queue.or(held.stored.origin.as_ref().map(|origin| origin.queue)).unwrap_or(0),
                held.stored.clone(),
            );
            let ticket = self.hide(
                Uuid::new_v4(),
                Out {
                    held,
                    until,
                    then: Some(failure("its lease ran out", Duration::ZERO)),
                    renewed_by: renewed_by.clone(),
                },
            );
            messages.push(Polled { handle: ticket.simple().to_string(), queue, stored });
            tickets.push(ticket);
        }
        if let Some(client) = self.clients.get_mut(&*poll.client) {
            client.polled_at = self.core.clock.steady();
            if let Some(id) = poll.attempt_id.filter(|_| !tickets.is_empty()) {
                client.last_attempt = Some((id, tickets.clone()));
            }
        }
        Batch { messages, undelivered: (!tickets.is_empty()).then(|| (self.commands.clone(), tickets)) }
    }

    fn hide(&mut self, ticket: Ticket, out: Out) -> Ticket {
        self.deadlines.insert((out.until, ticket));
        self.out.insert(ticket, out);
        ticket
    }

    fn reclaim(&mut self, ticket: Ticket) -> Option<Out> {
        self.out.remove(&ticket).inspect(|out| _ = self.deadlines.remove(&(out.until, ticket)))
    }

    /// Whether the message is still this desk's, and not one that a reset or an operator has taken.
    fn is_leased(&self, held: &DeskMessage) -> bool {
        self.in_lane(held, |lane| lane.is_leased(held.offset())) == Some(true)
    }

    fn give_back(&mut self, tickets: Vec<Ticket>) {
        for ticket in tickets {
            match self.reclaim(ticket) {
                Some(Out { held, .. }) if self.is_leased(&held) => self.lines.put_back(held),
                Some(Out { held, .. }) => self.lines.finish(&held),
                None => {}
            }
        }
    }

    async fn settle(&mut self, ticket: Ticket, verdict: Verdict) -> Result<()> {
        let now = self.core.clock.steady();
        let is_current = self.out.get(&ticket).is_some_and(|out| now < out.until);
        let out = is_current.then(|| self.reclaim(ticket)).flatten().ok_or_else(stale)?;
        match verdict {
            Verdict::Handled => {
                let is_leased = self.is_leased(&out.held);
                self.lines.acknowledge(out.held);
                self.finish_handled();
                return if is_leased { Ok(()) } else { Err(stale()) };
            }
            Verdict::Failed(failure) => self.fail(vec![(out.held, failure)]).await,
            Verdict::Hide(time) if out.renewed_by.is_some() => {
                self.fail(vec![(
                    out.held,
                    failure("its listener reported a failure", time.max(SHORTEST_RETRY)),
                )])
                .await;
            }
            Verdict::Hide(time) => {
                _ = self
                    .hide(ticket, Out { until: self.core.clock.steady_after(time.as_millis() as u64), ..out })
            }
        }
        Ok(())
    }

    fn finish_handled(&mut self) {
        for held in self.lines.take_handled() {
            self.in_lane(&held, |lane| lane.finish(held.offset()..held.offset() + 1));
        }
    }

    async fn end_overdue(&mut self, now: SteadyMs) {
        let mut failures = Vec::new();
        while let Some(&(_, ticket)) = self.deadlines.first().filter(|(until, _)| *until <= now) {
            match self.out.get_mut(&ticket).and_then(|out| out.then.take()) {
                Some(failure) => failures.extend(self.reclaim(ticket).map(|out| (out.held, failure))),
                None => self.give_back(vec![ticket]),
            }
        }
        self.fail(failures).await;
    }

    /// Logs failures. A message with an order key keeps its place, and its line waits with it.
    async fn fail(&mut self, failures: Vec<(DeskMessage, v1::Failure)>) {
        if failures.is_empty() {
            return;
        }
        let (mut failed, mut setbacks) = (Vec::new(), Vec::new());
        let policy = self.feed.membership.with_group(|group| {
            for (held, failure) in failures {
                let Some(lane) = group
                    .lane(held.receipt.queue, held.receipt.generation)
                    .filter(|lane| lane.is_leased(held.offset()))
                else {
                    self.lines.finish(&held);
                    continue;
                };
                setbacks.push(Setback {
                    in_place: held.has_order_key(),
                    ..lane.setback(held.offset(), Cause::Reported(failure))
                });
                failed.push(held);
            }
            group.policy.clone()
        });
        for (mut held, (setback, fate)) in failed.into_iter().zip(self.core.settle(policy, setbacks).await) {
            self.in_lane(&held, |lane| lane.settle_leased(setback.offset, &fate));
            match fate {
                Fate::Done => self.lines.finish(&held),
                Fate::InPlace(failing) => {
                    held.stored.attempt =
                        held.stored.attempt.saturating_add(failing.failures - setback.failures_here);
                    self.hide(
                        Uuid::new_v4(),
                        Out { held, until: failing.retry_at, then: None, renewed_by: None },
                    );
                }
            }
        }
    }

    /// Ends at `until` the leases that lasted for as long as a client lived.
    fn end_renewals(&mut self, client: &str, until: SteadyMs, departure: Departure) {
        let has_died = matches!(departure, Departure::Lost);
        let its: Vec<_> = self
            .out
            .iter()
            .filter(|(_, out)| out.renewed_by.as_deref() == Some(client))
            .map(|(ticket, _)| *ticket)
            .collect();
        for ticket in its {
            let Some(mut out) = self.reclaim(ticket) else { continue };
            // It may only have been prefetched, so the first few deaths cost it nothing.
            out.held.losses = out.held.losses.saturating_add(has_died.into());
            let then = (has_died && out.held.losses > SUSPICIOUS_LOSSES)
                .then(|| failure("its consumer died or was cut off, repeatedly", Duration::ZERO));
            self.hide(ticket, Out { until, then, ..out });
        }
        self.show_clients();
    }

    /// Forgets the clients that have died, or that hold nothing and have stopped polling.
    fn call_roll(&mut self, now: SteadyMs) {
        self.roll_call_at = SteadyMs(now.0 + ROLL_CALL_INTERVAL_MS);
        let is_quiet = |client: &Client| now.0 - client.polled_at.0 >= CONNECTED_MS;
        if !self.clients.values().any(is_quiet) {
            return;
        }
        let holders: BTreeSet<_> = self.out.values().filter_map(|out| out.renewed_by.clone()).collect();
        let is_gone = |id: &Arc<str>, client: &mut Client| {
            is_quiet(client) && (!holders.contains(id) || now.0 - client.heard_at.0 >= CLIENT_SILENCE_MS)
        };
        let gone: Vec<_> = self.clients.extract_if(is_gone).map(|(id, _)| id).collect();
        for client in gone.iter().filter(|client| holders.contains(*client)) {
            self.end_renewals(client, now, Departure::Lost);
        }
        self.show_clients();
    }

    fn show_clients(&self) {
        let Membership { member, .. } = &self.feed.membership;
        let shown = self.clients.keys().take(CLIENTS_SHOWN).map(|id| id.to_string()).collect();
        self.feed.membership.with_group(|group| group.seat(member).map(|seat| seat.clients = shown));
    }
}
