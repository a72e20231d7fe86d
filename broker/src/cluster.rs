//! What the broker knows of its cluster: the other brokers, as the name servers list them, and the broker groups.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use mrmq_proto::limits::MAX_BROKERS;
use mrmq_proto::names;
use mrmq_proto::v1::{BrokerGroup, BrokerGroupEntry, BrokerInfo, Role, Standing};
use mrmq_transport::Connection;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::core::Core;
use crate::error::{Error, Result};
use crate::spread::Adopt;
use crate::state::{Entry, next_change};

/// A server that takes longer is treated as away.
pub(crate) const PEER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Cluster {
    pub connections: Connections,
    /// What each connected name server lists. With none connected, the last list stays, under no name.
    listings: Mutex<BTreeMap<String, Listing>>,
    changes: watch::Sender<()>,
}

/// What one name server says of the brokers.
pub(crate) struct Listing {
    pub brokers: Vec<BrokerInfo>,
    /// Those that hold a log, and are not up.
    pub absent: Vec<BrokerInfo>,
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
        !self.listings.lock().is_empty()
    }

    /// Whether any name server is connected now.
    pub(crate) fn has_nameserver(&self) -> bool {
        self.listings.lock().keys().any(|nameserver| !nameserver.is_empty())
    }

    pub(crate) fn listing_changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) fn note_listing(&self, nameserver: &str, listing: Listing) {
        let mut listings = self.listings.lock();
        listings.remove("");
        listings.insert(nameserver.into(), listing);
        drop(listings);
        self.changes.send_replace(());
    }

    pub(crate) fn lose_nameserver(&self, nameserver: &str) {
        let mut listings = self.listings.lock();
        let Some(last) = listings.remove(nameserver) else { return };
        if listings.is_empty() {
            listings.insert(String::new(), last);
        }
        drop(listings);
        self.changes.send_replace(());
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
            slaves: self.replication.expected_slaves(),
            goes_without_slave: self.is_master && self.replication.goes_without_slave(),
        }
    }

    /// The brokers of this cluster that any name server lists. There may be repeats.
    pub(crate) fn listed(&self, is_wanted: impl Fn(&BrokerInfo) -> bool) -> Vec<BrokerInfo> {
        let listings = self.cluster.listings.lock();
        listings
            .values()
            .flat_map(|listing| &listing.brokers)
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

    /// The other brokers of this broker group that a name server remembers, and that are not up.
    pub(crate) fn absent_peers(&self) -> Vec<BrokerInfo> {
        let listings = self.cluster.listings.lock();
        let absent = listings.values().flat_map(|listing| &listing.absent);
        absent
            .filter(|broker| broker.name == self.config.name && broker.id != self.config.id())
            .cloned()
            .collect()
    }

    /// The broker groups that a layout should name, whether or not they are up.
    pub(crate) fn active_broker_groups(&self) -> Result<Vec<String>> {
        let groups = self.store.state().catalog.broker_groups.clone();
        let active: Vec<_> = groups
            .into_iter()
            .filter(|(_, group)| group.standing() == Standing::Active)
            .map(|(name, _)| name)
            .collect();
        if active.is_empty() {
            return Err(Error::Conflict(
                "every broker group is read-only or retired; bring one back with `mrmq cluster admit`".into(),
            ));
        }
        Ok(active)
    }

    pub(crate) async fn set_standing(&self, BrokerGroup { name, standing }: BrokerGroup) -> Result<()> {
        names::check_broker(&name)?;
        self.require_master()?;
        let previous = self.store.state().catalog.broker_groups.get(&name).map_or(0, |held| held.change);
        let entry = BrokerGroupEntry { name, standing, change: next_change(previous, self.clock.wall_ms()) };
        self.merge(vec![Entry::BrokerGroup(entry)], Adopt::Always).await.map(drop)
    }
}
