//! What the broker knows of its cluster: the other brokers, as the name servers list them, and the broker groups.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use mrmq_proto::limits::MAX_BROKERS;
use mrmq_proto::names;
use mrmq_proto::transport::Connection;
use mrmq_proto::v1::{BrokerGroup, BrokerInfo, Role, Standing};
use parking_lot::Mutex;

use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::topics::Adopt;

/// A server that takes longer is treated as away.
pub(crate) const PEER_TIMEOUT: Duration = Duration::from_secs(1);
/// Retired ones included.
const MAX_BROKER_GROUPS: usize = 4 * MAX_BROKERS;

#[derive(Default)]
pub(crate) struct Cluster {
    pub connections: Connections,
    /// What each connected name server lists. With none connected, the last list stays, under no name.
    brokers_by_nameserver: Mutex<BTreeMap<String, Vec<BrokerInfo>>>,
}

/// Connections that are kept for the next call.
#[derive(Default)]
pub(crate) struct Connections(Mutex<HashMap<String, Connection>>);

impl Connections {
    pub(crate) fn to(&self, core: &Core, address: &str) -> Result<Connection> {
        let mut connections = self.0.lock();
        if let Some(known) = connections.get(address) {
            return Ok(known.clone());
        }
        if connections.len() >= MAX_BROKERS {
            connections.clear();
        }
        Ok(connections.entry(address.into()).or_insert(core.connect(address)?).clone())
    }
}

/// `None` if the server fails the call, or is away.
pub(crate) async fn answer_of<T>(call: impl Future<Output = tonic::Result<tonic::Response<T>>>) -> Option<T> {
    Some(tokio::time::timeout(PEER_TIMEOUT, call).await.ok()?.ok()?.into_inner())
}

impl Cluster {
    pub(crate) fn has_been_listed(&self) -> bool {
        !self.brokers_by_nameserver.lock().is_empty()
    }

    pub(crate) fn note(&self, nameserver: &str, brokers: Option<Vec<BrokerInfo>>) {
        let mut lists = self.brokers_by_nameserver.lock();
        match (lists.remove(nameserver), brokers) {
            (_, Some(brokers)) => drop((lists.remove(""), lists.insert(nameserver.into(), brokers))),
            (Some(last), None) if lists.is_empty() => drop(lists.insert(String::new(), last)),
            (_, None) => {}
        }
    }
}

impl Core {
    pub(crate) fn info(&self) -> BrokerInfo {
        let (config, state) = (&self.config, self.store.state());
        let role = if self.is_master { Role::Master } else { self.replication.follower_role() };
        BrokerInfo {
            cluster: config.cluster.clone(),
            name: config.name.clone(),
            id: config.id(),
            address: self.address.clone(),
            published_address: config.published_address.clone().unwrap_or_default(),
            max_body_bytes: config.max_body_bytes as u32,
            role: role.into(),
            term: state.lineage.term(),
            standing: state.catalog.standing_of(&config.name).into(),
            stands_in: self.replication.stand_in.takes_members(),
        }
    }

    /// The brokers of this cluster that any name server lists. There may be repeats.
    pub(crate) fn listed(&self, is_wanted: impl Fn(&BrokerInfo) -> bool) -> Vec<BrokerInfo> {
        let listed = self.cluster.brokers_by_nameserver.lock();
        listed
            .values()
            .flatten()
            .filter(|broker| broker.cluster == self.config.cluster && is_wanted(broker))
            .cloned()
            .collect()
    }

    /// The live master of each broker group, in name order. This broker stands for its own.
    pub(crate) fn masters(&self) -> Vec<BrokerInfo> {
        let mut masters = self.listed(|broker| broker.role() == Role::Master);
        masters.sort_by_key(|master| master.term);
        let by_name: BTreeMap<_, _> =
            masters.into_iter().chain([self.info()]).map(|master| (master.name.clone(), master)).collect();
        by_name.into_values().collect()
    }

    /// For each broker group in name order, the broker that serves its consumers: its master, or else a slave.
    pub(crate) fn serving_brokers(&self) -> Vec<BrokerInfo> {
        let mut brokers =
            self.listed(|broker| (&broker.name, broker.id) != (&self.config.name, self.config.id()));
        brokers.push(self.info());
        brokers.retain(|broker| broker.role() != Role::Restoring);
        brokers.sort_by_key(|broker| {
            (
                broker.name.clone(),
                Reverse(broker.term),
                broker.role() != Role::Master,
                !broker.stands_in,
                broker.id,
            )
        });
        brokers.dedup_by(|later, first| later.name == first.name);
        brokers
    }

    /// The other listed brokers of this broker group.
    pub(crate) fn peers(&self) -> Vec<BrokerInfo> {
        self.listed(|broker| broker.name == self.config.name && broker.id != self.config.id())
    }

    /// The broker groups that a layout should name, whether or not they are up.
    pub(crate) fn active_broker_groups(&self) -> Result<Vec<String>> {
        let groups = self.store.state().catalog.broker_groups.clone();
        let active: Vec<_> = groups
            .into_iter()
            .filter(|(_, standing)| *standing == Standing::Active)
            .map(|(name, _)| name)
            .collect();
        if active.is_empty() {
            return Err(Error::Conflict(
                "every broker group is read-only or retired; bring one back with `mrmq cluster admit`".into(),
            ));
        }
        Ok(active)
    }

    /// Remembers a broker group.
    pub(crate) async fn set_standing(&self, group: BrokerGroup, adopt: Adopt) -> Result<()> {
        names::check_broker(&group.name)?;
        self.decide(move |state| match state.catalog.broker_groups.contains_key(&group.name) {
            true if adopt == Adopt::IfAbsent => Ok(Vec::new()),
            false if state.catalog.broker_groups.len() >= MAX_BROKER_GROUPS => {
                Err(Error::Limit(format!("a broker remembers at most {MAX_BROKER_GROUPS} broker groups")))
            }
            _ => Ok(vec![Event::BrokerGroupSet(group)]),
        })
        .await
    }
}
