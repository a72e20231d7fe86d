//! Listing, describing, setting and deleting groups. A group's name covers its broadcast instances too.

use std::sync::Arc;

use mrmq_proto::access::{Principal, Resource, Right};
use mrmq_proto::names;
use mrmq_proto::v1::{
    Blockage, GroupSettings, GroupStatus, GroupSummary, MemberStatus, ProgressStatus, SubscriptionStatus,
};
use mrmq_store::{Offset, QueueKey};

use crate::core::Core;
use crate::delivery::{Lane, LiveGroup, Policy, check_retry_policy, ensure_group};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::state::{Catalog, Group, GroupName, State};

/// The names in the log that `group` covers. It is an error if there are none.
pub(super) fn family_names(catalog: &Catalog, group: &str) -> Result<Vec<String>> {
    let names: Vec<_> = catalog.family(group).map(|(name, _)| name.clone()).collect();
    if names.is_empty() { Err(Error::no_group(group)) } else { Ok(names) }
}

/// A group's rights count only together with the right to read every topic that it reads, or they would reveal those.
pub(super) fn require_group(catalog: &Catalog, by: &Principal, right: Right, group: &str) -> Result<()> {
    by.require(right, Resource::Group(group))?;
    if catalog.family(group).flat_map(|(_, group)| group.subscriptions.keys()).all(|topic| by.may_read(topic))
    {
        return Ok(());
    }
    Err(by.denial(format_args!("may not consume every topic that {group} reads")).into())
}

impl Core {
    pub(crate) fn require_group(&self, by: &Principal, right: Right, group: &str) -> Result<()> {
        require_group(&self.state().catalog, by, right, group)
    }

    pub(crate) async fn put_group(
        &self,
        group: String,
        settings: GroupSettings,
        create: bool,
    ) -> Result<GroupSettings> {
        settings.retry.iter().try_for_each(check_retry_policy)?;
        let name = group.clone();
        self.decide(move |state| {
            if !create {
                family_names(&state.catalog, &name)?;
            }
            if !state.catalog.groups.contains_key(&name) {
                names::check_group(&name)?;
            }
            let mut set = ensure_group(&state.catalog, &name)?;
            let retry = Policy(set.settings.retry.unwrap_or_default())
                .overridden_by(&settings.retry.unwrap_or_default());
            set.settings = GroupSettings {
                retry: Some(retry.0),
                paused: settings.paused.or(set.settings.paused),
                ordered: settings.ordered.or(set.settings.ordered),
            };
            let mut events = vec![Event::GroupSet(set)];
            if settings.paused == Some(false) {
                let base = GroupName(&name).base();
                if base != name && state.catalog.groups.get(base).is_some_and(|base| base.settings.paused()) {
                    return Err(Error::Conflict(format!("all of {base} is paused; resume {base}")));
                }
                for (instance, _) in state
                    .catalog
                    .family(&name)
                    .filter(|(other, group)| **other != name && group.settings.paused())
                {
                    let mut set = ensure_group(&state.catalog, instance)?;
                    set.settings.paused = Some(false);
                    events.push(Event::GroupSet(set));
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

    pub(crate) async fn delete_group(&self, group: &str) -> Result<()> {
        let _membership = self.delivery.membership.lock().await;
        let names = family_names(&self.state().catalog, group)?;
        if names.iter().any(|name| self.delivery.has_members(name)) {
            return Err(Error::Conflict(format!("{group} has members connected; stop them first")));
        }
        self.log(names.into_iter().map(Event::GroupDeleted).collect()).await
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
            .filter(|(name, _)| require_group(&state.catalog, by, Right::Consume, name).is_ok())
            .map(summarise)
            .collect()
    }

    fn add_to_summary(&self, summary: &mut GroupSummary, state: &State, group: &Group, live: &LiveGroup) {
        summary.paused |= live.paused;
        summary.topics.extend(live.topics.keys().cloned());
        summary.topics.sort();
        summary.topics.dedup();
        summary.member_ids.extend(live.seats.keys().cloned());
        summary.missed += group.attendance.missed;
        summary.dead += self.dead_letter_count(group);
        for lane in live.lanes.values() {
            let lag = lane.lag(self.store.reader().end_offset(lane.key));
            if lane.cursor.queue.is_some() {
                summary.lag += lag;
                summary.retrying += lane.failing.len() as u64;
            } else {
                summary.retrying += lag + state.timers.count_for(lane.key);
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
                for lane in live.lanes.values() {
                    let end = self.store.reader().end_offset(lane.key);
                    if lane.cursor.queue.is_some() || end > Offset(0) {
                        status.queues.push(describe_lane(lane, end));
                        keys.push(lane.key);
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
    status.subscriptions.extend(live.topics.values().map(|terms| &terms.stored).map(|terms| {
        SubscriptionStatus {
            group: terms.group.clone(),
            topic: terms.topic.clone(),
            filter: Some(terms.filter.clone()),
            orderly: terms.orderly,
            revision: terms.revision,
            start_time_ms: terms.start_time_ms,
        }
    }));
    status.members.extend(live.seats.iter().map(|(id, seat)| {
        let is_behind =
            |topic: &&String| live.topics.get(*topic).is_some_and(|terms| !seat.is_active_on(terms));
        MemberStatus {
            member_id: id.clone(),
            address: if seat.member.polls { seat.clients.join(", ") } else { seat.member.address.clone() },
            broadcast: seat.member.join.broadcast.is_some(),
            topics: seat.revisions.keys().cloned().collect(),
            standing_by: seat.revisions.keys().filter(is_behind).cloned().collect(),
            in_flight: seat.member.load().messages,
        }
    }));
}

fn describe_lane(lane: &Lane, end: Offset) -> ProgressStatus {
    let blockage = lane.blockage();
    ProgressStatus {
        group: lane.cursor.group.clone(),
        topic: lane.cursor.topic.clone(),
        queue: lane.cursor.queue,
        offset: lane.first_not_done().0,
        end_offset: end.0,
        lag: lane.lag(end),
        lag_ms: 0,
        in_flight: lane.in_flight(),
        member_ids: lane.holders.iter().map(|holder| holder.join.member_id.clone()).collect(),
        blocked: blockage.map(|(offset, failing)| Blockage {
            offset: offset.0,
            failures: failing.failures,
            error: failing.error.clone(),
        }),
    }
}
