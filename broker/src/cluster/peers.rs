//! What the broker knows of its cluster: the other brokers, as the name servers list them, and the broker groups.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mrmq_proto::v1::{BrokerInfo, ExpectedSlave, Role, Standing};
use mrmq_transport::{Connection, Dialer, Pool};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::log::Log;

/// A server that takes longer is treated as away.
pub(crate) const PEER_TIMEOUT: Duration = Duration::from_secs(1);

/// The brokers of the cluster, this one included, and the connections to them.
pub(crate) struct Peers {
    config: Arc<Config>,
    log: Arc<Log>,
    /// The `host:port` that others are told to use for this broker.
    pub address: String,
    pool: Pool,
    /// What each connected name server lists. With none connected, the last list stays, under an empty name.
    listings: Mutex<BTreeMap<String, Listing>>,
    changes: watch::Sender<()>,
    own_status: Mutex<ReplicationStatus>,
    /// The last that a name server said of this group's master is that it acknowledged messages with no slave.
    master_went_without_slave: AtomicBool,
}

/// The part of this broker's registration that replication sets.
#[derive(Clone, PartialEq)]
pub(crate) struct ReplicationStatus {
    pub role: Role,
    pub slaves: Vec<ExpectedSlave>,
    pub goes_without_slave: bool,
}

/// What one name server says of the brokers.
pub(crate) struct Listing {
    pub brokers: Vec<BrokerInfo>,
    /// The brokers that hold a log, and are not up.
    pub absent: Vec<BrokerInfo>,
}

/// The answer to a call, or `None` if the call fails or takes longer than [`PEER_TIMEOUT`].
pub(crate) async fn answer_of<T>(
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
) -> Option<T> {
    match tokio::time::timeout(PEER_TIMEOUT, call).await {
        Ok(Ok(response)) => Some(response.into_inner()),
        Ok(Err(_)) | Err(_) => None,
    }
}

impl Peers {
    pub(crate) fn new(config: Arc<Config>, log: Arc<Log>, address: String, dialer: Dialer) -> Self {
        let role = if log.is_master() {
            Role::Master
        } else {
            Role::Slave
        };
        Self {
            config,
            log,
            address,
            pool: Pool::new(dialer),
            listings: Mutex::default(),
            changes: watch::Sender::default(),
            own_status: Mutex::new(ReplicationStatus {
                role,
                slaves: Vec::new(),
                goes_without_slave: false,
            }),
            master_went_without_slave: AtomicBool::new(false),
        }
    }

    /// The connection that all short calls to a server share.
    pub(crate) fn connection(&self, address: &str) -> Result<Connection> {
        Ok(self.pool.connection(address)?)
    }

    /// Has the next calls dial anew. A connection to a broker that lost power looks open until it is used, and would
    /// fail the first call after that broker is back.
    pub(super) fn forget_connections(&self) {
        self.pool.retain(|_| false);
    }

    /// Makes connections that are not shared, for streams that last.
    pub(crate) fn dialer(&self) -> &Dialer {
        self.pool.dialer()
    }

    /// Changes what the name servers are told about this broker.
    pub(crate) fn change_own_status(&self, change: impl FnOnce(&mut ReplicationStatus)) {
        let mut status = self.own_status.lock();
        let before = status.clone();
        change(&mut status);
        if *status != before {
            self.log.signals.announce_broker();
        }
    }

    pub(crate) fn master_went_without_slave(&self) -> bool {
        self.master_went_without_slave.load(Ordering::Relaxed)
    }

    /// On a follower: notes what the name servers say of its master, or last knew of it.
    pub(super) fn note_masters_listing(&self) {
        let known = self
            .same_group()
            .into_iter()
            .chain(self.absent_from_same_group());
        let masters: Vec<_> = known.filter(|peer| peer.role() == Role::Master).collect();
        let Some(term) = masters.iter().map(|master| master.term).max() else {
            return;
        };
        let went_without = masters
            .iter()
            .any(|master| master.term == term && master.goes_without_slave);
        self.master_went_without_slave
            .store(went_without, Ordering::Relaxed);
    }

    /// Whether any name server has sent a listing during this run.
    pub(crate) fn has_been_listed(&self) -> bool {
        !self.listings.lock().is_empty()
    }

    /// Whether any name server is connected now.
    pub(crate) fn has_nameserver(&self) -> bool {
        self.listings
            .lock()
            .keys()
            .any(|nameserver| !nameserver.is_empty())
    }

    pub(crate) fn listing_changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) fn note_listing(&self, nameserver: &str, listing: Listing) {
        let mut listings = self.listings.lock();
        listings.remove("");
        listings.insert(nameserver.into(), listing);
        drop(listings);
        self.forget_connections();
        self.changes.send_replace(());
    }

    pub(crate) fn lose_nameserver(&self, nameserver: &str) {
        let mut listings = self.listings.lock();
        let Some(last) = listings.remove(nameserver) else {
            return;
        };
        if listings.is_empty() {
            listings.insert(String::new(), last);
        }
        drop(listings);
        self.changes.send_replace(());
    }

    pub(crate) fn info(&self) -> BrokerInfo {
        let config = &self.config;
        let state = self.log.store.state();
        let ReplicationStatus {
            role,
            slaves,
            goes_without_slave,
        } = self.own_status.lock().clone();
        BrokerInfo {
            cluster: config.cluster.clone(),
            name: config.name.clone(),
            id: config.id(),
            address: self.address.clone(),
            published_address: config.published_address.clone().unwrap_or_default(),
            max_body_bytes: config.max_body_bytes as u32,
            role: role.into(),
            term: state.epoch_history.term(),
            standing: state.catalog.standing_of(&config.name).into(),
            stands_in: self.log.stands_in(),
            slaves,
            goes_without_slave,
        }
    }

    /// The brokers of this cluster that any name server lists. There may be repeats.
    pub(crate) fn listed(&self, is_wanted: impl Fn(&BrokerInfo) -> bool) -> Vec<BrokerInfo> {
        let listings = self.listings.lock();
        listings
            .values()
            .flat_map(|listing| &listing.brokers)
            .filter(|broker| broker.cluster == self.config.cluster && is_wanted(broker))
            .cloned()
            .collect()
    }

    /// The live master of each broker group, in name order. This broker is given for its own group, in any role.
    pub(crate) fn masters(&self) -> Vec<BrokerInfo> {
        let mut masters = self.listed(|broker| broker.role() == Role::Master);
        masters.sort_by_key(|master| master.term);
        let by_name: BTreeMap<_, _> = masters
            .into_iter()
            .chain([self.info()])
            .map(|master| (master.name.clone(), master))
            .collect();
        by_name.into_values().collect()
    }

    /// For each broker group in name order, the broker that serves its consumers: its master, or else a slave.
    pub(crate) fn serving_brokers(&self) -> Vec<BrokerInfo> {
        let mut brokers = self
            .listed(|broker| (&broker.name, broker.id) != (&self.config.name, self.config.id()));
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
    pub(crate) fn same_group(&self) -> Vec<BrokerInfo> {
        self.listed(|broker| broker.name == self.config.name && broker.id != self.config.id())
    }

    /// The other brokers of this broker group that a name server remembers, and that are not up.
    pub(crate) fn absent_from_same_group(&self) -> Vec<BrokerInfo> {
        let listings = self.listings.lock();
        let absent = listings.values().flat_map(|listing| &listing.absent);
        absent
            .filter(|broker| broker.name == self.config.name && broker.id != self.config.id())
            .cloned()
            .collect()
    }

    /// The broker groups that a layout should name, whether or not they are up.
    pub(crate) fn active_broker_groups(&self) -> Result<Vec<String>> {
        let groups = self.log.store.state().catalog.broker_groups.clone();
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
}
