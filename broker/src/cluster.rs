//! The broker's place in the cluster: it stays registered with every name server, and learns from
//! them of the other brokers and of layouts that it has missed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use mrmq_proto::limits::MAX_BROKERS;
use mrmq_proto::names;
use mrmq_proto::transport::{Backoff, Connection, Dialer, describe};
use mrmq_proto::v1::{BrokerGroup, BrokerInfo, GetRoutesRequest, Registration, Role, Routes, Standing};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::config::Config;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::run::Next;
use crate::topics::PEER_TIMEOUT;

/// Keeps one registration well within a gRPC message.
const LAYOUTS_PER_REGISTRATION: usize = 512;
/// Retired ones included.
const MAX_BROKER_GROUPS: usize = 4 * MAX_BROKERS;
/// How long a name server may take to drop this broker's own last run.
const NAME_PATIENCE: Duration = Duration::from_secs(1);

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

impl Cluster {
    pub(crate) fn has_been_listed(&self) -> bool {
        !self.brokers_by_nameserver.lock().is_empty()
    }

    fn note(&self, nameserver: &str, brokers: Option<Vec<BrokerInfo>>) {
        let mut lists = self.brokers_by_nameserver.lock();
        match (lists.remove(nameserver), brokers) {
            (_, Some(brokers)) => drop((lists.remove(""), lists.insert(nameserver.into(), brokers))),
            (Some(last), None) if lists.is_empty() => drop(lists.insert(String::new(), last)),
            (_, None) => {}
        }
    }
}

/// Whether a name server lists another broker of this group. It is an error if one has this broker's id too.
pub(crate) async fn has_listed_peer(config: &Config, dialer: &Dialer, address: &str) -> Result<bool> {
    let ask = async |nameserver: &String| {
        let mut client = dialer.connect(nameserver).ok()?.name_server();
        // No topic has an empty name, so this asks for no layouts.
        Some(
            timeout(PEER_TIMEOUT, client.get_routes(GetRoutesRequest { topics: vec![String::new()] }))
                .await
                .ok()?
                .ok()?
                .into_inner()
                .brokers,
        )
    };
    let deadline = Instant::now() + NAME_PATIENCE;
    loop {
        let listed = join_all(config.nameservers.iter().map(ask)).await.into_iter().flatten().flatten();
        let is_self = |broker: &BrokerInfo| {
            broker.address == address || Some(&broker.address) == config.published_address.as_ref()
        };
        let peers: Vec<_> = listed.filter(|broker| broker.name == config.name && !is_self(broker)).collect();
        match peers.iter().find(|peer| peer.id == config.id()) {
            None => return Ok(!peers.is_empty()),
            Some(holder) if Instant::now() >= deadline => {
                return Err(Error::Conflict(holder.name_is_taken()));
            }
            Some(_) => sleep(NAME_PATIENCE / 20).await,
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
    fn listed(&self, is_wanted: impl Fn(&BrokerInfo) -> bool) -> Vec<BrokerInfo> {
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

    /// Remembers a broker group. One that is known already changes only if `replace` is set.
    pub(crate) async fn set_standing(&self, group: BrokerGroup, replace: bool) -> Result<()> {
        names::check_broker(&group.name)?;
        self.decide(move |state| match state.catalog.broker_groups.contains_key(&group.name) {
            true if !replace => Ok(Vec::new()),
            false if state.catalog.broker_groups.len() >= MAX_BROKER_GROUPS => {
                Err(Error::Limit(format!("a broker remembers at most {MAX_BROKER_GROUPS} broker groups")))
            }
            _ => Ok(vec![Event::BrokerGroupSet(group)]),
        })
        .await
    }

    /// Keeps the broker registered with one name server. `unlisted` is dropped once the first attempt is over.
    pub(crate) async fn stay_registered(
        self: Arc<Self>,
        nameserver: String,
        mut unlisted: Option<mpsc::Sender<()>>,
    ) {
        let (mut backoff, mut refused_since) = (Backoff::default(), None);
        loop {
            let on_listed = || {
                unlisted = None;
                backoff.reset();
            };
            let Err(status) = self.register(&nameserver, on_listed).await;
            self.cluster.note(&nameserver, None);
            unlisted = None;
            let is_refused = status.code() == Code::AlreadyExists;
            let is_news = backoff.is_fresh() || is_refused && refused_since.is_none();
            refused_since = is_refused.then(|| refused_since.unwrap_or_else(Instant::now));
            // A broker that no name server has ever listed is the newcomer, and must not wait for the name.
            if refused_since.is_some_and(|since| since.elapsed() >= NAME_PATIENCE)
                && !self.cluster.has_been_listed()
            {
                return self.restart(Next::Exit(Error::Conflict(status.message().into())));
            }
            if is_news {
                tracing::warn!(nameserver, "not registered, and trying again: {}", describe(&status));
            }
            sleep(backoff.next_pause()).await;
        }
    }

    async fn register(
        &self,
        nameserver: &str,
        mut on_listed: impl FnMut(),
    ) -> Result<std::convert::Infallible, Status> {
        let (outbound, registrations) = mpsc::channel(1);
        let listen = async {
            let mut client = self.connect(nameserver)?.name_server();
            let mut updates = client.register(ReceiverStream::new(registrations)).await?.into_inner();
            while let Some(mut routes) = updates.message().await? {
                self.cluster.note(nameserver, Some(std::mem::take(&mut routes.brokers)));
                if self.is_master {
                    self.learn(routes).await;
                }
                on_listed();
            }
            Err(Status::unavailable("the name server has stopped"))
        };
        tokio::select! {
            result = listen => result,
            never = self.announce(outbound) => never,
        }
    }

    async fn learn(&self, routes: Routes) {
        let state = self.store.state();
        let (term, id) = (state.lineage.term(), self.config.id());
        let is_successor = |peer: &&BrokerInfo| {
            peer.term > term || peer.term == term && peer.role() == Role::Master && peer.id < id
        };
        if let Some(successor) = self.peers().iter().find(is_successor) {
            return self.step_down(&format!("broker {} is at term {}", successor.id, successor.term));
        }
        // A slave with no log may only have had its name mistyped.
        let new_groups = self.listed(|broker| {
            (broker.role() != Role::Slave || broker.stands_in)
                && !state.catalog.broker_groups.contains_key(&broker.name)
        });
        for BrokerInfo { name, standing, .. } in new_groups {
            self.set_standing(BrokerGroup { name, standing }, false)
                .await
                .unwrap_or_else(|error| tracing::warn!("a broker group was not noted: {error}"));
        }
        for layout in routes.layouts {
            if layout.version > state.catalog.topics.get(&layout.topic).and_then(|topic| topic.layout.version)
                && let Err(error) = self.put_layout(layout, false).await
            {
                tracing::warn!("a layout from the name server was not stored: {error}");
            }
        }
    }

    /// Sends the broker's details and layouts, then each change, with heartbeats in between.
    async fn announce<Never>(&self, outbound: mpsc::Sender<Registration>) -> Never {
        let mut changes = self.signals.catalog_version.subscribe();
        let (mut announced_info, mut announced, mut heartbeat_is_due) = (None, OrdMap::new(), true);
        let mut heartbeats = tokio::time::interval(self.config.heartbeat_interval);
        loop {
            let topics = self.store.state().catalog.topics.clone();
            let changed = announced.diff(&topics).filter_map(|change| match change {
                DiffItem::Add(_, topic) | DiffItem::Update { new: (_, topic), .. } => {
                    Some(topic.layout.clone())
                }
                DiffItem::Remove(..) => None,
            });
            let mut changed: Vec<_> = changed.collect();
            announced = topics;
            let mut broker =
                Some(self.info()).filter(|info| announced_info.replace(info.clone()).as_ref() != Some(info));
            while std::mem::take(&mut heartbeat_is_due) || !changed.is_empty() || broker.is_some() {
                let layouts = changed.split_off(changed.len().saturating_sub(LAYOUTS_PER_REGISTRATION));
                // If the stream has broken, its other half will say why.
                drop(outbound.send(Registration { broker: broker.take(), layouts }).await);
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = heartbeats.tick() => heartbeat_is_due = true,
            }
        }
    }
}
