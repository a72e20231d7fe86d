//! The HTTP port for Prometheus and for probes: `/metrics`, `/livez` and `/readyz`.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::stream::{self, FuturesUnordered, StreamExt};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};
use tokio::net::{TcpListener, TcpStream};

use super::accept::{accepted, unwrap_tls};
use super::tls::Tls;
use super::{Peer, Security};
use crate::access::Principal;

const MAX_CONNECTIONS: usize = 64;
/// Each connection has one request, and this long for all of it.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub trait Monitored: Sync {
    /// Why it should not be given work, if it should not.
    fn unreadiness(&self) -> Option<String>;

    /// Only what `reader` may see.
    fn measure(&self, reader: &Principal, scrape: &mut Scrape) -> impl Future<Output = ()> + Send;
}

/// Label values are names, which need no escaping.
pub type Labels = Vec<(&'static str, String)>;

/// The figures of one moment.
pub struct Scrape(Registry);

impl Scrape {
    pub fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.0.register(name, help, metric);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value.try_into().unwrap_or(i64::MAX));
        self.add(name, help, gauge);
    }

    pub fn gauges(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge>::default();
        values.into_iter().for_each(|(labels, value)| {
            _ = family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX))
        });
        self.add(name, help, family);
    }

    pub fn counters(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        values.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.add(name, help, family);
    }
}

/// Serves until it is dropped.
pub async fn monitor<Never>(
    listener: Option<TcpListener>,
    security: &Security,
    server: &impl Monitored,
) -> Never {
    let tls = security.tls.for_http1();
    let mut connections = FuturesUnordered::new();
    let mut sockets = std::pin::pin!(stream::iter(listener).flat_map(accepted).chain(stream::pending()));
    loop {
        tokio::select! {
            Some(socket) = sockets.next(), if connections.len() < MAX_CONNECTIONS => {
                connections.push(tokio::time::timeout(CONNECTION_TIMEOUT, serve(socket, &tls, security, server)));
            }
            Some(_) = connections.next() => {}
        }
    }
}

async fn serve(socket: TcpStream, tls: &Tls, security: &Security, server: &impl Monitored) {
    let Ok((transport, peer)) = unwrap_tls(socket, tls).await else { return };
    let service = hyper::service::service_fn(|request| answer(request, peer, security, server));
    drop(
        hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(transport), service)
            .await,
    );
}

async fn answer(
    request: Request<Incoming>,
    peer: Peer,
    security: &Security,
    server: &impl Monitored,
) -> Result<Response<String>, Infallible> {
    let say = |status, text: &str| {
        let mut response = Response::new(format!("{text}\n"));
        *response.status_mut() = status;
        response
    };
    Ok(match request.uri().path() {
        "/livez" => say(StatusCode::OK, "alive"),
        "/readyz" => server
            .unreadiness()
            .map_or(say(StatusCode::OK, "ready"), |why| say(StatusCode::SERVICE_UNAVAILABLE, &why)),
        "/metrics" => match security.authenticate(Some(&peer), &request) {
            Ok((reader, _)) => {
                let reader = if reader.rights.monitor { Principal::trusted() } else { reader };
                let (mut scrape, mut response) =
                    (Scrape(Registry::with_prefix("mrmq")), Response::new(String::new()));
                scrape.gauge("ready", "Whether /readyz succeeds", server.unreadiness().is_none().into());
                server.measure(&reader, &mut scrape).await;
                // Writing to a string cannot fail.
                _ = prometheus_client::encoding::text::encode(response.body_mut(), &scrape.0);
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
                response
            }
            Err(why) => {
                let mut response = say(StatusCode::UNAUTHORIZED, why);
                response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic"));
                response
            }
        },
        _ => say(StatusCode::NOT_FOUND, "there are /metrics, /livez and /readyz"),
    })
}
