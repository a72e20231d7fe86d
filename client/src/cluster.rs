//! What a client knows of the cluster. Name servers push it, and it outlasts them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use mrmq_proto::transport::{Backoff, Connection, describe};
use mrmq_proto::v1::{BrokerInfo, CreateTopicRequest, Routes, TopicLayout, WatchRoutesRequest};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Response, Status};

use crate::{Error, ErrorKind, Result};

/// How long a broker has to answer a call that is not a send.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Cluster {
    pub table: watch::Sender<RouteTable>,
    _watchers: JoinSet<()>,
}

#[derive(Clone)]
pub(crate) struct Broker {
    pub info: BrokerInfo,
    pub connection: Connection,
}

#[derive(Default)]
pub(crate) struct RouteTable {
    /// A broker stays while any layout names it, whether or not a name server still lists it.
    pub brokers: BTreeMap<String, Arc<Broker>>,
    /// By address: the brokers that each name server lists, or why it cannot be asked.
    pub nameservers: BTreeMap<String, Result<Vec<BrokerInfo>, String>>,
    /// Each with the connected name server that gave it, if one did.
    layouts: HashMap<String, (Arc<TopicLayout>, Option<String>)>,
}

impl RouteTable {
    /// `None` for a topic that is unknown or deleted.
    pub(crate) fn layout(&self, topic: &str) -> Option<&Arc<TopicLayout>> {
        self.layouts.get(topic).map(|(layout, _)| layout).filter(|layout| !layout.is_deleted())
    }

    pub(crate) fn layouts(&self) -> impl Iterator<Item = &Arc<TopicLayout>> {
        self.layouts.values().map(|(layout, _)| layout).filter(|layout| !layout.is_deleted())
    }

    pub(crate) fn is_listed(&self, broker: &str) -> bool {
        self.nameservers.values().flatten().flatten().any(|listed| listed.name == broker)
    }

    /// The names of all the brokers that hold queues.
    pub(crate) fn holders(&self) -> HashSet<String> {
        self.layouts().flat_map(|layout| &layout.shards).map(|shard| shard.broker.clone()).collect()
    }

    fn apply(&mut self, nameserver: &str, routes: Routes) {
        for layout in routes.layouts {
            // A name server may take back what it said itself, as it does when a cluster starts afresh.
            let stands = |(known, source): &(Arc<TopicLayout>, Option<String>)| {
                known.version > layout.version && source.as_ref().is_some_and(|source| source != nameserver)
            };
            if !self.layouts.get(&layout.topic).is_some_and(stands) {
                self.layouts.insert(layout.topic.clone(), (Arc::new(layout), Some(nameserver.into())));
            }
        }
        for info in &routes.brokers {
            if self.brokers.get(&info.name).is_none_or(|known| known.info != *info)
                && let Ok(connection) = Connection::to(&info.address)
            {
                self.brokers.insert(info.name.clone(), Arc::new(Broker { info: info.clone(), connection }));
            }
        }
        let is_empty = routes.brokers.is_empty();
        self.nameservers.insert(nameserver.into(), Ok(routes.brokers));
        let unlisted: Vec<_> =
            self.brokers.keys().filter(|name| !is_empty && !self.is_listed(name)).cloned().collect();
        if !unlisted.is_empty() {
            let holders = self.holders();
            self.brokers.retain(|name, _| !unlisted.contains(name) || holders.contains(name));
        }
    }

    fn lose(&mut self, nameserver: &str, cause: String) {
        if let Some(Ok(_)) = self.nameservers.insert(nameserver.into(), Err(cause)) {
            self.layouts
                .values_mut()
                .for_each(|(_, source)| _ = source.take_if(|source| source == nameserver));
        }
    }

    /// Why no broker is known.
    pub(crate) fn why_empty(&self) -> Error {
        if self.nameservers.values().any(Result::is_ok) {
            return Error::unavailable(
                "no broker is registered with the name server; start one with `mrmq broker`",
            );
        }
        let causes = self
            .nameservers
            .iter()
            .filter_map(|(address, list)| Some(format!("{address}: {}", list.as_ref().err()?)));
        Error::unavailable(format!(
            "no name server can be reached ({}); start one with `mrmq dev`, or correct the address",
            causes.collect::<Vec<_>>().join("; ")
        ))
    }
}

impl Broker {
    /// Waits for the answer to a call on this broker.
    pub(crate) async fn answer<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        let name = &self.info.name;
        let answer = timeout(CALL_TIMEOUT, call).await;
        let answer = answer
            .map_err(|_| Error::unavailable(format!("{name} did not answer within {CALL_TIMEOUT:?}")))?;
        answer.map(Response::into_inner).map_err(|status| Error::from_status(name, &status))
    }
}

impl Cluster {
    pub(crate) fn watch(nameservers: Vec<String>) -> Self {
        let silent = nameservers.iter().map(|address| (address.clone(), Err("it has not answered".into())));
        let table = watch::Sender::new(RouteTable { nameservers: silent.collect(), ..RouteTable::default() });
        let watchers =
            nameservers.into_iter().map(|address| follow_nameserver(address, table.clone())).collect();
        Self { table, _watchers: watchers }
    }

    /// Takes a broker's word for a layout, if it is newer. One with no version means that the topic is gone.
    pub(crate) fn adopt(&self, layout: TopicLayout) {
        self.table.send_if_modified(|table| {
            let is_news = table
                .layouts
                .get(&layout.topic)
                .is_none_or(|(known, _)| known.version < layout.version || layout.version.is_none());
            if is_news {
                table.layouts.insert(layout.topic.clone(), (Arc::new(layout), None));
            }
            is_news
        });
    }

    /// Every known broker, the listed ones first. It waits until `deadline` for there to be one.
    pub(crate) async fn brokers(&self, deadline: Instant) -> Result<Vec<Arc<Broker>>> {
        drop(timeout_at(deadline, self.table.subscribe().wait_for(|table| !table.brokers.is_empty())).await);
        let table = self.table.borrow();
        let mut brokers: Vec<_> = table.brokers.values().cloned().collect();
        brokers.sort_by_key(|broker| !table.is_listed(&broker.info.name));
        if brokers.is_empty() { Err(table.why_empty()) } else { Ok(brokers) }
    }

    pub(crate) async fn broker(&self, name: &str, deadline: Instant) -> Result<Arc<Broker>> {
        drop(
            timeout_at(deadline, self.table.subscribe().wait_for(|table| table.brokers.contains_key(name)))
                .await,
        );
        let table = self.table.borrow();
        let missing = || {
            if table.brokers.is_empty() {
                table.why_empty()
            } else {
                Error::unavailable(format!("{name} is down"))
            }
        };
        table.brokers.get(name).cloned().ok_or_else(missing)
    }

    /// Calls one broker after another until one answers.
    pub(crate) async fn ask_any<T, F>(&self, deadline: Instant, call: impl Fn(Arc<Broker>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut failure = None;
        for broker in self.brokers(deadline).await? {
            match call(broker).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => _ = failure.get_or_insert(error),
                answer => return answer,
            }
        }
        Err(failure.unwrap_or_else(|| self.table.borrow().why_empty()))
    }

    /// The layout of a topic that is about to be sent to, which is created if need be.
    pub(crate) async fn layout_for_sending(
        &self,
        topic: &str,
        deadline: Instant,
    ) -> Result<Arc<TopicLayout>> {
        self.brokers(deadline).await?;
        if let Some(layout) = self.table.borrow().layout(topic) {
            return Ok(Arc::clone(layout));
        }
        let create = |broker: Arc<Broker>| async move {
            let request = CreateTopicRequest { topic: topic.into(), queues: None, on_first_send: true };
            broker.answer(broker.connection.admin().create_topic(request)).await
        };
        let layout = self.ask_any(deadline, create).await?;
        self.adopt(layout.clone());
        Ok(Arc::new(layout))
    }

    /// Keeps one task running for each known broker, and starts it anew when the broker moves.
    pub(crate) async fn for_each_broker<F, Never>(&self, work: impl Fn(Arc<Broker>) -> F) -> Never
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut table, mut running) = (self.table.subscribe(), BTreeMap::new());
        loop {
            let brokers = table.borrow_and_update().brokers.clone();
            running.retain(|name, (broker, _)| {
                brokers.get(name).is_some_and(|known| Arc::ptr_eq(known, broker))
            });
            for (name, broker) in brokers {
                running
                    .entry(name)
                    .or_insert_with(|| (Arc::clone(&broker), JoinSet::from_iter([work(broker)])));
            }
            // It cannot fail while the sender is borrowed.
            drop(table.changed().await);
        }
    }
}

async fn follow_nameserver(address: String, table: watch::Sender<RouteTable>) {
    let mut backoff = Backoff::default();
    loop {
        let following = async {
            let mut updates = Connection::to(&address)?
                .name_server()
                .watch_routes(WatchRoutesRequest {})
                .await?
                .into_inner();
            while let Some(routes) = updates.message().await? {
                table.send_modify(|table| table.apply(&address, routes));
                backoff.reset();
            }
            Ok::<_, Status>(())
        };
        let cause = following.await.map_or_else(|status| describe(&status), |()| "it has stopped".into());
        tracing::debug!(nameserver = address, "not connected: {cause}");
        table.send_modify(|table| table.lose(&address, cause));
        tokio::time::sleep(backoff.next_pause()).await;
    }
}
