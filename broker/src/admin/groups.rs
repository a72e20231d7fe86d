//! Listing, describing, setting, subscribing and deleting groups. A group's name covers its broadcast instances too.

use std::sync::Arc;

use mrmq_proto::names;
use mrmq_proto::v1::{
    self, Blockage, GroupSettings, GroupStatus, GroupSummary, MemberStatus, ProgressStatus,
};
use mrmq_store::{Offset, QueueKey};
use mrmq_transport::access::{Principal, Resource, Right};

use crate::core::Core;
use crate::delivery::{LiveGroup, QueueLeases, Terms, Wanted, check_retry_policy, ensure_group};
use crate::error::{Error, Result};
use crate::event::{Event, Subscribed};
use crate::spread::Safety;
use crate::state::{Catalog, EntryName, Group, GroupName, State, next_change};

/// The names in the log that `group` covers. It is an error if there are none.
pub(super) fn family_names(catalog: &Catalog, group: &str) -> Result<Vec<String>> {
    let names: Vec<_> = catalog.family(group).map(|(name, _)| name.clone()).collect();
    if names.is_empty() { Err(Error::no_group(group)) } else { Ok(names) }
}

/// A group's rights count only together with the right to read every topic that it reads, or they would reveal those.
fn may_read_topics_of(catalog: &Catalog, by: &Principal, group: &str) -> bool {
    catalog.family(group).flat_map(|(_, group)| group.subscriptions.keys()).all(|topic| by.may_read(topic))
}

impl Core {
    pub(crate) fn require_group(&self, by: &Principal, right: Right, group: &str) -> Result<()> {
        by.require(right, Resource::Group(group))?;
        if may_read_topics_of(&self.state().catalog, by, group) {
            return Ok(());
        }
        Err(by.denial(format_args!("may not consume every topic that {group} reads")).into())
    }

    pub(crate) async fn put_group(
        &self,
        group: String,
        settings: GroupSettings,
        create: bool,
    ) -> Result<GroupSettings> {
        settings.retry.iter().try_for_each(check_retry_policy)?;
        self.catch_up().await;
        let name = group.clone();
        let now_ms = self.clock.wall_ms();
        self.decide(move |state| {
            let catalog = &state.catalog;
            if !create {
                family_names(catalog, &name)?;
            }
            if !catalog.groups.contains_key(&name) {
                names::check_group(&name)?;
            }
            let change = |name: &str, settings: &GroupSettings| {
                let mut set = ensure_group(catalog, name)?;
                let change = next_change(set.stamp.change, now_ms);
                set.stamp.change = change;
                set.merge_settings(settings, |_| change);
                Ok::<_, Error>(Event::GroupSet(set))
            };
            let mut events = vec![change(&name, &settings)?];
            if settings.paused == Some(false) {
                let base = GroupName(&name).base();
                if base != name && catalog.groups.get(base).is_some_and(|base| base.settings.paused()) {
                    return Err(Error::Conflict(format!("all of {base} is paused; resume {base}")));
                }
                let resumed = GroupSettings { paused: Some(false), ..GroupSettings::default() };
                for (instance, _) in
                    catalog.family(&name).filter(|(other, group)| **other != name && group.settings.paused())
                {
                    events.push(change(instance, &resumed)?);
                }
            }
            Ok(events)
        })
        .await?;
        self.state()
            .catalog
            .groups
            .get(&group)
            .map(|found| found.settings.clone())
            .ok_or_else(|| Error::no_group(&group))
    }

    /// Places a group on a topic for an operator. Returns whether it was not subscribed to it before.
    pub(crate) async fn subscribe_group(
        &self,
        by: &Principal,
        group: &str,
        subscription: v1::Subscription,
        orderly: bool,
    ) -> Result<bool> {
        GroupName(group).check_lasting()?;
        let mode = Subscribed { group: group.into(), orderly, ..Subscribed::default() };
        let wanted = Wanted::check(by, mode, subscription)?;
        let terms = &wanted.terms.stored;
        self.require_master()?;
        self.catch_up().await;
        let is_new = self.state().catalog.subscription(group, &terms.topic).is_none();
        self.create_group(group).await?;
        self.add_subscriptions(vec![&wanted]).await?;

        let _membership = self.delivery.membership.lock().await;
        let held = self.state().catalog.subscription(group, &terms.topic).map(|held| held.terms.clone());
        let held = Terms::parse(held.ok_or_else(|| Error::TryAgain(format!("{group} was just deleted")))?)?;
        if terms.revision > held.stored.revision {
            self.replace_terms(terms.clone()).await?;
        } else if !wanted.terms.agrees_with(&held) {
            return Err(self.refuse_other_terms(by, &held, &wanted.terms));
        }
        Ok(is_new)
    }

    pub(crate) async fn unsubscribe_group(
        &self,
        by: &Principal,
        group: &str,
        topic: &str,
        safety: Safety,
    ) -> Result<()> {
        names::check_readable_topic(topic)?;
        let name_of = |group: &str| EntryName::Subscription { group: group.into(), topic: topic.into() };
        let mut groups = self.family_in_cluster(group).await?;
        groups.retain(|group| self.state().catalog.subscription(group, topic).is_some());
        if groups.is_empty() {
            return Err(Error::not_subscribed(group, topic));
        }
        let names: Vec<_> = groups.iter().map(|group| name_of(group)).collect();
        self.delete(by, &name_of(group), &names, safety).await
    }

    pub(crate) async fn delete_group(&self, by: &Principal, group: &str, safety: Safety) -> Result<()> {
        let names: Vec<_> = self.family_in_cluster(group).await?.into_iter().map(EntryName::Group).collect();
        self.delete(by, &EntryName::Group(group.into()), &names, safety).await
    }

    async fn family_in_cluster(&self, group: &str) -> Result<Vec<String>> {
        self.require_master()?;
        self.catch_up().await;
        family_names(&self.state().catalog, group)
    }

    /// Every group and every named broadcast instance.
    pub(crate) fn list_groups(&self, by: &Principal) -> Vec<GroupSummary> {
        let state = self.state();
        let listed = state.catalog.groups.iter().filter(|(name, _)| !GroupName(name).is_unnamed_instance());
        let summarise = |(name, group): (&String, &Arc<Group>)| {
            let mut summary = GroupSummary { group: name.clone(), ..GroupSummary::default() };
            self.inspect_group(name, |live| self.add_to_summary(&mut summary, &state, group, live));
            summary
        };
        listed
            .filter(|(name, _)| by.may(Right::Consume, Resource::Group(name)))
            .filter(|(name, _)| may_read_topics_of(&state.catalog, by, name))
            .map(summarise)
            .collect()
    }

    fn add_to_summary(&self, summary: &mut GroupSummary, state: &State, group: &Group, live: &LiveGroup) {
        summary.paused |= live.paused;
        summary.topics.extend(live.topics.keys().cloned());
        summary.topics.sort();
        summary.topics.dedup();
        summary.member_ids.extend(live.members.keys().cloned());
        summary.missed += group.attendance.missed;
        summary.dead += group.dead_letter_count(self.store.reader());
        for leases in live.queues.values() {
            let lag = leases.lag(self.store.reader().end_offset(leases.key));
            if leases.cursor.queue.is_some() {
                summary.lag += lag;
                summary.retrying += leases.failing.len() as u64;
            } else {
                summary.retrying += lag + state.timers.count_for(leases.key);
            }
        }
    }

    pub(crate) async fn describe_group(&self, name: &str) -> Result<GroupStatus> {
        let state = self.state();
        family_names(&state.catalog, name)?;
        let settings = state.catalog.groups.get(name).map(|group| group.settings.clone());
        let mut status = GroupStatus { settings, ..GroupStatus::default() };
        let (mut summary, mut keys) =
            (GroupSummary { group: name.into(), ..GroupSummary::default() }, Vec::new());
        for (name, group) in state.catalog.family(name) {
            self.inspect_group(name, |live| {
                self.add_to_summary(&mut summary, &state, group, live);
                describe_members(&mut status, live);
                for leases in live.queues.values() {
                    let end = self.store.reader().end_offset(leases.key);
                    if leases.cursor.queue.is_some() || end > Offset(0) {
                        status.queues.push(describe_queue(leases, end));
                        keys.push(leases.key);
                    }
                }
            });
        }
        status.summary = Some(summary);
        self.add_ages(status, keys).await
    }

    async fn add_ages(&self, mut status: GroupStatus, keys: Vec<QueueKey>) -> Result<GroupStatus> {
        let now_ms = self.clock.wall_ms();
        self.read(move |log| {
            for (queue, key) in status.queues.iter_mut().zip(keys).filter(|(queue, _)| queue.lag > 0) {
                // A record that cannot be read has no age, and is reported as a blockage.
                let oldest = log.queue(key).and_then(|mut reader| reader.message(Offset(queue.offset)).ok());
                queue.lag_ms = oldest.map_or(0, |oldest| (now_ms - oldest.store_time_ms).max(0) as u64);
            }
            Ok(status)
        })
        .await
    }
}

fn describe_members(status: &mut GroupStatus, live: &LiveGroup) {
    status.subscriptions.extend(live.topics.values().map(|terms| terms.stored.status()));
    status.members.extend(live.members.iter().map(|(id, state)| {
        let is_behind =
            |topic: &&String| live.topics.get(*topic).is_some_and(|terms| !state.is_active_on(terms));
        MemberStatus {
            member_id: id.clone(),
            address: state.address.clone(),
            broadcast: state.member.is_broadcast(),
            topics: state.revisions.keys().cloned().collect(),
            standing_by: state.revisions.keys().filter(is_behind).cloned().collect(),
            in_flight: state.member.load().messages,
        }
    }));
}

fn describe_queue(leases: &QueueLeases, end: Offset) -> ProgressStatus {
    let blockage = leases.blockage();
    ProgressStatus {
        group: leases.cursor.group.clone(),
        topic: leases.cursor.topic.clone(),
        queue: leases.cursor.queue,
        offset: leases.first_not_done().0,
        end_offset: end.0,
        lag: leases.lag(end),
        lag_ms: 0,
        in_flight: leases.in_flight(),
        member_ids: leases.assignees.iter().map(|member| member.id.clone()).collect(),
        longest_key_backlog: leases.longest_key_backlog().map(|backlog| v1::KeyBacklog {
            order_key: backlog.order_key,
            offset: backlog.offset.0,
            waiting: backlog.waiting,
            blocks_queue: backlog.blocks_queue,
        }),
        blocked: blockage.map(|(offset, failing)| Blockage {
            offset: offset.0,
            failures: failing.failures,
            error: failing.error.clone(),
        }),
    }
}
