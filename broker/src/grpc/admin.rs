//! The `Admin` and `Peer` services.

use mrmq_proto::access::{EVERY_TOPIC, Principal, Resource, Right};
use mrmq_proto::v1::admin_server::Admin;
use mrmq_proto::v1::find_messages_request::Wanted as Asked;
use mrmq_proto::v1::peer_server::Peer;
use mrmq_proto::v1::reset_group_request::To;
use mrmq_proto::v1::start_position::Position;
use mrmq_proto::v1::{self, TopicLayout};
use mrmq_store::Offset;
use tonic::{Request, Status};

use super::{Reply, Service, given, reply};
use crate::admin::{ResetTo, Search, Selection, Wanted};
use crate::state::EVERY_OFFSET;
use crate::topics::{Adopt, Creator};

#[tonic::async_trait]
impl Admin for Service {
    async fn create_topic(&self, request: Request<v1::CreateTopicRequest>) -> Reply<TopicLayout> {
        let right = if request.get_ref().on_first_send { Right::Send } else { Right::Admin };
        Principal::of(&request).require(right, Resource::Topic(&request.get_ref().topic))?;
        let v1::CreateTopicRequest { topic, queues, on_first_send } = request.into_inner();
        let creator = if on_first_send { Creator::FirstSend } else { Creator::Operator(queues) };
        reply(self.0.create_topic(&topic, creator).await)
    }

    async fn update_topic(&self, request: Request<v1::UpdateTopicRequest>) -> Reply<TopicLayout> {
        Principal::of(&request).require(Right::Admin, Resource::Topic(&request.get_ref().topic))?;
        let v1::UpdateTopicRequest { topic, queues, force } = request.into_inner();
        reply(self.0.update_topic(&topic, queues, force).await)
    }

    async fn delete_topic(&self, request: Request<v1::TopicRequest>) -> Reply<TopicLayout> {
        Principal::of(&request).require(Right::Admin, Resource::Topic(&request.get_ref().topic))?;
        reply(self.0.delete_topic(&request.get_ref().topic).await)
    }

    async fn describe_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::TopicStatus> {
        Principal::of(&request).require_sight(&request.get_ref().topic)?;
        reply(self.0.describe_topic(request.into_inner().topic).await)
    }

    async fn set_retention(&self, request: Request<v1::SetRetentionRequest>) -> Reply<TopicLayout> {
        Principal::of(&request).require(Right::Admin, Resource::Topic(&request.get_ref().topic))?;
        let v1::SetRetentionRequest { topic, retention } = request.into_inner();
        reply(self.0.set_retention(&topic, retention.unwrap_or_default()).await)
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
        self.0.require_group(&Principal::of(&request), Right::Admin, &request.get_ref().group)?;
        let v1::PutGroupRequest { group, settings, create } = request.into_inner();
        reply(self.0.put_group(group, settings.unwrap_or_default(), create).await)
    }

    async fn list_groups(&self, request: Request<v1::ListGroupsRequest>) -> Reply<v1::GroupList> {
        reply(Ok(v1::GroupList { groups: self.0.list_groups(&Principal::of(&request)) }))
    }

    async fn describe_group(&self, request: Request<v1::GroupRequest>) -> Reply<v1::GroupStatus> {
        self.0.require_group(&Principal::of(&request), Right::Consume, &request.get_ref().group)?;
        reply(self.0.describe_group(&request.get_ref().group).await)
    }

    async fn reset_group(&self, request: Request<v1::ResetGroupRequest>) -> Reply<v1::Moves> {
        self.0.require_group(&Principal::of(&request), Right::Admin, &request.get_ref().group)?;
        let v1::ResetGroupRequest { group, topic, queue, to, dry_run } = request.into_inner();
        let to = match to.ok_or_else(|| {
            Status::invalid_argument("the reset has no target; give a position or an offset")
        })? {
            To::Offset(offset) => ResetTo::Offset(Offset(offset)),
            To::Position(start) => match start.position {
                Some(Position::TimeMs(time_ms)) => ResetTo::TimeMs(time_ms),
                Some(Position::Last(true)) => ResetTo::Offset(Offset(u64::MAX)),
                Some(Position::Last(false)) | None => ResetTo::Offset(Offset(0)),
            },
        };
        let moves = self.0.reset_group(&Selection { group, topic: given(topic), queue }, to, dry_run).await;
        reply(moves.map(|moves| v1::Moves { moves }))
    }

    async fn skip_blocked(&self, request: Request<v1::SkipBlockedRequest>) -> Reply<v1::Moves> {
        self.0.require_group(&Principal::of(&request), Right::Admin, &request.get_ref().group)?;
        let v1::SkipBlockedRequest { group, topic, queue } = request.into_inner();
        reply(
            self.0
                .skip_blocked(&Selection { group, topic: given(topic), queue })
                .await
                .map(|moves| v1::Moves { moves }),
        )
    }

    async fn delete_group(&self, request: Request<v1::GroupRequest>) -> Reply<v1::DeleteGroupResponse> {
        self.0.require_group(&Principal::of(&request), Right::Admin, &request.get_ref().group)?;
        reply(self.0.delete_group(&request.get_ref().group).await.map(|()| v1::DeleteGroupResponse {}))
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
        self.0.require_group(&Principal::of(&request), Right::Admin, &request.get_ref().group)?;
        let v1::ClearDeadLettersRequest { group, resend, message_ids, offsets } = request.into_inner();
        let offsets = offsets.map_or(EVERY_OFFSET, |offsets| Offset(offsets.start)..Offset(offsets.end));
        reply(self.0.clear_dead_letters(group, resend, message_ids.into_iter().collect(), offsets).await)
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
        Principal::of(&request).require(Right::Admin, EVERY_TOPIC)?;
        reply(self.0.promote(request.into_inner()).await.map(|term| v1::PromoteResponse { term }))
    }

    async fn set_standing(&self, request: Request<v1::BrokerGroup>) -> Reply<v1::BrokerGroup> {
        Principal::of(&request).require(Right::Admin, EVERY_TOPIC)?;
        reply(
            self.0
                .set_standing(request.get_ref().clone(), Adopt::Always)
                .await
                .map(|()| request.into_inner()),
        )
    }

    async fn get_status(&self, _: Request<v1::GetStatusRequest>) -> Reply<v1::BrokerStatus> {
        reply(Ok(self.0.status()))
    }
}

#[tonic::async_trait]
impl Peer for Service {
    async fn put_layout(&self, request: Request<v1::PutLayoutRequest>) -> Reply<TopicLayout> {
        let v1::PutLayoutRequest { layout, only_if_absent } = request.into_inner();
        let adopt = if only_if_absent { Adopt::IfAbsent } else { Adopt::Always };
        reply(self.0.put_layout(layout.unwrap_or_default(), adopt).await)
    }

    async fn release_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::DrainTopicResponse> {
        self.0.keyed_holds.release(&request.get_ref().topic);
        reply(Ok(v1::DrainTopicResponse {}))
    }

    async fn drain_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::DrainTopicResponse> {
        reply(self.0.drain_topic(&request.get_ref().topic).await.map(|()| v1::DrainTopicResponse {}))
    }
}
