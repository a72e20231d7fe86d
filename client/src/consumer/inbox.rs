//! Where leased messages wait for handlers, and where what became of them waits for the brokers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use mrmq_proto::v1::{self, ConsumeResponse, OffsetRange, Report, StoredMessage};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Failure;

/// A broker gives an orderly queue to another member after 10 s of silence or more. A process that has been
/// frozen for this long must assume that it has.
pub(super) const FREEZE_LIMIT: Duration = Duration::from_secs(8);

/// Where some messages came from, and how to report on them.
#[derive(Debug)]
pub(super) struct Source {
    pub broker: Arc<str>,
    pub topic: String,
    /// `None` for the group's retries.
    pub queue: Option<u32>,
    pub consume_timeout: Duration,
    receipt: Bytes,
    lane: usize,
}

/// Messages of one queue, taken to be handled together.
pub(super) struct Taken {
    pub source: Arc<Source>,
    pub messages: SmallVec<[StoredMessage; 1]>,
}

pub(super) enum Verdict {
    Handled,
    Failed(Failure),
    /// Given back untried.
    Released,
}

/// One queue of one broker.
#[derive(Default)]
struct Lane {
    post: usize,
    /// None of these is empty.
    waiting: VecDeque<(Arc<Source>, std::vec::IntoIter<StoredMessage>)>,
    /// Taken, and not yet settled.
    running: usize,
    is_ready: bool,
    /// Orderly only: the broker has taken back whatever else has this receipt.
    spent_receipt: Bytes,
    reports: Vec<Report>,
}

/// The reports for one broker.
struct Post {
    broker: Arc<str>,
    /// Wakes the present session's reporter. It also tells that session from earlier ones.
    bell: Arc<Notify>,
    is_rung: bool,
    lanes_with_reports: Vec<usize>,
    /// When the session last showed that the process is running.
    awake_at: Instant,
    consume_timeout: Duration,
}

#[derive(Default)]
struct State {
    orderly: bool,
    is_closed: bool,
    lanes: Vec<Lane>,
    lane_indexes: BTreeMap<(usize, String, Option<u32>), usize>,
    /// The lanes that have a message to take, in turn.
    ready: VecDeque<usize>,
    running: usize,
    posts: Vec<Post>,
}

pub(super) struct Inbox {
    state: Mutex<State>,
    work: Notify,
    idle: Notify,
}

/// One session's use of the inbox. Once it has ended, its calls do nothing.
#[derive(Clone)]
pub(super) struct Mailbox {
    inbox: Arc<Inbox>,
    post: usize,
    pub bell: Arc<Notify>,
}

impl Inbox {
    pub(super) fn new(orderly: bool) -> Self {
        Self {
            state: Mutex::new(State { orderly, ..State::default() }),
            work: Notify::new(),
            idle: Notify::new(),
        }
    }

    /// Reports that an earlier session did not send are left for this one.
    pub(super) fn open(self: &Arc<Self>, broker: &str) -> Mailbox {
        let (mut state, bell) = (self.state.lock(), Arc::new(Notify::new()));
        let post = state.posts.iter().position(|post| *post.broker == *broker).unwrap_or_else(|| {
            let (bell, lanes_with_reports, consume_timeout) = Default::default();
            state.posts.push(Post {
                broker: broker.into(),
                bell,
                is_rung: false,
                lanes_with_reports,
                awake_at: Instant::now(),
                consume_timeout,
            });
            state.posts.len() - 1
        });
        state.end_session(post, Arc::clone(&bell));
        // Until the broker has taken the member in, a report sent to it could be lost.
        state.posts[post].is_rung = true;
        Mailbox { inbox: Arc::clone(self), post, bell }
    }

    /// Waits for up to `max` messages. `None` once the inbox is closed.
    pub(super) async fn take(&self, max: usize) -> Option<Taken> {
        loop {
            if let Some(taken) = self.try_take(max) {
                return taken;
            }
            let mut work = std::pin::pin!(self.work.notified());
            work.as_mut().enable();
            if let Some(taken) = self.try_take(max) {
                return taken;
            }
            work.await;
        }
    }

    /// `None` if there is nothing yet.
    pub(super) fn try_take(&self, max: usize) -> Option<Option<Taken>> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Some(None);
        }
        let taken = state.take(max)?;
        let has_more = !state.ready.is_empty();
        drop(state);
        // Each taker wakes the next, so that a slow handler holds up nothing, and no more wake than have work.
        if has_more {
            self.work.notify_one();
        }
        Some(Some(taken))
    }

    pub(super) fn settle(&self, source: &Source, verdicts: impl IntoIterator<Item = (u64, Verdict)>) {
        let mut state = self.state.lock();
        for (offset, verdict) in verdicts {
            state.settle(source, offset, verdict);
        }
        state.ring(source.lane);
        let (became_ready, is_drained) =
            (state.mark_if_ready(source.lane), state.is_closed && state.running == 0);
        drop(state);
        if became_ready {
            self.work.notify_one();
        }
        if is_drained {
            self.idle.notify_one();
        }
    }

    /// Nothing more is taken.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.work.notify_waiters();
    }

    /// Whether a broker has ever leased anything to this consumer.
    pub(super) fn has_used(&self, broker: &str) -> bool {
        let state = self.state.lock();
        state.lanes.iter().any(|lane| *state.posts[lane.post].broker == *broker)
    }

    pub(super) fn running(&self) -> usize {
        self.state.lock().running
    }

    /// After [`Self::close`], waits for all that was taken to be settled.
    pub(super) async fn drained(&self) {
        while self.running() > 0 {
            self.idle.notified().await;
        }
    }
}

impl Mailbox {
    fn with_state<T>(&self, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.inbox.state.lock();
        Arc::ptr_eq(&state.posts[self.post].bell, &self.bell).then(|| act(&mut state))
    }

    /// Notes that the process is running. Returns false if it may have lost its orderly queues by being frozen.
    pub(super) fn stay_awake(&self) -> bool {
        let awake = self.with_state(|state| {
            let (now, post) = (Instant::now(), &mut state.posts[self.post]);
            let is_safe = !state.orderly || now - post.awake_at < FREEZE_LIMIT;
            post.awake_at = if is_safe { now } else { post.awake_at };
            is_safe
        });
        awake.unwrap_or(false)
    }

    /// Takes the timeout, the revocations and the leases out of a response.
    pub(super) fn receive(&self, response: &mut ConsumeResponse) {
        self.with_state(|state| {
            if response.consume_timeout_ms > 0 {
                state.posts[self.post].consume_timeout = Duration::from_millis(response.consume_timeout_ms);
            }
            if !response.revoked.is_empty() {
                response.revoked.sort_unstable();
                (0..state.lanes.len()).for_each(|lane| state.give_back(self.post, lane, &response.revoked));
            }
            response.leases.drain(..).for_each(|lease| state.add(self.post, lease));
        });
        self.inbox.work.notify_one();
    }

    /// `None` once the session has ended.
    pub(super) fn take_reports(&self) -> Option<Vec<Report>> {
        self.with_state(|State { posts, lanes, .. }| {
            posts[self.post].is_rung = false;
            let mut reports = Vec::new();
            posts[self.post]
                .lanes_with_reports
                .drain(..)
                .for_each(|lane| reports.append(&mut lanes[lane].reports));
            reports
        })
    }

    /// Drops what no handler has started on, since the broker frees it.
    pub(super) fn end(&self) {
        self.with_state(|state| state.end_session(self.post, Arc::default()));
        self.bell.notify_one();
    }
}

impl State {
    fn end_session(&mut self, post: usize, next_bell: Arc<Notify>) {
        self.lanes.iter_mut().filter(|lane| lane.post == post).for_each(|lane| lane.waiting.clear());
        let post = &mut self.posts[post];
        (post.bell, post.is_rung, post.awake_at) = (next_bell, false, Instant::now());
    }

    fn add(&mut self, post: usize, lease: v1::Lease) {
        let v1::Lease { receipt, topic, queue, messages } = lease;
        let lane = *self.lane_indexes.entry((post, topic.clone(), queue)).or_insert_with(|| {
            self.lanes.push(Lane { post, ..Lane::default() });
            self.lanes.len() - 1
        });
        if !messages.is_empty() && self.lanes[lane].spent_receipt != receipt {
            let Post { broker, consume_timeout, .. } = &self.posts[post];
            // The receipt is copied so that it does not keep the whole response alive.
            let receipt = Bytes::copy_from_slice(&receipt);
            let source = Source {
                broker: Arc::clone(broker),
                topic,
                queue,
                consume_timeout: *consume_timeout,
                receipt,
                lane,
            };
            self.lanes[lane].waiting.push_back((Arc::new(source), messages.into_iter()));
            self.mark_if_ready(lane);
        }
    }

    fn mark_if_ready(&mut self, index: usize) -> bool {
        let lane = &mut self.lanes[index];
        let becomes_ready =
            !lane.is_ready && !lane.waiting.is_empty() && (!self.orderly || lane.running == 0);
        if becomes_ready {
            lane.is_ready = true;
            self.ready.push_back(index);
        }
        becomes_ready
    }

    fn take(&mut self, max: usize) -> Option<Taken> {
        loop {
            let index = self.ready.pop_front()?;
            let lane = &mut self.lanes[index];
            lane.is_ready = false;
            if self.orderly && self.posts[lane.post].awake_at.elapsed() >= FREEZE_LIMIT {
                // The session is about to see this too, and end.
                continue;
            }
            let Some(source) = lane.waiting.front().map(|(source, _)| Arc::clone(source)) else { continue };
            let mut messages = SmallVec::<[StoredMessage; 1]>::new();
            while let Some((_, waiting)) = lane
                .waiting
                .front_mut()
                .filter(|(next, _)| messages.len() < max && next.receipt == source.receipt)
            {
                messages.extend(waiting.by_ref().take(max - messages.len()));
                lane.waiting.pop_front_if(|(_, waiting)| waiting.len() == 0);
            }
            lane.running += messages.len();
            self.running += messages.len();
            let started = &mut self.report(&source).started;
            messages.iter().for_each(|message| extend(started, message.offset));
            self.mark_if_ready(index);
            return Some(Taken { source, messages });
        }
    }

    fn report(&mut self, source: &Source) -> &mut Report {
        let lane = &mut self.lanes[source.lane];
        if lane.reports.is_empty() {
            self.posts[lane.post].lanes_with_reports.push(source.lane);
        }
        let index =
            lane.reports.iter().position(|report| report.receipt == source.receipt).unwrap_or_else(|| {
                lane.reports.push(Report { receipt: source.receipt.clone(), ..Report::default() });
                lane.reports.len() - 1
            });
        &mut lane.reports[index]
    }

    fn ring(&mut self, lane: usize) {
        let post = &mut self.posts[self.lanes[lane].post];
        if !std::mem::replace(&mut post.is_rung, true) {
            post.bell.notify_one();
        }
    }

    fn settle(&mut self, source: &Source, offset: u64, verdict: Verdict) {
        self.running -= 1;
        self.lanes[source.lane].running -= 1;
        let report = self.report(source);
        match verdict {
            Verdict::Handled => return extend(&mut report.acknowledged, offset),
            Verdict::Failed(Failure(failure)) => report.failed.push(v1::Failure { offset, ..failure }),
            Verdict::Released => extend(&mut report.released, offset),
        }
        self.spend(source);
    }

    /// After an orderly message is not handled, the broker takes back all behind it.
    fn spend(&mut self, source: &Source) {
        if self.orderly {
            let lane = &mut self.lanes[source.lane];
            lane.waiting.retain(|(waiting, _)| waiting.receipt != source.receipt);
            lane.spent_receipt = source.receipt.clone();
        }
    }

    /// Releases a lane's waiting messages that have one of these receipts, which are sorted.
    fn give_back(&mut self, post: usize, lane: usize, receipts: &[Bytes]) {
        if self.lanes[lane].post != post {
            return;
        }
        let waiting = std::mem::take(&mut self.lanes[lane].waiting).into_iter();
        let (revoked, kept) = waiting
            .partition::<VecDeque<_>, _>(|(source, _)| receipts.binary_search(&source.receipt).is_ok());
        self.lanes[lane].waiting = kept;
        for (source, messages) in revoked {
            let released = &mut self.report(&source).released;
            messages.for_each(|message| extend(released, message.offset));
            self.spend(&source);
            self.ring(lane);
        }
    }
}

fn extend(ranges: &mut Vec<OffsetRange>, offset: u64) {
    match ranges.last_mut() {
        Some(last) if last.end == offset => last.end = offset.saturating_add(1),
        _ => ranges.push((offset..offset.saturating_add(1)).into()),
    }
}
