//! How clients, and brokers as clients, reach a server.

use std::error::Error;
use std::time::Duration;

use tonic::Status;
use tonic::transport::{Channel, Endpoint, Uri};

use crate::limits::MAX_GRPC_MESSAGE_BYTES;
use crate::v1::admin_client::AdminClient;
use crate::v1::messaging_client::MessagingClient;
use crate::v1::name_server_client::NameServerClient;
use crate::v1::replica_client::ReplicaClient;
use crate::{Invalid, require};

pub const DEFAULT_NAMESERVER: &str = "127.0.0.1:9876";
/// The environment variable that lists the name servers.
pub const NAMESERVER_VARIABLE: &str = "NAMESRV_ADDR";

/// HTTP/2's default of 16 KiB would cost a system call for every dozen messages.
pub(crate) const HTTP2_FRAME_BYTES: u32 = 1 << 20;

/// Checks that `address` is `host:port`.
pub fn check_address(address: &str) -> Result<Uri, Invalid> {
    let is_bare = |uri: &Uri| {
        uri.authority().is_some_and(|authority| authority == address && !address.contains('@'))
            && uri.host().is_some_and(|host| !host.is_empty())
            && uri.port_u16().is_some_and(|port| port != 0)
    };
    let uri = format!("http://{address}").parse().ok().filter(is_bare);
    uri.ok_or_else(|| {
        Invalid(format!("{address:?} is not an address; write host:port, such as {DEFAULT_NAMESERVER}"))
    })
}

/// Splits a list of addresses that has `;` or `,` between them.
pub fn parse_addresses(list: &str) -> Result<Vec<String>, Invalid> {
    let mut addresses = Vec::new();
    for address in list.split([';', ',']).map(str::trim).filter(|address| !address.is_empty()) {
        check_address(address)?;
        if !addresses.iter().any(|known| known == address) {
            addresses.push(address.to_owned());
        }
    }
    require!(!addresses.is_empty(), "no name server is named; give one, such as {DEFAULT_NAMESERVER}");
    Ok(addresses)
}

/// A connection that is made on first use and made again, resolving the name anew, after it breaks.
#[derive(Clone, Debug)]
pub struct Connection(pub Channel);

impl Connection {
    /// Must be called inside a Tokio runtime.
    pub fn to(address: &str) -> Result<Self, Invalid> {
        let endpoint = Endpoint::from(check_address(address)?)
            .connect_timeout(Duration::from_secs(2))
            .tcp_nodelay(true)
            // A frozen or cut-off server is given up within seven seconds.
            .http2_keep_alive_interval(Duration::from_secs(2))
            .keep_alive_timeout(Duration::from_secs(5))
            .max_frame_size(HTTP2_FRAME_BYTES)
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(64 << 20);
        Ok(Self(endpoint.connect_lazy()))
    }

    pub fn name_server(&self) -> NameServerClient<Channel> {
        NameServerClient::new(self.0.clone()).max_decoding_message_size(MAX_GRPC_MESSAGE_BYTES)
    }

    pub fn messaging(&self) -> MessagingClient<Channel> {
        MessagingClient::new(self.0.clone()).max_decoding_message_size(MAX_GRPC_MESSAGE_BYTES)
    }

    /// A piece of the log is as large as its largest unit.
    pub fn replica(&self) -> ReplicaClient<Channel> {
        ReplicaClient::new(self.0.clone()).max_decoding_message_size(1 << 30)
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.0.clone()).max_decoding_message_size(MAX_GRPC_MESSAGE_BYTES)
    }
}

/// The most telling text in a status: what the server said, or the transport's root cause.
pub fn describe(status: &Status) -> String {
    match std::iter::successors(status.source(), |&cause| cause.source()).last() {
        Some(root) => root.to_string(),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}

/// The pause before trying a server again. It doubles, from 10 ms to half a second.
#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        let pause_ms = (10 << self.failures.min(6)).min(500);
        self.failures = self.failures.saturating_add(1);
        Duration::from_millis(pause_ms)
    }

    /// Whether nothing has failed since the last reset. Lets an outage be logged once.
    pub fn is_fresh(&self) -> bool {
        self.failures == 0
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_people_type_them() {
        assert_eq!(parse_addresses(" ns1:9876; [::1]:9877,ns1:9876;").unwrap(), ["ns1:9876", "[::1]:9877"]);
        for bad in
            ["", ";", "ns1", "ns1:", ":9876", "ns1:99999", "ns1:0", "http://ns1:9876", "a:1/b", "u@h:1"]
        {
            assert!(parse_addresses(bad).is_err(), "{bad:?}");
        }
    }
}
