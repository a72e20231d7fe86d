//! The broker's place in the cluster: it stays registered with every name server, and learns from
//! them of the other brokers and of layouts that it has missed.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use mrmq_proto::transport::{Backoff, Connection, describe};
use mrmq_proto::v1::{BrokerInfo, Registration, Routes};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::core::Core;
use crate::error::Error;

/// Keeps one registration well within a gRPC message.
const LAYOUTS_PER_REGISTRATION: usize = 512;

#[derive(Default)]
pub(crate) struct Cluster {
    /// What each connected name server lists.
    brokers_by_nameserver: Mutex<BTreeMap<String, Vec<BrokerInfo>>>,
}

impl Core {
    /// The live masters in name order, this one included.
    pub(crate) fn masters(&self) -> Vec<BrokerInfo> {
        let listed = self.cluster.brokers_by_nameserver.lock();
        let all = listed.values().flatten().chain([&self.info]);
        all.map(|broker| (&broker.name, broker)).collect::<BTreeMap<_, _>>().into_values().cloned().collect()
    }

    /// Keeps the broker registered with one name server. `first_outcome` is told whether the first
    /// attempt was refused outright.
    pub(crate) async fn stay_registered(
        self: Arc<Self>,
        nameserver: String,
        first_outcome: mpsc::Sender<Error>,
    ) {
        let mut first_outcome = Some(first_outcome);
        let mut backoff = Backoff::default();
        loop {
            let Err(status) = self
                .register(&nameserver, || {
                    first_outcome = None;
                    backoff.reset();
                })
                .await;
            self.cluster.brokers_by_nameserver.lock().remove(&nameserver);
            if let Some(first_outcome) = first_outcome.take().filter(|_| status.code() == Code::AlreadyExists)
            {
                return drop(first_outcome.send(Error::Conflict(describe(&status))).await);
            }
            if backoff.is_fresh() {
                tracing::warn!(nameserver, "not registered, and trying again: {}", describe(&status));
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
    }

    async fn register(
        &self,
        nameserver: &str,
        mut on_listed: impl FnMut(),
    ) -> Result<std::convert::Infallible, Status> {
        let (outbound, registrations) = mpsc::channel(1);
        let listen = async {
            let mut client = Connection::to(nameserver)?.name_server();
            let mut routes = client.register(ReceiverStream::new(registrations)).await?.into_inner();
            while let Some(Routes { brokers, layouts }) = routes.message().await? {
                self.cluster.brokers_by_nameserver.lock().insert(nameserver.to_owned(), brokers);
                for layout in layouts {
                    let held = self
                        .store
                        .state()
                        .catalog
                        .topics
                        .get(&layout.topic)
                        .and_then(|topic| topic.layout.version);
                    if layout.version > held
                        && let Err(error) = self.put_layout(layout, false).await
                    {
                        tracing::warn!("a layout from the name server was not stored: {error}");
                    }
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

    /// Sends the broker's details and layouts, then each change, with heartbeats in between.
    async fn announce<Never>(&self, outbound: mpsc::Sender<Registration>) -> Never {
        let mut changes = self.signals.catalog_version.subscribe();
        let (mut broker, mut announced, mut heartbeat_is_due) =
            (Some(self.info.clone()), OrdMap::new(), true);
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
            while std::mem::take(&mut heartbeat_is_due) || !changed.is_empty() {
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
