//! Leasing to one member: claim free offsets in its lanes, read them, and lease what was read.

use std::collections::BTreeSet;
use std::sync::Arc;

use mrmq_proto::v1::{self, ConsumeResponse};
use mrmq_store::{QueueKey, TopicId};

use super::expiry::Expiry;
use super::fetch::{Claim, Obstacle, Page, read_pages};
use super::group::LiveGroup;
use super::member::{Load, Receipt};
use super::membership::{Departure, Membership};
use crate::clock::SteadyMs;
use crate::error::{Error, Result};
use crate::limits::{PAGE_BYTES, PAGE_MESSAGES};

const PAGE: Load = Load { messages: PAGE_MESSAGES as u64, bytes: PAGE_BYTES as u64 };
/// A round draws on at most this many lanes. The rest have their turn in the next.
const LANES_PER_ROUND: usize = 16;
/// The longest sleep while something has a deadline, and so how late a jump in time is noticed.
const LONGEST_SLEEP_MS: i64 = 100;

pub(super) struct Feed {
    pub membership: Membership,
    pub announced_timeout_ms: u64,
    /// When something in its lanes falls due.
    pub wake_at: SteadyMs,
    /// Queues that it wants no more of for now.
    pub passes_over: BTreeSet<QueueKey>,
    /// The member's leases are one suspect message, and it gets no more until that is settled.
    holds_suspect: bool,
    /// Where in its lanes the next round begins.
    next_lane: usize,
    /// The topics whose new messages ring its bell, as of this many assignments.
    listening: (BTreeSet<TopicId>, u64),
}

impl Feed {
    pub(super) fn new(membership: Membership) -> Self {
        Self {
            membership,
            announced_timeout_ms: 0,
            wake_at: SteadyMs::NEVER,
            passes_over: BTreeSet::new(),
            holds_suspect: false,
            next_lane: 0,
            listening: Default::default(),
        }
    }

    /// Leases one round, so that the member holds at most `credit`. If there may be more, it rings the member's bell.
    pub(super) async fn next(&mut self, credit: Load) -> Result<ConsumeResponse> {
        let group = self.membership.group();
        let (core, member) = (Arc::clone(&self.membership.core), Arc::clone(&self.membership.member));
        let room = credit.less(member.load()).map(|room| room.min(PAGE));
        let claims = Arc::new(self.claim(group.lock().current(&core), room, credit)?);
        let mut pages = Vec::new();
        if let Some(room) = room.filter(|_| !claims.is_empty()) {
            let (claims, expand) = (Arc::clone(&claims), !member.join.accepts_compressed);
            pages = match claims.iter().all(|claim| claim.is_fresh) {
                true => read_pages(core.store.reader(), &claims, room.bytes, expand),
                false => core.read(move |log| Ok(read_pages(log, &claims, room.bytes, expand))).await?,
            };
            member.bell.notify_one();
        }
        Ok(self.lease(group.lock().current(&core), &claims, pages))
    }

    /// Sleeps until a time, or not so long that a jump of the clock would be missed.
    pub(super) async fn sleep_towards(&self, time: SteadyMs) {
        if time == SteadyMs::NEVER {
            return std::future::pending().await;
        }
        let sleep_ms =
            time.0.saturating_sub(self.membership.core.clock.steady().0).clamp(1, LONGEST_SLEEP_MS);
        tokio::time::sleep(std::time::Duration::from_millis(sleep_ms as u64)).await;
    }

    pub(super) async fn leave(mut self, departure: Departure) -> Result<()> {
        self.listen_to(BTreeSet::new());
        self.membership.leave(departure).await
    }

    /// Sets aside up to `room` from the member's lanes, taking them in turn.
    fn claim(&mut self, group: &mut LiveGroup, room: Option<Load>, credit: Load) -> Result<Vec<Claim>> {
        let (core, member) = (Arc::clone(&self.membership.core), Arc::clone(&self.membership.member));
        let seat = group
            .seats
            .get(&member.join.member_id)
            .filter(|seat| seat.member == member)
            .ok_or_else(replaced_error)?;
        if seat.is_dismissed {
            return Err(Error::TryAgain(
                "what this member reads has been deleted or has moved; join again".into(),
            ));
        }
        if std::mem::replace(&mut self.listening.1, group.assignments) != group.assignments {
            self.listen_to(seat.lanes.iter().map(|queue| queue.topic).collect());
        }
        let is_busy = member.load().messages > 0;
        self.holds_suspect &= is_busy;
        self.wake_at = SteadyMs::NEVER;
        let Some(room) = room.filter(|_| !self.holds_suspect) else { return Ok(Vec::new()) };

        let (now, share, mut offers) = (core.clock.steady(), credit.share(seat.lanes.len()), Vec::new());
        let in_turn = seat
            .lanes
            .iter()
            .enumerate()
            .cycle()
            .skip(self.next_lane.min(seat.lanes.len()))
            .take(seat.lanes.len());
        for (index, queue) in in_turn {
            let Some(lane) = group.lanes.get_mut(queue).filter(|_| !self.passes_over.contains(queue)) else {
                continue;
            };
            let offer = lane.offer(&member, core.store.reader().end_offset(*queue), share, now);
            self.wake_at = self.wake_at.min(lane.wake_at);
            let Some(offer) = offer else { continue };
            if offer.alone && is_busy {
                // Nothing more is leased until the member is free to take the suspect.
                self.next_lane = index;
                return Ok(Vec::new());
            }
            let is_last = offer.alone || offers.len() + 1 == LANES_PER_ROUND.min(room.messages as usize);
            offers.retain(|_| !offer.alone);
            offers.push((*queue, offer));
            self.next_lane = index + 1;
            if is_last {
                break;
            }
        }
        let limit = Load { messages: room.messages / offers.len().max(1) as u64, ..room.share(offers.len()) };
        let claim = |(queue, offer)| {
            let lane = group.lanes.get_mut(&queue)?;
            let expiry = lane.max_age.map(|max_age| Expiry::now(&core, max_age));
            Some(Claim { expiry, ..lane.claim(&member, offer, limit) })
        };
        Ok(offers.into_iter().filter_map(claim).collect())
    }

    /// Leases what was read, and adds all else that the member has yet to be told.
    fn lease(&mut self, group: &mut LiveGroup, claims: &[Claim], pages: Vec<Page>) -> ConsumeResponse {
        let Membership { core, member, .. } = &self.membership;
        let (mut response, mut damage) = (ConsumeResponse::default(), Vec::new());
        let timeout_ms = self.membership.consume_timeout_ms(group);
        if std::mem::replace(&mut self.announced_timeout_ms, timeout_ms) != timeout_ms {
            response.consume_timeout_ms = timeout_ms;
        }
        for (claim, page) in claims.iter().zip(pages) {
            let generation = claim.terms.stored.generation;
            let Some(lane) = group.lane(claim.queue, generation) else { continue };
            if !lane.end_claim(member, claim) {
                continue;
            }
            let (topic, queue) = (lane.cursor.topic.clone(), lane.cursor.queue);
            if let Some(Obstacle::Damaged(error)) =
                page.obstacle.as_ref().filter(|_| !lane.failing.contains_key(&page.end))
            {
                damage.push(format!(
                    "a message of {topic} cannot be read, and `mrmq group skip` passes over it: {error}"
                ));
            }
            let deadline =
                if member.join.prefetches { SteadyMs::NEVER } else { core.clock.steady_after(timeout_ms) };
            let (turn, messages) = lane.lease(member, claim, page, deadline, core.clock.steady());
            if !messages.is_empty() {
                core.metrics.delivered.inc_by(messages.len() as u64);
                self.holds_suspect |= claim.alone;
                response.leases.push(v1::Lease {
                    receipt: group.receipt(claim.queue, generation, turn).encode(),
                    topic,
                    queue,
                    messages,
                });
            }
        }
        if let Some(seat) = group.seat(member) {
            for warning in damage {
                tracing::error!("{warning}");
                seat.warn(warning);
            }
            response.revoked = std::mem::take(&mut seat.revoked).into_iter().map(Receipt::encode).collect();
            response.warnings = std::mem::take(&mut seat.warnings);
        }
        response
    }

    fn listen_to(&mut self, topics: BTreeSet<TopicId>) {
        let (signals, bell) = (&self.membership.core.signals, &self.membership.member.bell);
        self.listening.0.difference(&topics).for_each(|topic| signals.stop_listening(*topic, bell));
        topics.difference(&self.listening.0).for_each(|topic| signals.listen(*topic, bell));
        self.listening.0 = topics;
    }
}

pub(super) fn replaced_error() -> Error {
    Error::Conflict("a newer stream has joined with this member id; give each member its own".into())
}
