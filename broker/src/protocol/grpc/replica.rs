//! The `Replica` service.

use std::sync::Arc;

use mrmq_proto::v1;
use mrmq_proto::v1::replica_server::Replica;
use tokio::sync::mpsc;
use tonic::{Request, Streaming};

use super::messaging::decoded;
use super::{Replies, Reply, Service, reply};

/// Pieces that may wait for a follower to read them.
const PIECE_BACKLOG: usize = 2;

#[tonic::async_trait]
impl Replica for Service {
    async fn describe_log(&self, _: Request<v1::DescribeLogRequest>) -> Reply<v1::LogSummary> {
        reply(self.0.log_summary().await)
    }

    type FollowStream = Replies<v1::LogPiece>;

    async fn follow(
        &self,
        request: Request<Streaming<v1::FollowRequest>>,
    ) -> Reply<Self::FollowStream> {
        let (pieces, outbound) = mpsc::channel(PIECE_BACKLOG);
        let feeding = Arc::clone(&self.0).feed_follower(decoded(request.into_inner()), pieces);
        self.stream_of(
            outbound,
            tokio::spawn(self.0.lifecycle().watch_for_panic(feeding)),
        )
    }

    async fn forward_progress(
        &self,
        request: Request<v1::SlaveProgress>,
    ) -> Reply<v1::ForwardProgressResponse> {
        reply(
            self.0
                .accept_progress(request.into_inner())
                .await
                .map(|()| v1::ForwardProgressResponse {}),
        )
    }

    async fn step_down(&self, _: Request<v1::StepDownRequest>) -> Reply<v1::StepDownResponse> {
        self.0.step_down_for_promotion();
        reply(Ok(v1::StepDownResponse {}))
    }
}
