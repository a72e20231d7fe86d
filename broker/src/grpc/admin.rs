//! The `Admin` service.

use mrmq_proto::v1::admin_server::Admin;
use mrmq_proto::v1::find_messages_request::Wanted as Asked;
use mrmq_proto::v1::reset_group_request::To;
use mrmq_proto::v1::start_position::Position;
use mrmq_proto::v1::{self, TopicLayout};
use mrmq_store::Offset;
use mrmq_transport::access::{EVERY_TOPIC, Principal, Resource, Right};
use tonic::{Request, Status};

use super::audit::{Operator, by_force};
use super::{Reply, Service, given, reply};
use crate::admin::{Reset, ResetTo, Search, Selection, Wanted};
use crate::spread::Safety;
use crate::state::EVERY_OFFSET;
use crate::topics::Creator;

/// A layout's queues, for the log.
fn queues_of(layout: &TopicLayout) -> String {
    let shards = layout.shards.iter().map(|shard| format!("{} queues on {}", shard.queues, shard.broker));
    shards.collect::<Vec<_>>().join(", ")
}

#[tonic::async_trait]
impl Admin for Service {
    async fn create_topic(&self, request: Request<v1::CreateTopicRequest>) -> Reply<TopicLayout> {
        let by = Operator::of(&request);
        let v1::CreateTopicRequest { topic, queues, on_first_send } = request.into_inner();
        if on_first_send {
            by.principal.require(Right::Send, Resource::Topic(&topic))?;
            return reply(self.0.create_topic(&topic, Creator::FirstSend).await);
        }
        by.principal.require(Right::Admin, Resource::Topic(&topic))?;
        let existed = self.0.store.state().catalog.live_topic(&topic).is_some();
        let layout = self.0.create_topic(&topic, Creator::Operator(queues)).await?;
        if !existed {
            by.log(format_args!("created the topic {topic}, with {}", queues_of(&layout)));
        }
        reply(Ok(layout))
    }

    async fn update_topic(&self, request: Request<v1::UpdateTopicRequest>) -> Reply<TopicLayout> {
        let by = Operator::of(&request);
        let v1::UpdateTopicRequest { topic, queues, force } = request.into_inner();
        by.principal.require(Right::Admin, Resource::Topic(&topic))?;
        let layout = self.0.update_topic(&topic, queues, force).await?;
        by.log(format_args!("updated the topic {topic} to {}{}", queues_of(&layout), by_force(force)));
        reply(Ok(layout))
    }

    async fn delete_topic(&self, request: Request<v1::TopicRequest>) -> Reply<TopicLayout> {
        let by = Operator::of(&request);
        let v1::TopicRequest { topic, force } = request.into_inner();
        by.principal.require(Right::Admin, Resource::Topic(&topic))?;
        let tombstone = self.0.delete_topic(&by.principal, &topic, Safety::of_flag(force)).await?;
        by.log(format_args!("deleted the topic {topic}{}", by_force(force)));
        reply(Ok(tombstone))
    }

    async fn describe_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::TopicStatus> {
        Principal::of(&request).require_sight(&request.get_ref().topic)?;
        reply(self.0.describe_topic(request.into_inner().topic).await)
    }

    async fn set_retention(&self, request: Request<v1::SetRetentionRequest>) -> Reply<TopicLayout> {
        let by = Operator::of(&request);
        let v1::SetRetentionRequest { topic, retention } = request.into_inner();
        by.principal.require(Right::Admin, Resource::Topic(&topic))?;
        let layout = self.0.set_retention(&topic, retention.unwrap_or_default()).await?;
        by.log(format_args!(
            "set the retention of the topic {topic} to {:?}",
            layout.retention.unwrap_or_default()
        ));
        reply(Ok(layout))
    }

    async fn find_messages(&self, request: Request<v1::FindMessagesRequest>) -> Reply<v1::FoundMessages> {
        let by = Principal::of(&request);
        let v1::FindMessagesRequest { topic, wanted, since_ms, until_ms, limit } = request.into_inner();
        let wanted = match wanted
            .ok_or_else(|| Status::invalid_argument("give an id, a key or a place to look for"))?
        {
            Asked::Id(id) => Wanted::Id(id),
            Asked::Key(key) => Wanted::Key(key),
            Asked::Place(v1::Place { queue, offset }) => Wanted::Place { queue, offset: Offset(offset) },
        };
        let times_ms = since_ms.unwrap_or(i64::MIN)..until_ms.unwrap_or(i64::MAX);
        reply(self.0.find(&by, Search { wanted, topic: given(topic), times_ms, limit }).await)
    }

    async fn get_usage(&self, request: Request<v1::GetUsageRequest>) -> Reply<v1::Usage> {
        reply(self.0.usage(&Principal::of(&request)).await)
    }

    async fn put_group(&self, request: Request<v1::PutGroupRequest>) -> Reply<v1::GroupSettings> {
        let by = Operator::of(&request);
        let v1::PutGroupRequest { group, settings, create } = request.into_inner();
        self.0.require_group(&by.principal, Right::Admin, &group)?;
        let settings = self.0.put_group(group.clone(), settings.unwrap_or_default(), create).await?;
        by.log(format_args!("set the group {group} to {settings:?}"));
        reply(Ok(settings))
    }

    async fn list_groups(&self, request: Request<v1::ListGroupsRequest>) -> Reply<v1::GroupList> {
        reply(Ok(v1::GroupList { groups: self.0.list_groups(&Principal::of(&request)) }))
    }

    async fn describe_group(&self, request: Request<v1::GroupRequest>) -> Reply<v1::GroupStatus> {
        self.0.require_group(&Principal::of(&request), Right::Consume, &request.get_ref().group)?;
        reply(self.0.describe_group(&request.get_ref().group).await)
    }

    async fn reset_group(&self, request: Request<v1::ResetGroupRequest>) -> Reply<v1::Moves> {
        let by = Operator::of(&request);
        let v1::ResetGroupRequest { group, topic, queue, to, dry_run, force, drop_retries } =
            request.into_inner();
        self.0.require_group(&by.principal, Right::Admin, &group)?;
        let to = match to.ok_or_else(|| {
            Status::invalid_argument("the reset has no target; give a position or an offset")
        })? {
            To::Offset(offset) => ResetTo::Offset(Offset(offset)),
            To::Position(start) => match start.position {
                Some(Position::TimeMs(time_ms)) => ResetTo::TimeMs(time_ms),
                Some(Position::Last(true)) => ResetTo::Last,
                Some(Position::Last(false)) | None => ResetTo::Offset(Offset(0)),
            },
        };
        let selection = Selection { group, topic: given(topic), queue };
        let reset =
            Reset { to, safety: Safety::of_flag(force), drops_retries: drop_retries, is_dry_run: dry_run };
        let moves = self.0.reset_group(&selection, reset).await?;
        if !dry_run {
            let skipped: u64 = moves.moves.iter().map(|moved| moved.skipped).sum();
            let dropped = if drop_retries { moves.retries } else { 0 };
            by.log(format_args!(
                "reset {selection} to {to}{}, skipping {skipped} unread messages and dropping {dropped} retries",
                by_force(force)
            ));
        }
        reply(Ok(moves))
    }

    async fn skip_blocked(&self, request: Request<v1::SkipBlockedRequest>) -> Reply<v1::Moves> {
        let by = Operator::of(&request);
        let v1::SkipBlockedRequest { group, topic, queue } = request.into_inner();
        self.0.require_group(&by.principal, Right::Admin, &group)?;
        let selection = Selection { group, topic: given(topic), queue };
        let moves = self.0.skip_blocked(&selection).await?;
        if !moves.is_empty() {
            by.log(format_args!("skipped {} messages that blocked {selection}", moves.len()));
        }
        reply(Ok(v1::Moves { moves, retries: 0 }))
    }

    async fn delete_group(&self, request: Request<v1::GroupRequest>) -> Reply<v1::DeleteGroupResponse> {
        let by = Operator::of(&request);
        let v1::GroupRequest { group, force } = request.into_inner();
        self.0.require_group(&by.principal, Right::Admin, &group)?;
        self.0.delete_group(&by.principal, &group, Safety::of_flag(force)).await?;
        by.log(format_args!("deleted the group {group}{}", by_force(force)));
        reply(Ok(v1::DeleteGroupResponse {}))
    }

    async fn subscribe_group(
        &self,
        request: Request<v1::SubscribeGroupRequest>,
    ) -> Reply<v1::SubscribeGroupResponse> {
        let by = Operator::of(&request);
        let v1::SubscribeGroupRequest { group, subscription, orderly } = request.into_inner();
        self.0.require_group(&by.principal, Right::Admin, &group)?;
        let subscription = subscription.unwrap_or_default();
        let topic = subscription.topic.clone();
        let is_new = self.0.subscribe_group(&by.principal, &group, subscription, orderly).await?;
        by.log(format_args!("subscribed the group {group} to the topic {topic}"));
        reply(Ok(v1::SubscribeGroupResponse { is_new }))
    }

    async fn unsubscribe_group(
        &self,
        request: Request<v1::UnsubscribeGroupRequest>,
    ) -> Reply<v1::UnsubscribeGroupResponse> {
        let by = Operator::of(&request);
        let v1::UnsubscribeGroupRequest { group, topic, force } = request.into_inner();
        self.0.require_group(&by.principal, Right::Admin, &group)?;
        self.0.unsubscribe_group(&by.principal, &group, &topic, Safety::of_flag(force)).await?;
        by.log(format_args!("unsubscribed the group {group} from the topic {topic}{}", by_force(force)));
        reply(Ok(v1::UnsubscribeGroupResponse {}))
    }

    async fn list_dead_letters(
        &self,
        request: Request<v1::ListDeadLettersRequest>,
    ) -> Reply<v1::DeadLetterPage> {
        let by = Principal::of(&request);
        self.0.require_group(&by, Right::Consume, &request.get_ref().group)?;
        reply(
            self.0
                .list_dead_letters(&by, &request.get_ref().group, Offset(request.get_ref().from_offset))
                .await,
        )
    }

    async fn clear_dead_letters(
        &self,
        request: Request<v1::ClearDeadLettersRequest>,
    ) -> Reply<v1::ClearDeadLettersResponse> {
        let by = Operator::of(&request);
        let v1::ClearDeadLettersRequest { group, resend, message_ids, offsets } = request.into_inner();
        self.0.require_group(&by.principal, Right::Admin, &group)?;
        let offsets = offsets.map_or(EVERY_OFFSET, |offsets| Offset(offsets.start)..Offset(offsets.end));
        let page = self
            .0
            .clear_dead_letters(group.clone(), resend, message_ids.into_iter().collect(), offsets)
            .await?;
        if page.cleared > 0 {
            let done = if resend { "resent" } else { "purged" };
            by.log(format_args!("{done} {} dead letters of the group {group}", page.cleared));
        }
        reply(Ok(page))
    }

    async fn list_transactions(
        &self,
        request: Request<v1::ListTransactionsRequest>,
    ) -> Reply<v1::TransactionPage> {
        let by = Principal::of(&request);
        let v1::ListTransactionsRequest { producer_group, after_handle } = request.into_inner();
        let page = self
            .0
            .list_transactions(&by, given(producer_group).as_deref(), given(after_handle).as_deref())
            .await;
        reply(page.map(|transactions| v1::TransactionPage { transactions }))
    }

    async fn promote(&self, request: Request<v1::PromoteRequest>) -> Reply<v1::PromoteResponse> {
        let by = Operator::of(&request);
        by.principal.require(Right::Admin, EVERY_TOPIC)?;
        let request = request.into_inner();
        let term = self.0.promote(request).await?;
        let alone = if request.alone { ", to go on alone" } else { "" };
        by.log(format_args!("made this broker the master at term {term}{alone}{}", by_force(request.force)));
        reply(Ok(v1::PromoteResponse { term }))
    }

    async fn set_standing(&self, request: Request<v1::BrokerGroup>) -> Reply<v1::BrokerGroup> {
        let by = Operator::of(&request);
        by.principal.require(Right::Admin, EVERY_TOPIC)?;
        let group = request.into_inner();
        self.0.set_standing(group.clone()).await?;
        let done = match group.standing() {
            v1::Standing::Active => "admitted",
            v1::Standing::ReadOnly => "drained",
            v1::Standing::Retired => "retired",
        };
        by.log(format_args!("{done} the broker group {}", group.name));
        reply(Ok(group))
    }

    async fn check_retirement(
        &self,
        request: Request<v1::CheckRetirementRequest>,
    ) -> Reply<v1::CheckRetirementResponse> {
        let by = Principal::of(&request);
        by.require(Right::Admin, EVERY_TOPIC)?;
        reply(self.0.check_retirement(&by).await.map(|()| v1::CheckRetirementResponse {}))
    }

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Reply<v1::BrokerStatus> {
        reply(Ok(self.0.status()))
    }
}
