//! Managing consumer groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use mrmq_proto::v1::{self, GroupSettings, GroupStatus, GroupSummary, Move, reset_group_request::To};

use super::{Admin, ByBroker};
use crate::routes::Broker;
use crate::{Result, StartFrom};

/// Some of a group's queues. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Only this topic's.
    pub topic: Option<String>,
    /// Only this broker's.
    pub broker: Option<String>,
    /// Only the queue with this number.
    pub queue: Option<u32>,
}

impl Selection {
    /// On the wire, an empty name would select every topic.
    fn checked(self) -> Result<Self> {
        self.topic.as_deref().map(mrmq_proto::names::check_readable_topic).transpose()?;
        Ok(self)
    }
}

/// Where [`Admin::reset_group`] moves a group to.
#[derive(Clone, Copy, Debug)]
pub enum ResetTo {
    /// The first message, the end, or a time.
    Position(StartFrom),
    /// An offset. One past a queue's end means its end.
    Offset(u64),
}

impl Admin {
    /// Creates a group if need be, and replaces the settings that are set in `settings`.
    pub async fn create_group(&self, group: &str, settings: GroupSettings) -> Result<()> {
        let request = v1::PutGroupRequest { group: group.into(), settings: Some(settings), create: true };
        self.change(None, call!(put_group, request.clone())).await.map(drop)
    }

    /// Replaces the settings that are set in `settings`. A member's own settings override these.
    pub async fn update_group(&self, group: &str, settings: GroupSettings) -> Result<()> {
        // A broker that has not met the group yet needs the settings too.
        self.describe_group(group).await?;
        let request = v1::PutGroupRequest {
            group: group.into(),
            settings: Some(settings),
            create: !group.contains('@'),
        };
        self.change(None, call!(put_group, request.clone())).await.map(drop)
    }

    /// Stops leasing messages to a group. Its members stay connected.
    pub async fn pause_group(&self, group: &str) -> Result<()> {
        self.update_group(group, GroupSettings { paused: Some(true), ..Default::default() }).await
    }

    /// Undoes [`Self::pause_group`].
    pub async fn resume_group(&self, group: &str) -> Result<()> {
        self.update_group(group, GroupSettings { paused: Some(false), ..Default::default() }).await
    }

    /// Every group and named broadcast instance, in name order, summed over the brokers.
    pub async fn list_groups(&self) -> Result<Vec<GroupSummary>> {
        let mut groups = BTreeMap::<String, GroupSummary>::new();
        for part in self
            .look(call!(list_groups, v1::ListGroupsRequest {}))
            .await?
            .into_values()
            .flat_map(|list| list.groups)
        {
            groups.entry(part.group.clone()).or_default().add(part);
        }
        Ok(groups.into_values().collect())
    }

    /// A group's members, subscriptions and progress. `group` may also be `group@instance`.
    pub async fn describe_group(&self, group: &str) -> Result<ByBroker<GroupStatus>> {
        self.look(call!(describe_group, v1::GroupRequest { group: group.into() })).await
    }

    /// Moves a group back or forward, even while its members run.
    pub async fn reset_group(
        &self,
        group: &str,
        selection: Selection,
        to: ResetTo,
    ) -> Result<ByBroker<Vec<Move>>> {
        self.reset(v1::ResetGroupRequest { group: group.into(), ..Default::default() }, selection, to).await
    }

    /// Says how [`Self::reset_group`] would move a group, and changes nothing.
    pub async fn preview_reset(
        &self,
        group: &str,
        selection: Selection,
        to: ResetTo,
    ) -> Result<ByBroker<Vec<Move>>> {
        self.reset(
            v1::ResetGroupRequest { group: group.into(), dry_run: true, ..Default::default() },
            selection,
            to,
        )
        .await
    }

    async fn reset(
        &self,
        request: v1::ResetGroupRequest,
        selection: Selection,
        to: ResetTo,
    ) -> Result<ByBroker<Vec<Move>>> {
        let to = Some(match to {
            ResetTo::Position(start) => To::Position(start.into()),
            ResetTo::Offset(offset) => To::Offset(offset),
        });
        let Selection { topic, broker, queue } = selection.checked()?;
        let request = v1::ResetGroupRequest { topic: topic.unwrap_or_default(), queue, to, ..request };
        self.change(broker.as_deref(), call!(reset_group, request.clone())).await.map(moves)
    }

    /// Dead-letters the message that blocks each selected queue, if one does.
    pub async fn skip_blocked(&self, group: &str, selection: Selection) -> Result<ByBroker<Vec<Move>>> {
        let Selection { topic, broker, queue } = selection.checked()?;
        let request = v1::SkipBlockedRequest { group: group.into(), topic: topic.unwrap_or_default(), queue };
        self.change(broker.as_deref(), call!(skip_blocked, request.clone())).await.map(moves)
    }

    /// Deletes a group with its progress, retries and dead letters. It must have no members.
    pub async fn delete_group(&self, group: &str) -> Result<()> {
        self.change(None, call!(delete_group, v1::GroupRequest { group: group.into() })).await.map(drop)
    }
}

fn moves(answers: ByBroker<v1::Moves>) -> ByBroker<Vec<Move>> {
    answers.into_iter().map(|(broker, moves)| (broker, moves.moves)).collect()
}
