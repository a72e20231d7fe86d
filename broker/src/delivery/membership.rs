//! Joining a group and leaving it.

use std::sync::Arc;

use mrmq_proto::names;
use mrmq_transport::access::{Resource, Right};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::check_retry_policy;
use super::failure::Setback;
use super::group::{LiveGroup, Seat};
use super::member::Member;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::{Event, GroupSet};
use crate::limits::{MAX_GROUPS, MAX_SESSIONS};
use crate::state::{Catalog, Entry, EntryName, GroupName};

/// A member's hold on its seat. It must be ended with [`Self::leave`].
pub(super) struct Membership {
    pub core: Arc<Core>,
    pub member: Arc<Member>,
    /// Its own group, if it is a broadcast instance.
    pub group_name: String,
    group: Arc<Mutex<LiveGroup>>,
    _session: OwnedSemaphorePermit,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Departure {
    /// The member said that it was leaving.
    Clean,
    /// The broker ended the session.
    Dismissed,
    Lost,
}

/// The event that stores a group as it is, or a new one.
pub(crate) fn ensure_group(catalog: &Catalog, name: &str) -> Result<GroupSet> {
    if let Some(group) = catalog.groups.get(name) {
        return Ok(group.event(name));
    }
    if catalog.groups.len() >= MAX_GROUPS {
        return Err(Error::Limit(format!("a broker can hold at most {MAX_GROUPS} groups; delete some")));
    }
    let stamp = catalog.first_stamp(&EntryName::Group(name.into()), 0);
    let mut set = GroupSet { group: name.into(), stamp, ..GroupSet::default() };
    // An instance has neither retries nor dead letters. Its ids stay 0, which no topic has.
    if !GroupName(name).is_instance() {
        set.retry_topic = catalog.next_topic_id().0;
        set.dead_letter_topic = set.retry_topic + 1;
    }
    Ok(set)
}

impl Membership {
    pub(super) async fn join(core: Arc<Core>, member: Member) -> Result<Self> {
        let join = &member.join;
        let instance = join
            .broadcast
            .as_ref()
            .map(|broadcast| Some(&*broadcast.instance).filter(|name| !name.is_empty()));
        let is_console = instance == Some(None) && join.group == names::CONSOLE_GROUP;
        if !is_console {
            member.principal.require(Right::Consume, Resource::Group(&join.group))?;
        }
        names::check_group(&join.group)?;
        names::check_member(&join.member_id)?;
        join.retry.iter().try_for_each(check_retry_policy)?;
        instance.flatten().map(names::check_instance).transpose()?;
        let name = instance.map_or(join.group.clone(), |instance| {
            GroupName::of_instance(&join.group, instance, &join.member_id)
        });
        let session = Arc::clone(&core.delivery.sessions).try_acquire_owned();
        let session = session.map_err(|_| {
            Error::Limit(format!("{MAX_SESSIONS} consumers are connected already; close some"))
        })?;

        core.require_serving(join.orderly)?;
        core.catch_up_after_start().await;
        core.create_group_on_join(&name).await?;
        let membership = core.delivery.membership.lock().await;
        core.require_serving(join.orderly)?;
        if !core.state().catalog.groups.contains_key(&name) {
            return Err(Error::TryAgain(format!("the group {name} was just deleted")));
        }
        let member = Arc::new(member);
        // The entry stays locked until the seat is taken, so that upkeep cannot drop the group as idle.
        let entry = core
            .delivery
            .groups
            .entry(name.clone())
            .or_insert_with(|| Arc::new(Mutex::new(LiveGroup::new(&name))));
        entry.lock().current(&core).admit(&member)?;
        entry.lock().tell_of_losses(&core.state().catalog);
        let group = Arc::clone(&entry);
        drop((entry, membership));
        Ok(Self { core, member, group_name: name, group, _session: session })
    }

    pub(super) fn group(&self) -> Arc<Mutex<LiveGroup>> {
        Arc::clone(&self.group)
    }

    pub(super) fn with_group<T>(&self, act: impl FnOnce(&mut LiveGroup) -> T) -> T {
        act(self.group.lock().current(&self.core))
    }

    pub(super) fn consume_timeout_ms(&self, group: &LiveGroup) -> u64 {
        group.policy.consume_timeout_ms(self.member.join.retry.as_ref().unwrap_or(&Default::default()))
    }

    /// Logs failures, and only then lets their lanes go on.
    pub(super) async fn settle(&self, setbacks: Vec<Setback>) {
        if setbacks.is_empty() {
            return;
        }
        let policy = self.with_group(|group| {
            group.policy.overridden_by(&self.member.join.retry.clone().unwrap_or_default())
        });
        let fates = self.core.settle(policy, setbacks).await;
        self.with_group(|group| {
            for (setback, fate) in fates {
                if let Some(lane) = group.lane(setback.queue, setback.cursor.generation) {
                    lane.settle(setback.offset, fate);
                }
            }
        });
    }

    pub(super) async fn leave(self, departure: Departure) -> Result<()> {
        let (core, member, mut setbacks) = (&self.core, &self.member, Vec::new());
        self.with_group(|group| {
            if group.seat(member).is_some() {
                group.seats.remove(&member.join.member_id);
                group.assign();
            }
            group
                .lanes
                .values_mut()
                .for_each(|lane| lane.release_all(member, departure == Departure::Lost, &mut setbacks));
        });
        self.settle(setbacks).await;
        if departure != Departure::Clean {
            return Ok(());
        }
        if !GroupName(&self.group_name).is_unnamed_instance() {
            return core.save_progress().await;
        }
        let _membership = core.delivery.membership.lock().await;
        if core.delivery.has_members(&self.group_name) {
            return Ok(());
        }
        let deletion = Event::GroupDeleted(self.group_name.clone());
        core.record(|_| Ok(vec![deletion])).await
    }
}

impl LiveGroup {
    fn admit(&mut self, member: &Arc<Member>) -> Result<()> {
        let id = &member.join.member_id;
        if let Some((_, other)) =
            self.seats.iter().find(|(other, _)| *other != id).filter(|_| GroupName(&self.name).is_instance())
        {
            return Err(Error::Conflict(format!(
                "the broadcast instance {} is already connected, from {}; give each instance its own name",
                self.name, other.member.address
            )));
        }
        if let Some(earlier) = self.seats.insert(id.clone(), Seat::new(Arc::clone(member))) {
            earlier.member.replaced.cancel();
            self.assign();
        }
        Ok(())
    }
}

impl Core {
    async fn create_group_on_join(&self, name: &str) -> Result<()> {
        let exists = |name: &str| self.state().catalog.groups.contains_key(name);
        if exists(name) {
            return Ok(());
        }
        if !GroupName(name).is_unnamed_instance() {
            self.catch_up().await;
            let base = GroupName(name).base();
            if !self.config.auto_create_groups && !exists(base) && !exists(name) {
                return Err(Error::NotFound(format!(
                    "there is no group {base:?}; create it with `mrmq group create`"
                )));
            }
        }
        self.create_group(name).await
    }

    /// Makes a group, with no settings of its own, on every master that does not have it.
    pub(crate) async fn create_group(&self, name: &str) -> Result<()> {
        let GroupSet { stamp, settings, .. } = ensure_group(&self.state().catalog, name)?;
        self.introduce(vec![Entry::Group { name: name.into(), stamp, settings }]).await.map(drop)
    }
}
