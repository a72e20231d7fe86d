//! One member's stream: it takes reports in, and sends leases out as far as the member's credit allows.

use std::sync::Arc;

use futures_util::{FutureExt, Stream, StreamExt};
use mrmq_proto::limits::MAX_CREDIT_MESSAGES;
use mrmq_proto::v1::{self, ConsumeRequest, ConsumeResponse, Report};
use mrmq_proto::{Invalid, require};
use mrmq_transport::access::Principal;
use tokio::sync::mpsc;

use super::feed::{Feed, replaced_error};
use super::member::{Load, Member, Receipt};
use super::membership::{Departure, Membership};
use crate::clock::SteadyMs;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::offset_ranges;
use crate::limits::{MAX_CREDIT_BYTES, MAX_SUBSCRIPTIONS_PER_GROUP};

const FIRST_CREDIT: Load = Load { messages: 32, bytes: 4 << 20 };
/// So that a member that never stops reporting is still sent something.
const REQUESTS_PER_ROUND: usize = 64;

pub(crate) struct Session {
    feed: Feed,
    responses: mpsc::Sender<ConsumeResponse>,
    credit: Load,
    /// It has had its first request.
    has_begun: bool,
}

impl Session {
    /// Serves a member until it leaves, its stream ends, or the broker stops.
    pub(crate) async fn run(
        core: Arc<Core>,
        address: String,
        principal: Principal,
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
        let feed = Feed::new(Membership::join(core, Member::new(join, address, principal)).await?);
        let mut session = Self { feed, responses, credit: FIRST_CREDIT, has_begun: false };
        let outcome = session.serve(first, requests).await;
        let departure = match &outcome {
            Ok(departure) => *departure,
            Err(_) if session.feed.membership.member.replaced.is_cancelled() => Departure::Lost,
            Err(_) => Departure::Dismissed,
        };
        session.feed.leave(departure).await?;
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
        let (core, member) =
            (Arc::clone(&self.feed.membership.core), Arc::clone(&self.feed.membership.member));
        let mut catalog_changes = core.signals.catalog_version.subscribe();
        let stopping = core.stop.cancelled();
        let replaced = member.replaced.cancelled();
        tokio::pin!(stopping, replaced);
        if self.handle(first).await? {
            return Ok(Departure::Clean);
        }
        loop {
            self.expire_leases().await;
            let has_room = self.responses.capacity() > 0;
            if has_room {
                let response = self.feed.next(self.credit).await?;
                if response != ConsumeResponse::default() {
                    // Nobody else sends. If the member has gone, its leases are about to be freed.
                    drop(self.responses.try_send(response));
                }
            }
            let wake_at =
                member.first_deadline().min(if has_room { self.feed.wake_at } else { SteadyMs::NEVER });
            let mut request = tokio::select! {
                biased;
                () = &mut stopping => return Err(Error::stopping()),
                () = &mut replaced => return Err(replaced_error()),
                request = requests.next() => Some(request),
                () = member.bell.notified() => None,
                _ = catalog_changes.changed() => None,
                () = self.responses.closed() => return Ok(Departure::Lost),
                _ = self.responses.reserve(), if !has_room => None,
                () = self.feed.sleep_towards(wake_at) => None,
            };
            let mut handled = 0;
            while let Some(next) = request.take() {
                let Some(next) = next else { return Ok(Departure::Lost) };
                if self.handle(next?).await? {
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
    async fn handle(&mut self, request: ConsumeRequest) -> Result<bool> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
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
            self.feed.membership.unsubscribe(&unsubscribe);
        }
        require!(
            subscribe.len() <= MAX_SUBSCRIPTIONS_PER_GROUP,
            "a group can read at most {MAX_SUBSCRIPTIONS_PER_GROUP} topics"
        );
        let topics: Vec<_> = subscribe.iter().map(|subscription| subscription.topic.clone()).collect();
        let outcomes =
            if topics.is_empty() { Vec::new() } else { self.feed.membership.subscribe(subscribe).await };
        let mut subscribed = Vec::new();
        for (topic, outcome) in topics.into_iter().zip(outcomes) {
            subscribed.push(match outcome {
                Ok(start_time_ms) => v1::Subscribed { topic, refusal: None, start_time_ms },
                Err(error) if is_first => return Err(error),
                Err(error) => v1::Subscribed { topic, refusal: Some(error.into()), start_time_ms: None },
            });
        }
        if is_first || !subscribed.is_empty() {
            let consume_timeout_ms =
                self.feed.membership.with_group(|group| self.feed.membership.consume_timeout_ms(group));
            self.feed.announced_timeout_ms = consume_timeout_ms;
            let sent =
                self.responses.send(ConsumeResponse { consume_timeout_ms, subscribed, ..Default::default() });
            self.feed.membership.core.stop.run_until_cancelled(sent).await;
        }
        Ok(leave)
    }

    async fn apply_reports(&self, reports: Vec<Report>) -> Result<()> {
        let Membership { core, member, .. } = &self.feed.membership;
        let (mut setbacks, mut inherited) = (Vec::new(), Vec::new());
        let applied = self.feed.membership.with_group(|group| {
            let deadline = core.clock.steady_after(self.feed.membership.consume_timeout_ms(group));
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
        self.feed.membership.settle(setbacks).await;
        if !inherited.is_empty() && !member.join.orderly {
            self.apply_inherited(inherited).await?;
        }
        applied
    }

    /// Takes acknowledgements for what was leased before a restart, or by another broker of the group, as far as
    /// that broker's log agreed with this one.
    async fn apply_inherited(&self, acknowledged: Vec<(Receipt, Vec<v1::OffsetRange>)>) -> Result<()> {
        let lineage = Arc::clone(&self.feed.membership.core.state().lineage);
        let with_limits = self.feed.membership.core.read(move |log| {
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
        self.feed.membership.with_group(|group| {
            for (receipt, ranges, limit) in with_limits {
                if let Some(lane) = group.lane(receipt.queue, receipt.generation) {
                    offset_ranges(ranges).for_each(|range| lane.finish(range.start..range.end.min(limit)));
                }
            }
        });
        Ok(())
    }

    async fn expire_leases(&self) {
        let Membership { core, member, .. } = &self.feed.membership;
        if member.load().messages == 0 {
            return member.forget_deadlines();
        }
        let (now, mut setbacks) = (core.clock.steady(), Vec::new());
        if member.first_deadline() > now {
            return;
        }
        self.feed.membership.with_group(|group| {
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
        self.feed.membership.settle(setbacks).await;
    }
}
