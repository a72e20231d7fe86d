//! Creating, changing and deleting topics. The broker that is asked does it for all the masters; one
//! that is away learns the newest layout from a name server when it returns.

mod drain;

use futures_util::future::join_all;
use mrmq_proto::limits::MAX_TOPICS;
use mrmq_proto::names;
use mrmq_proto::transport::describe;
use mrmq_proto::v1::{BrokerInfo, LayoutVersion, PutLayoutRequest, Retention, Shard, TopicLayout};
use tokio::time::timeout;
use tonic::Code;

pub(crate) use self::drain::KeyedHolds;
use crate::cluster::PEER_TIMEOUT;
use crate::core::{Core, append_events};
use crate::error::{Error, Result};
use crate::event::{Event, TopicSet};
use crate::limits::MAX_BROKER_QUEUES;
use crate::state::Catalog;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Creator {
    FirstSend,
    /// With the number of queues on each broker group, if not the usual.
    Operator(Option<u32>),
}

/// When a master takes a newer layout, or a broker group's standing, that it is told of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Adopt {
    Always,
    /// Unless it already knows that incarnation of the topic, or that broker group.
    IfAbsent,
}

impl Core {
    /// Returns the topic's layout, which is the one that it has if it exists anywhere.
    pub(crate) async fn create_topic(&self, topic: &str, creator: Creator) -> Result<TopicLayout> {
        names::check_topic(topic)?;
        self.require_master()?;
        let masters = self.masters();
        let newest = self.newest_layout(topic, &masters).await;
        // Only a deletion raises the incarnation. Two brokers that create one topic while apart must
        // agree on it, because a higher one discards the other's messages.
        let incarnation =
            newest.as_ref().and_then(|layout| layout.version).map_or(0, |version| version.incarnation);
        let mut layout = match newest.filter(|layout| !layout.is_deleted()) {
            Some(existing) => existing,
            None => {
                let queues = match creator {
                    Creator::FirstSend if !self.config.auto_create_topics => {
                        return Err(Error::no_topic(topic));
                    }
                    Creator::FirstSend | Creator::Operator(None) => self.config.default_queues,
                    Creator::Operator(Some(queues)) => queues,
                };
                let shards = self.active_broker_groups()?.into_iter().map(|broker| Shard { broker, queues });
                TopicLayout::new(topic, incarnation.saturating_add(1), 1, shards.collect())
            }
        };
        layout.check()?;
        // In name order, so that two creators meet at the first master and one adopts the other's layout.
        for master in &masters {
            let held = self.put_layout_on(master, layout.clone(), Adopt::IfAbsent).await?;
            layout = held.filter(|held| !held.is_deleted()).unwrap_or(layout);
        }
        Ok(layout)
    }

    /// Sets the number of queues on each broker group, extends the topic to new groups, and takes it off those
    /// that are not active.
    pub(crate) async fn update_topic(
        &self,
        topic: &str,
        queues: Option<u32>,
        force: bool,
    ) -> Result<TopicLayout> {
        let masters = self.masters();
        let old = self.live_layout(topic, &masters).await?;
        let usual_queues = queues.or(old.shards.iter().map(|shard| shard.queues).max()).unwrap_or(1);
        let shard = |broker: String| {
            let kept = Some(old.queues_on(&broker)).filter(|kept| *kept > 0 && queues.is_none());
            Shard { queues: kept.unwrap_or(usual_queues), broker }
        };
        // A group that only the layout knows of stays in it.
        let catalog = &self.store.state().catalog;
        let unknown = old
            .shards
            .iter()
            .map(|shard| &shard.broker)
            .filter(|broker| !catalog.broker_groups.contains_key(*broker));
        let shards = self.active_broker_groups()?.into_iter().chain(unknown.cloned()).map(shard);
        let new = old.successor(shards.collect(), old.retention);
        new.check()?;
        if new.shards == old.shards {
            return Ok(old);
        }
        if !force {
            self.drain_everywhere(&old, &masters).await?;
        }
        self.spread(new, &masters).await
    }

    /// Replaces the fields that are set. With 0, one goes back to the broker's setting.
    pub(crate) async fn set_retention(&self, topic: &str, change: Retention) -> Result<TopicLayout> {
        let masters = self.masters();
        let old = self.live_layout(topic, &masters).await?;
        let (held, merge) =
            (old.retention.unwrap_or_default(), |new: Option<u64>, old| new.or(old).filter(|ms| *ms > 0));
        let retention = Retention {
            keep_ms: merge(change.keep_ms, held.keep_ms),
            max_age_ms: merge(change.max_age_ms, held.max_age_ms),
        };
        self.spread(old.successor(old.shards.clone(), Some(retention)), &masters).await
    }

    pub(crate) async fn delete_topic(&self, topic: &str) -> Result<TopicLayout> {
        let masters = self.masters();
        self.spread(self.live_layout(topic, &masters).await?.successor(Vec::new(), None), &masters).await
    }

    async fn spread(&self, layout: TopicLayout, masters: &[BrokerInfo]) -> Result<TopicLayout> {
        let puts =
            join_all(masters.iter().map(|master| self.put_layout_on(master, layout.clone(), Adopt::Always)))
                .await;
        let held = puts.into_iter().collect::<Result<Vec<_>>>()?;
        if held.into_iter().flatten().any(|held| held.version > layout.version) {
            return Err(Error::Conflict(format!(
                "{} was changed by someone else just now; look, and try again",
                layout.topic
            )));
        }
        Ok(layout)
    }

    pub(crate) async fn live_layout(&self, topic: &str, masters: &[BrokerInfo]) -> Result<TopicLayout> {
        names::check_topic(topic)?;
        self.require_master()?;
        self.newest_layout(topic, masters)
            .await
            .filter(|layout| !layout.is_deleted())
            .ok_or_else(|| Error::no_topic(topic))
    }

    /// The newest layout, or tombstone, that any master that answers has.
    async fn newest_layout(&self, topic: &str, masters: &[BrokerInfo]) -> Option<TopicLayout> {
        // Nothing is older than this, so offering it only brings back what is held.
        let oldest = TopicLayout {
            topic: topic.into(),
            version: Some(LayoutVersion::default()),
            ..TopicLayout::default()
        };
        let held =
            join_all(masters.iter().map(|master| self.put_layout_on(master, oldest.clone(), Adopt::Always)))
                .await;
        held.into_iter().flatten().flatten().max_by_key(|layout| layout.version)
    }

    /// Returns what the master then holds, or `None` if it is away.
    async fn put_layout_on(
        &self,
        master: &BrokerInfo,
        layout: TopicLayout,
        adopt: Adopt,
    ) -> Result<Option<TopicLayout>> {
        if master.name == self.config.name {
            return self.put_layout(layout, adopt).await.map(Some);
        }
        let mut peer = self.connect(&master.address)?.peer();
        match timeout(
            PEER_TIMEOUT,
            peer.put_layout(PutLayoutRequest {
                layout: Some(layout),
                only_if_absent: adopt == Adopt::IfAbsent,
            }),
        )
        .await
        {
            Ok(Ok(held)) => Ok(Some(held.into_inner())),
            Ok(Err(status)) if status.code() == Code::ResourceExhausted => {
                Err(Error::Limit(describe(&status)))
            }
            Ok(Err(_)) | Err(_) => Ok(None),
        }
    }

    /// Stores a layout if it is newer than the one held, and returns the one that is held then.
    pub(crate) async fn put_layout(&self, layout: TopicLayout, adopt: Adopt) -> Result<TopicLayout> {
        layout.check()?;
        self.require_master()?;
        let broker = self.config.name.clone();
        if let Err(held) = plan_layout(&self.store.state().catalog, &broker, layout.clone(), adopt) {
            return Ok(held);
        }
        self.write(0, move |writer| {
            let catalog = &writer.state().catalog;
            let set = match plan_layout(catalog, &broker, layout, adopt) {
                Ok(set) => set,
                Err(held) => return Ok(held),
            };
            let old = catalog.live_topic(&set.layout.topic).map(|(topic, _)| topic.readable_queues);
            let more_queues = set.readable_queues.saturating_sub(old.unwrap_or(0));
            let is_new = old.is_none() && set.id.is_some();
            if is_new && catalog.live_topics >= MAX_TOPICS || catalog.readable_queues + u64::from(more_queues) > MAX_BROKER_QUEUES {
                return Err(Error::Limit(format!(
                    "{broker} can hold at most {MAX_TOPICS} topics and {MAX_BROKER_QUEUES} queues; delete some topics"
                )));
            }
            let layout = set.layout.clone();
            append_events(writer, &[Event::TopicSet(set)]).map(|()| layout)
        })
        .await
    }
}

/// The event that stores `layout`, or else the layout that stands instead.
fn plan_layout(
    catalog: &Catalog,
    broker: &str,
    layout: TopicLayout,
    adopt: Adopt,
) -> Result<TopicSet, TopicLayout> {
    let held = catalog.topics.get(&layout.topic);
    let held_version = held.and_then(|held| held.layout.version).unwrap_or_default();
    let version = layout.version.unwrap_or_default();
    let continued = held.filter(|held| held.id.is_some() && held_version.incarnation == version.incarnation);
    if version <= held_version || adopt == Adopt::IfAbsent && continued.is_some() {
        return Err(held.map_or(layout, |held| held.layout.clone()));
    }
    if layout.is_deleted() {
        return Ok(TopicSet { layout, id: None, readable_queues: 0 });
    }
    let id = continued.and_then(|held| held.id).unwrap_or(catalog.next_topic_id());
    let readable_queues = layout.queues_on(broker).max(continued.map_or(0, |held| held.readable_queues));
    Ok(TopicSet { layout, id: Some(id.0), readable_queues })
}
