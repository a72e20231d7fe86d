//! The `Peer` service.

use std::sync::Arc;

use mrmq_proto::v1::peer_server::Peer;
use mrmq_proto::v1::{self, TopicLayout};
use tokio::sync::mpsc;
use tonic::Request;

use super::{Replies, Reply, Service, reply};
use crate::spread::{Adopt, decode_entries, encode_entries};
use crate::state::Entry;

fn adopt(only_if_absent: bool) -> Adopt {
    if only_if_absent { Adopt::IfAbsent } else { Adopt::Always }
}

#[tonic::async_trait]
impl Peer for Service {
    type WatchCatalogStream = Replies<v1::CatalogUpdate>;

    async fn watch_catalog(
        &self,
        request: Request<v1::WatchCatalogRequest>,
    ) -> Reply<Self::WatchCatalogStream> {
        let core = Arc::clone(&self.0);
        let (updates, outbound) = mpsc::channel(1);
        let feeding = async move {
            let fed = core.feed_watcher(&request.get_ref().broker_group, updates);
            core.stop.run_until_cancelled(fed).await.unwrap_or(Ok(()))
        };
        self.stream_of(outbound, tokio::spawn(feeding))
    }

    async fn merge_catalog(&self, request: Request<v1::MergeCatalogRequest>) -> Reply<v1::CatalogEntries> {
        let v1::MergeCatalogRequest { entries, only_if_absent } = request.into_inner();
        self.0.require_master()?;
        let entries = decode_entries(entries.unwrap_or_default(), &self.0.read_wall_clock())?;
        let held = self.0.merge(entries, adopt(only_if_absent)).await?;
        reply(Ok(encode_entries(held, &self.0.read_wall_clock())))
    }

    async fn prepare_deletion(&self, request: Request<v1::DeletionRequest>) -> Reply<v1::Unread> {
        reply(self.0.prepare_deletion(request.get_ref()).await)
    }

    async fn cancel_deletion(
        &self,
        request: Request<v1::DeletionRequest>,
    ) -> Reply<v1::CancelDeletionResponse> {
        self.0.cancel_deletion(request.get_ref());
        reply(Ok(v1::CancelDeletionResponse {}))
    }

    async fn put_layout(&self, request: Request<v1::PutLayoutRequest>) -> Reply<TopicLayout> {
        let v1::PutLayoutRequest { layout, only_if_absent } = request.into_inner();
        let layout = layout.unwrap_or_default();
        layout.check()?;
        self.0.require_master()?;
        // The caller sends a tombstone while it is deleting the topic, and one of no deletions only to read.
        let now =
            v1::Deletion { time_ms: Some(self.0.clock.wall_ms()), forced: true, prepared_on: Vec::new() };
        if layout.deletions() > 0 || !layout.is_deleted() {
            let entry =
                Entry::Topic { last_deletion: layout.is_deleted().then_some(now), layout: layout.clone() };
            self.0.merge(vec![entry], adopt(only_if_absent)).await?;
        }
        let state = self.0.store.state();
        reply(Ok(state.catalog.topics.get(&layout.topic).map_or(layout, |held| held.layout.clone())))
    }

    async fn release_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::DrainTopicResponse> {
        self.0.keyed_holds.release(&request.get_ref().topic);
        reply(Ok(v1::DrainTopicResponse {}))
    }

    async fn drain_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::DrainTopicResponse> {
        reply(self.0.drain_topic(&request.get_ref().topic).await.map(|()| v1::DrainTopicResponse {}))
    }
}
