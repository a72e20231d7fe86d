//! What the name server and the broker share as gRPC servers.

mod accept;
mod gate;
mod keys;
mod monitor;
mod refusals;
mod security;
mod text_file;
mod tls;

use std::io;
use std::net::IpAddr;
use std::time::Duration;

pub use mrmq_proto::DESCRIPTORS;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

pub use self::accept::Peer;
pub use self::keys::SIGNED_HEADER;
pub use self::monitor::{Labels, Monitored, Scrape, monitor};
pub(crate) use self::refusals::Call;
pub use self::security::{Security, SecuritySettings};
pub use self::text_file::read_text_file;
use crate::dialer::HTTP2_FRAME_BYTES;

/// How long a stopping server waits for clients that do not hang up.
const STOP_GRACE: Duration = Duration::from_secs(2);

/// Set on a call that a name server has passed on: "loopback" if its client dialled a loopback address.
pub const RELAYED_HEADER: &str = "x-mrmq-relayed";
/// Set beside [`RELAYED_HEADER`]: the client's address. Any caller can claim one, so it is only for the log.
pub const RELAYED_FOR_HEADER: &str = "x-mrmq-relayed-for";

/// Marks a request whose client dialled a loopback address, whatever forwarded it from there.
#[derive(Clone, Copy)]
pub struct DialledLoopback;

pub fn is_loopback_host(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Some services, with gRPC health and reflection beside them.
pub struct GrpcServer {
    routes: Routes,
    pub health: HealthReporter,
}

impl GrpcServer {
    /// `names` are the full names of the services in `routes`.
    pub async fn new(routes: Routes, names: &[&str]) -> io::Result<Self> {
        let (health, health_service) = tonic_health::server::health_reporter();
        for name in names {
            health
                .set_service_status(name, ServingStatus::Serving)
                .await;
        }
        let reflection = || {
            let mut builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name("grpc.health.v1.Health");
            for name in names {
                builder = builder.with_service_name(*name);
            }
            builder
        };
        let routes = routes
            .add_service(health_service)
            .add_service(reflection().build_v1().map_err(io::Error::other)?)
            .add_service(reflection().build_v1alpha().map_err(io::Error::other)?);
        Ok(Self { routes, health })
    }

    /// Serves until `stop`. A connection that answers no ping for `silence_limit` is closed.
    pub async fn serve(
        self,
        listener: TcpListener,
        security: &Security,
        silence_limit: Duration,
        stop: CancellationToken,
    ) -> io::Result<()> {
        let gate_security = security.clone();
        let routes = self.routes.prepare();
        let gate = tower::service_fn(move |request| {
            gate::admit(gate_security.clone(), routes.clone(), request)
        });
        let serving = Server::builder()
            .http2_keepalive_interval(Some(silence_limit / 3))
            .http2_keepalive_timeout(Some(silence_limit / 3 * 2))
            .max_concurrent_streams(1024)
            // Larger ones are no faster on the way in, and leave the allocator holding tens of megabytes.
            .max_frame_size(HTTP2_FRAME_BYTES / 4)
            // The windows are also the most that a client can make the server buffer unread.
            .initial_stream_window_size(1 << 20)
            .initial_connection_window_size(16 << 20)
            .serve_with_incoming_shutdown(
                gate,
                accept::handshaken(listener, security.tls.clone()),
                stop.cancelled(),
            );
        let reloading_keys = async {
            match &security.keys {
                Some(keys) => keys.keep_reloading().await,
                None => std::future::pending().await,
            }
        };
        let grace_over = async {
            stop.cancelled().await;
            tokio::time::sleep(STOP_GRACE).await;
        };
        let outcome = tokio::select! {
            result = serving => result.map_err(io::Error::other),
            () = grace_over => Ok(()),
            never = reloading_keys => never,
            never = security.refusals.end_periods() => never,
        };
        security.refusals.end_period();
        outcome
    }
}

/// Reports every service, and the server as a whole, as not serving.
pub async fn report_unhealthy(health: &HealthReporter, names: &[&str]) {
    for name in names.iter().chain(&[""]) {
        health
            .set_service_status(name, ServingStatus::NotServing)
            .await;
    }
}
