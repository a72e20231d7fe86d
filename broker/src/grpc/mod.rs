//! The adapter for our own gRPC API. It translates, and holds no rules.

mod admin;
mod audit;
pub(crate) mod consume;
mod messaging;
mod peer;
mod replica;

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use mrmq_proto::limits::MAX_GRPC_MESSAGE_BYTES;
use mrmq_proto::v1::{self, admin_server, messaging_server, peer_server, replica_server};
use mrmq_transport::server::{GrpcServer, report_unhealthy};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Code, Response, Status};

use crate::core::Core;
use crate::error::{Error, Result};

const SERVICES: [&str; 4] = [
    messaging_server::SERVICE_NAME,
    admin_server::SERVICE_NAME,
    peer_server::SERVICE_NAME,
    replica_server::SERVICE_NAME,
];

#[derive(Clone)]
struct Service(Arc<Core>);

type Reply<T> = Result<Response<T>, Status>;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

impl Service {
    /// What a task sends, and then its error if it has one. Replies point into the log, which may be cut once the
    /// store has closed, so none is sent after that.
    fn stream_of<T: Send + 'static>(
        &self,
        sent: mpsc::Receiver<T>,
        task: JoinHandle<Result<()>>,
    ) -> Reply<Replies<T>> {
        let closed = self.0.closed.clone();
        let sent = ReceiverStream::new(sent).take_while(move |_| std::future::ready(!closed.is_cancelled()));
        let failure = task
            .map(|ended| stream::iter(ended.unwrap_or_else(|_| Err(Error::stopping())).err()))
            .flatten_stream();
        Ok(Response::new(sent.map(Ok).chain(failure.map(|error| Err(error.into()))).boxed()))
    }
}

fn reply<T>(result: Result<T>) -> Reply<T> {
    Ok(Response::new(result?))
}

/// In proto3, an empty string is how a field is left out.
fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

pub(crate) async fn serve(core: &Arc<Core>, listener: TcpListener) -> Result<()> {
    let service = Service(Arc::clone(core));
    let routes = Routes::new(
        messaging_server::MessagingServer::new(service.clone())
            .max_decoding_message_size(MAX_GRPC_MESSAGE_BYTES),
    )
    .add_service(crate::apache::service(core))
    .add_service(admin_server::AdminServer::new(service.clone()))
    .add_service(
        peer_server::PeerServer::new(service.clone()).max_decoding_message_size(MAX_GRPC_MESSAGE_BYTES),
    )
    .add_service(
        replica_server::ReplicaServer::new(service).max_decoding_message_size(MAX_GRPC_MESSAGE_BYTES),
    );
    let server = GrpcServer::new(routes, &SERVICES).await?;
    let health = server.health.clone();
    core.spawn_until_stop({
        let core = Arc::clone(core);
        async move {
            core.store.failed().await;
            report_unhealthy(&health, &SERVICES).await;
        }
    });
    Ok(server.serve(listener, &core.security, core.config.client_silence_limit, core.closed.clone()).await?)
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use mrmq_store::Error as Store;
        let code = match &error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::Denied(_) => Code::PermissionDenied,
            Error::NotFound(_) | Error::Store(Store::Trimmed) => Code::NotFound,
            Error::Layout { held, .. } if held.is_deleted() => Code::NotFound,
            Error::Conflict(_) | Error::Layout { .. } => Code::FailedPrecondition,
            Error::Limit(_) | Error::Store(Store::Busy | Store::Io { .. } | Store::DiskFull { .. }) => {
                Code::ResourceExhausted
            }
            Error::TryAgain(_) | Error::Store(Store::Stopped(_) | Store::ReplicaAway) => Code::Aborted,
            Error::Store(Store::FlushTimeout(_) | Store::ReplicaTimeout) => Code::DeadlineExceeded,
            Error::Store(Store::Unconfirmed(_)) => Code::Unknown,
            damage if damage.is_damage() => Code::DataLoss,
            Error::Store(_) | Error::Io(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

impl From<Error> for v1::Refusal {
    fn from(error: Error) -> Self {
        Status::from(error).into()
    }
}
