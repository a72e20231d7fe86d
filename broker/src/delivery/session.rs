//! One member's stream: it takes reports in, and sends leases out as far as the member's credit allows.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt};
use mrmq_proto::limits::MAX_CREDIT_MESSAGES;
use mrmq_proto::v1::{self, ConsumeRequest, ConsumeResponse, Report};
use mrmq_proto::{Invalid, require};
use mrmq_store::TopicId;
use tokio::sync::mpsc;

use super::fetch::{Claim, Obstacle, Page, read_pages};
use super::group::LiveGroup;
use super::member::{Load, Receipt};
use super::membership::{Departure, Membership};
use crate::clock::SteadyMs;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::offset_ranges;
use crate::limits::{MAX_CREDIT_BYTES, MAX_SUBSCRIPTIONS_PER_GROUP, PAGE_BYTES, PAGE_MESSAGES};

const FIRST_CREDIT: Load = Load { messages: 32, bytes: 4 << 20 };
const PAGE: Load = Load { messages: PAGE_MESSAGES as u64, bytes: PAGE_BYTES as u64 };
/// A response draws on at most this many lanes. The rest have their turn in the next.
const LANES_PER_ROUND: usize = 16;
/// The longest sleep while something has a deadline, and so how late a jump in time is noticed.
const LONGEST_SLEEP_MS: i64 = 100;
/// So that a member that never stops reporting is still sent something.
const REQUESTS_PER_ROUND: usize = 64;

pub(crate) struct Session {
    membership: Membership,
    responses: mpsc::Sender<ConsumeResponse>,
    credit: Load,
    /// The member's leases are one suspect message, and it gets no more until that is settled.
    holds_suspect: bool,
    /// Where in its lanes the next round begins.
    next_lane: usize,
    /// The topics whose new messages ring its bell, as of this many assignments.
    listening: (BTreeSet<TopicId>, u64),
    announced_timeout_ms: u64,
    /// When something that it waits for falls due.
    wake_at: SteadyMs,
}

impl Session {
    /// Serves a member until it leaves, its stream ends, or the broker stops.
    pub(crate) async fn run(
        core: Arc<Core>,
        address: String,
        mut requests: impl Stream<Item = Result<ConsumeRequest>> + Unpin,
        responses: mpsc::Sender<ConsumeResponse>,
    ) -> Result<()> {
        let Some(first) = core.stop.run_until_cancelled(requests.next()).await.flatten() else {
            return Ok(());
        };
        let mut first = first?;
        let join = first
            .join
            .take()
            .ok_or_else(|| Invalid("the first request has no join; name the group there".into()))?;
        let mut session = Self {
            membership: Membership::join(core, join, address).await?,
            responses,
            credit: FIRST_CREDIT,
            holds_suspect: false,
            next_lane: 0,
            listening: Default::default(),
            announced_timeout_ms: 0,
            wake_at: SteadyMs::NEVER,
        };
        let outcome = session.serve(first, requests).await;
        session.listen_to(BTreeSet::new());
        let departure = match &outcome {
            Ok(departure) => *departure,
            Err(_) if session.membership.member.replaced.is_cancelled() => Departure::Lost,
            Err(_) => Departure::Dismissed,
        };
        session.membership.leave(departure).await?;
        match outcome? {
            Departure::Clean => Ok(()),
            _ => Err(Error::TryAgain("the stream ended without `leave`".into())),
        }
    }

    async fn serve(
        &mut self,
        first: ConsumeRequest,
        mut requests: impl Stream<Item = Result<ConsumeRequest>> + Unpin,
    ) -> Result<Departure> {
        let (core, member) = (Arc::clone(&self.membership.core), Arc::clone(&self.membership.member));
        let mut catalog_changes = core.signals.catalog_version.subscribe();
        let stopping = core.stop.cancelled();
        let replaced = member.replaced.cancelled();
        tokio::pin!(stopping, replaced);
        if self.handle(first, true).await? {
            return Ok(Departure::Clean);
        }
        loop {
            self.expire_leases().await;
            let has_room = self.responses.capacity() > 0;
            if has_room && self.respond().await? {
                member.bell.notify_one();
            }
            let wake_at = member.first_deadline().min(if has_room { self.wake_at } else { SteadyMs::NEVER });
            let sleep_ms = wake_at.0.saturating_sub(core.clock.steady().0).clamp(1, LONGEST_SLEEP_MS);
            let mut request = tokio::select! {
                biased;
                () = &mut stopping => return Err(Error::stopping()),
                () = &mut replaced => return Err(replaced_error()),
                request = requests.next() => Some(request),
                () = member.bell.notified() => None,
                _ = catalog_changes.changed() => None,
                () = self.responses.closed() => return Ok(Departure::Lost),
                _ = self.responses.reserve(), if !has_room => None,
                () = async { tokio::time::sleep(Duration::from_millis(sleep_ms as u64)).await }, if wake_at != SteadyMs::NEVER => None,
            };
            let mut handled = 0;
            while let Some(next) = request.take() {
                let Some(next) = next else { return Ok(Departure::Lost) };
                if self.handle(next?, false).await? {
                    return Ok(Departure::Clean);
                }
                handled += 1;
                if handled < REQUESTS_PER_ROUND {
                    request = requests.next().now_or_never();
                }
            }
        }
    }

    /// Returns whether the member leaves.
    async fn handle(&mut self, request: ConsumeRequest, is_first: bool) -> Result<bool> {
        let ConsumeRequest { join, credit, reports, unsubscribe, subscribe, leave } = request;
        require!(
            join.is_none(),
            "only the first request may have a join; open another stream for another group"
        );
        if let Some(v1::Credit { messages, bytes }) = credit {
            require!(
                messages <= MAX_CREDIT_MESSAGES,
                "a credit can be at most {MAX_CREDIT_MESSAGES} messages, not {messages}"
            );
            require!(messages == 0 || bytes > 0, "the credit has no bytes; set both messages and bytes");
            self.credit = Load { messages: messages.into(), bytes: bytes.min(MAX_CREDIT_BYTES) };
        }
        self.apply_reports(reports).await?;
        if !unsubscribe.is_empty() {
            self.membership.unsubscribe(&unsubscribe);
        }
        require!(
            subscribe.len() <= MAX_SUBSCRIPTIONS_PER_GROUP,
            "a group can read at most {MAX_SUBSCRIPTIONS_PER_GROUP} topics"
        );
        let topics: Vec<_> = subscribe.iter().map(|subscription| subscription.topic.clone()).collect();
        let outcomes =
            if topics.is_empty() { Vec::new() } else { self.membership.subscribe(subscribe).await };
        let mut subscribed = Vec::new();
        for (topic, outcome) in topics.into_iter().zip(outcomes) {
            subscribed.push(match outcome {
                Ok(start_time_ms) => v1::Subscribed { topic, refusal: None, start_time_ms },
                Err(error) if is_first => return Err(error),
                Err(error) => v1::Subscribed { topic, refusal: Some(error.into()), start_time_ms: None },
            });
        }
        if is_first || !subscribed.is_empty() {
            let consume_timeout_ms = self.membership.with_group(|group| self.consume_timeout_ms(group));
            self.announced_timeout_ms = consume_timeout_ms;
            let sent =
                self.responses.send(ConsumeResponse { consume_timeout_ms, subscribed, ..Default::default() });
            self.membership.core.stop.run_until_cancelled(sent).await;
        }
        Ok(leave)
    }

    fn consume_timeout_ms(&self, group: &LiveGroup) -> u64 {
        group
            .policy
            .consume_timeout_ms(self.membership.member.join.retry.as_ref().unwrap_or(&Default::default()))
    }

    async fn apply_reports(&self, reports: Vec<Report>) -> Result<()> {
        let Membership { core, member, .. } = &self.membership;
        let (mut setbacks, mut inherited) = (Vec::new(), Vec::new());
        let applied = self.membership.with_group(|group| {
            let deadline = core.clock.steady_after(self.consume_timeout_ms(group));
            reports.into_iter().try_for_each(|report| {
                let receipt = Receipt::decode(&report.receipt);
                let receipt = receipt
                    .ok_or_else(|| Invalid("a report's receipt is not one; copy it from the lease".into()))?;
                if !group.has_issued(receipt) {
                    inherited.push((receipt, report.acknowledged));
                } else if let Some(lane) = group.lane(receipt.queue, receipt.generation) {
                    lane.apply(member, receipt.turn, report, deadline, &mut setbacks);
                }
                Ok(())
            })
        });
        self.membership.settle(setbacks).await;
        if !inherited.is_empty() && !member.join.orderly {
            self.apply_inherited(inherited).await?;
        }
        applied
    }

    /// Takes acknowledgements for what was leased before a restart, or by another broker of the group, as far as
    /// that broker's log agreed with this one.
    async fn apply_inherited(&self, acknowledged: Vec<(Receipt, Vec<v1::OffsetRange>)>) -> Result<()> {
        let lineage = Arc::clone(&self.membership.core.state().lineage);
        let with_limits = self.membership.core.read(move |log| {
            let limit = |(receipt, ranges): (Receipt, _)| {
                Some((
                    receipt,
                    ranges,
                    log.offset_at_position(receipt.queue, lineage.end_of_epoch(receipt.issuer.epoch)?),
                ))
            };
            Ok(acknowledged.into_iter().filter_map(limit).collect::<Vec<_>>())
        });
        let with_limits = with_limits.await?;
        self.membership.with_group(|group| {
            for (receipt, ranges, limit) in with_limits {
                if let Some(lane) = group.lane(receipt.queue, receipt.generation) {
                    offset_ranges(ranges).for_each(|range| lane.finish(range.start..range.end.min(limit)));
                }
            }
        });
        Ok(())
    }

    async fn expire_leases(&self) {
        let Membership { core, member, .. } = &self.membership;
        if member.load().messages == 0 {
            return member.forget_deadlines();
        }
        let (now, mut setbacks) = (core.clock.steady(), Vec::new());
        if member.first_deadline() > now {
            return;
        }
        self.membership.with_group(|group| {
            member.forget_deadlines();
            let lanes = group.lanes.values_mut();
            let ended: Vec<_> = lanes
                .filter_map(|lane| {
                    Some((lane.key, lane.cursor.generation, lane.expire(member, now, &mut setbacks)?))
                })
                .collect();
            let receipts: Vec<_> = ended
                .into_iter()
                .map(|(queue, generation, turn)| group.receipt(queue, generation, turn))
                .collect();
            group.seat(member).into_iter().for_each(|seat| seat.revoked.extend(&receipts));
        });
        self.membership.settle(setbacks).await;
    }

    /// Sends at most one response. Returns whether there may be more to send at once.
    async fn respond(&mut self) -> Result<bool> {
        let group = self.membership.group();
        let (core, member) = (Arc::clone(&self.membership.core), Arc::clone(&self.membership.member));
        let room = self.credit.less(member.load()).map(|room| room.min(PAGE));
        let claims = Arc::new(self.claim(group.lock().current(&core), room)?);
        let mut pages = Vec::new();
        if let Some(room) = room.filter(|_| !claims.is_empty()) {
            let (claims, expand) = (Arc::clone(&claims), !member.join.accepts_compressed);
            pages = core.read(move |log| Ok(read_pages(log, &claims, room.bytes, expand))).await?;
        }
        let response = self.lease(group.lock().current(&core), &claims, pages);
        if response != ConsumeResponse::default() {
            // There is room, and nobody else sends. If the member has gone, its leases are about to be freed.
            drop(self.responses.try_send(response));
        }
        Ok(!claims.is_empty())
    }

    /// Sets aside up to `room` from the member's lanes, taking them in turn.
    fn claim(&mut self, group: &mut LiveGroup, room: Option<Load>) -> Result<Vec<Claim>> {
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

        let (now, share, mut offers) = (core.clock.steady(), self.credit.share(seat.lanes.len()), Vec::new());
        let in_turn = seat
            .lanes
            .iter()
            .enumerate()
            .cycle()
            .skip(self.next_lane.min(seat.lanes.len()))
            .take(seat.lanes.len());
        for (index, queue) in in_turn {
            let Some(lane) = group.lanes.get_mut(queue) else { continue };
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
        Ok(offers
            .into_iter()
            .filter_map(|(queue, offer)| Some(group.lanes.get_mut(&queue)?.claim(&member, offer, limit)))
            .collect())
    }

    /// Leases what was read, and adds all else that the member has yet to be told.
    fn lease(&mut self, group: &mut LiveGroup, claims: &[Claim], pages: Vec<Page>) -> ConsumeResponse {
        let Membership { core, member, .. } = &self.membership;
        let (mut response, mut damage) = (ConsumeResponse::default(), Vec::new());
        let timeout_ms = self.consume_timeout_ms(group);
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

fn replaced_error() -> Error {
    Error::Conflict("a newer stream has joined with this member id; give each member its own".into())
}
