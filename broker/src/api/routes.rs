//! Routes, for clients that ask a broker for them and may send anything to any broker.

use mrmq_proto::names::{self, DEAD_LETTER_PREFIX};
use mrmq_proto::v1::{BrokerInfo, Role, Standing, TopicLayout};
use mrmq_transport::Connection;
use mrmq_transport::access::{Principal, Resource, Right};

use super::Api;
use crate::cluster::topics::Creator;
use crate::error::{Error, Result};

/// A broker that is up, and may have messages of some topic.
pub(crate) struct Host {
    pub broker: BrokerInfo,
    pub takes_sends: bool,
}

impl Api {
    /// The layout of a topic, which is created if the caller's first send would create it.
    async fn layout(&self, by: &Principal, topic: &str) -> Result<TopicLayout> {
        if let Some((found, _)) = self.parts.log.store.state().catalog.live_topic(topic) {
            return Ok(found.layout.clone());
        }
        if by.may(Right::Send, Resource::Topic(topic)) {
            self.parts
                .topics
                .create_topic(topic, Creator::FirstSend)
                .await
        } else {
            self.parts.topics.live_layout(topic).await
        }
    }

    /// The serving broker of each broker group that may have messages of a topic.
    pub(crate) async fn hosts(&self, by: &Principal, topic: &str) -> Result<Vec<Host>> {
        by.require_sight(topic)?;
        names::check_readable_topic(topic)?;
        let brokers = self.parts.peers.serving_brokers();
        if topic.starts_with(DEAD_LETTER_PREFIX) {
            return Ok(brokers
                .into_iter()
                .map(|broker| Host {
                    broker,
                    takes_sends: false,
                })
                .collect());
        }
        let layout = self.layout(by, topic).await?;
        let mut hosts = Vec::new();
        for broker in brokers {
            let has_queues = layout.queues_on(&broker.name) > 0;
            // A read-only broker group has no queues in the layout, and may still have messages to
            // deliver.
            if has_queues || broker.standing() == Standing::ReadOnly {
                let takes_sends = has_queues && broker.role() == Role::Master;
                hosts.push(Host {
                    broker,
                    takes_sends,
                });
            }
        }
        Ok(hosts)
    }

    /// The broker group that must take a send, if this broker cannot. Client libraries hash order
    /// keys in different ways, so only the broker's hash keeps one key in one queue.
    pub(crate) async fn owner_of_send(
        &self,
        by: &Principal,
        topic: &str,
        order_key: Option<&str>,
    ) -> Result<Option<String>> {
        by.require(Right::Send, Resource::Topic(topic))?;
        let layout = self.layout(by, topic).await?;
        let keyed_queue = order_key.and_then(|key| layout.queues().nth(layout.index_for_key(key)?));
        let owner = match keyed_queue {
            Some((owner, _)) => Some(owner.to_owned()),
            None if self.parts.log.is_master() && layout.queues_on(&self.parts.config.name) > 0 => {
                None
            }
            None => {
                let mut hosts = self.hosts(by, topic).await?;
                hosts.retain(|host| host.takes_sends);
                fastrand::choice(hosts).map(|host| host.broker.name)
            }
        };
        Ok(owner.filter(|owner| !self.is_master_of(owner)))
    }

    pub(crate) fn is_master_of(&self, broker_group: &str) -> bool {
        self.parts.log.is_master() && broker_group == self.parts.config.name
    }

    /// For passing a call on to the master of a broker group. `None` if that master is down.
    pub(crate) fn connection_to_master(&self, broker_group: &str) -> Result<Option<Connection>> {
        let brokers = self.parts.peers.serving_brokers();
        let master = brokers
            .iter()
            .find(|broker| broker.name == broker_group && broker.role() == Role::Master);
        master
            .map(|master| self.parts.peers.connection(&master.address))
            .transpose()
    }

    /// Whether any master that answers has the topic. A slave, and any broker for dead letters,
    /// goes by its own log.
    ///
    /// The answer is no unless the caller may see the topic.
    pub(crate) async fn topic_exists(&self, by: &Principal, topic: &str) -> Result<bool> {
        if !by.may_see(topic) {
            return Ok(false);
        }
        if self.parts.log.state().catalog.readable(topic).is_some() {
            return Ok(true);
        }
        if !self.parts.log.is_master() || topic.starts_with(DEAD_LETTER_PREFIX) {
            return Ok(false);
        }
        match self.parts.topics.live_layout(topic).await {
            Ok(_) => Ok(true),
            Err(Error::NotFound(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
