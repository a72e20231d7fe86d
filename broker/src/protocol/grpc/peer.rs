//! The `Peer` service.

use std::sync::Arc;

use mrmq_proto::v1::peer_server::Peer;
use mrmq_proto::v1::{self, TopicLayout};
use tokio::sync::mpsc;
use tonic::Request;

use super::{Replies, Reply, Service, reply};
use crate::cluster::spread::Adopt;

fn adopt(only_if_absent: bool) -> Adopt {
    if only_if_absent {
        Adopt::IfAbsent
    } else {
        Adopt::Always
    }
}

#[tonic::async_trait]
impl Peer for Service {
    type WatchCatalogStream = Replies<v1::CatalogUpdate>;

    async fn watch_catalog(
        &self,
        request: Request<v1::WatchCatalogRequest>,
    ) -> Reply<Self::WatchCatalogStream> {
        let (updates, outbound) = mpsc::channel(1);
        let feeding = Arc::clone(&self.0).feed_catalog(request.into_inner().broker_group, updates);
        self.stream_of(
            outbound,
            tokio::spawn(self.0.lifecycle().watch_for_panic(feeding)),
        )
    }

    async fn merge_catalog(
        &self,
        request: Request<v1::MergeCatalogRequest>,
    ) -> Reply<v1::CatalogEntries> {
        let v1::MergeCatalogRequest {
            entries,
            only_if_absent,
        } = request.into_inner();
        reply(
            self.0
                .merge_catalog(entries.unwrap_or_default(), adopt(only_if_absent))
                .await,
        )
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
        let v1::PutLayoutRequest {
            layout,
            only_if_absent,
        } = request.into_inner();
        reply(
            self.0
                .put_layout(layout.unwrap_or_default(), adopt(only_if_absent))
                .await,
        )
    }

    async fn release_topic(
        &self,
        request: Request<v1::TopicRequest>,
    ) -> Reply<v1::DrainTopicResponse> {
        self.0.release_topic(&request.get_ref().topic);
        reply(Ok(v1::DrainTopicResponse {}))
    }

    async fn drain_topic(
        &self,
        request: Request<v1::TopicRequest>,
    ) -> Reply<v1::DrainTopicResponse> {
        reply(
            self.0
                .drain_topic(&request.get_ref().topic)
                .await
                .map(|()| v1::DrainTopicResponse {}),
        )
    }
}
