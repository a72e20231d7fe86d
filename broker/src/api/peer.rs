//! What other brokers ask of this one. The transport admits only the cluster's own key to these
//! calls.

use std::sync::Arc;

use futures_util::Stream;
use mrmq_proto::v1::{
    self, CatalogEntries, CatalogUpdate, DeletionRequest, FollowRequest, LogPiece, LogSummary,
    SlaveProgress, TopicLayout, Unread,
};
use tokio::sync::mpsc;

use super::Api;
use crate::cluster::spread::{Adopt, decode_entries, encode_entries};
use crate::error::Result;
use crate::model::state::Entry;
use crate::replication::Side;

impl Api {
    /// Sends the whole catalog and then each change, until the watcher hangs up or the broker
    /// stops.
    pub(crate) async fn feed_catalog(
        self: Arc<Self>,
        broker_group: String,
        updates: mpsc::Sender<CatalogUpdate>,
    ) -> Result<()> {
        let fed = self.parts.spread.feed_watcher(&broker_group, updates);
        self.parts
            .lifecycle
            .stop
            .run_until_cancelled(fed)
            .await
            .unwrap_or(Ok(()))
    }

    /// Returns the entries that this master holds under the same names, after the merge.
    pub(crate) async fn merge_catalog(
        &self,
        entries: CatalogEntries,
        adopt: Adopt,
    ) -> Result<CatalogEntries> {
        self.parts.log.require_master()?;
        let entries = decode_entries(entries, &self.parts.log.read_wall_clock())?;
        let held = self.parts.spread.merge(entries, adopt).await?;
        Ok(encode_entries(held, &self.parts.log.read_wall_clock()))
    }

    pub(crate) async fn prepare_deletion(&self, request: &DeletionRequest) -> Result<Unread> {
        self.parts.spread.prepare_deletion(request).await
    }

    pub(crate) fn cancel_deletion(&self, request: &DeletionRequest) {
        self.parts.spread.cancel_deletion(request);
    }

    /// How a broker of version 0.1.0 offers a layout, during a rolling upgrade. Returns the layout
    /// that is then held.
    pub(crate) async fn put_layout(
        &self,
        layout: TopicLayout,
        adopt: Adopt,
    ) -> Result<TopicLayout> {
        layout.check()?;
        self.parts.log.require_master()?;
        // The caller sends a tombstone while it is deleting the topic, and one of no deletions only
        // to read.
        let now = v1::Deletion {
            time_ms: Some(self.parts.clock.wall_ms()),
            forced: true,
            prepared_on: Vec::new(),
        };
        if layout.deletions() > 0 || !layout.is_deleted() {
            let entry = Entry::Topic {
                last_deletion: layout.is_deleted().then_some(now),
                layout: layout.clone(),
            };
            self.parts.spread.merge(vec![entry], adopt).await?;
        }
        let state = self.parts.log.store.state();
        Ok(state
            .catalog
            .topics
            .get(&layout.topic)
            .map_or(layout, |held| held.layout.clone()))
    }

    /// Holds a topic's keyed sends, and waits for every orderly group to consume what was sent
    /// before.
    pub(crate) async fn drain_topic(&self, topic: &str) -> Result<()> {
        self.parts.topics.drain_topic(topic).await
    }

    /// Ends the hold that [`Self::drain_topic`] began.
    pub(crate) fn release_topic(&self, topic: &str) {
        self.parts.topics.keyed_holds.release(topic);
    }

    pub(crate) async fn log_summary(&self) -> Result<LogSummary> {
        self.parts.replication.log_summary().await
    }

    /// Streams this broker's log to another broker of its group.
    pub(crate) async fn feed_follower(
        self: Arc<Self>,
        requests: impl Stream<Item = Result<FollowRequest>> + Unpin,
        pieces: mpsc::Sender<LogPiece>,
    ) -> Result<()> {
        Arc::clone(&self.parts.replication)
            .feed_follower(requests, pieces)
            .await
    }

    /// Takes what consumers did on a slave while it stood in for this master.
    pub(crate) async fn accept_progress(&self, progress: SlaveProgress) -> Result<()> {
        match &self.parts.replication.side {
            Side::Leader(leader) => leader.accept_progress(progress).await,
            Side::Follower(_) => Err(self.parts.log.not_master()),
        }
    }

    pub(crate) fn step_down_for_promotion(&self) {
        self.parts
            .replication
            .step_down("a slave is being promoted");
    }
}
