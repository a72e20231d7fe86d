//! Server addresses, as people write them.

use mrmq_proto::{Invalid, require};
use tonic::transport::Uri;

/// Where a client looks for a name server unless it is told otherwise.
pub const DEFAULT_NAMESERVER: &str = "127.0.0.1:9876";
/// The environment variable that lists the name servers.
pub const NAMESERVER_VARIABLE: &str = "NAMESRV_ADDR";

/// Checks that `address` is `host:port`.
pub fn check_address(address: &str) -> Result<Uri, Invalid> {
    let is_bare = |uri: &Uri| {
        uri.authority()
            .is_some_and(|authority| authority == address && !address.contains('@'))
            && uri.host().is_some_and(|host| !host.is_empty())
            && uri.port_u16().is_some_and(|port| port != 0)
    };
    let uri = format!("http://{address}").parse().ok().filter(is_bare);
    uri.ok_or_else(|| {
        Invalid(format!(
            "{address:?} is not an address; write host:port, such as {DEFAULT_NAMESERVER}"
        ))
    })
}

/// Splits a list of addresses that has `;` or `,` between them.
pub fn parse_addresses(list: &str) -> Result<Vec<String>, Invalid> {
    let mut addresses = Vec::new();
    for address in list
        .split([';', ','])
        .map(str::trim)
        .filter(|address| !address.is_empty())
    {
        check_address(address)?;
        if !addresses.iter().any(|known| known == address) {
            addresses.push(address.to_owned());
        }
    }
    require!(
        !addresses.is_empty(),
        "no name server is named; give one, such as {DEFAULT_NAMESERVER}"
    );
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_people_type_them() {
        assert_eq!(
            parse_addresses(" ns1:9876; [::1]:9877,ns1:9876;").unwrap(),
            ["ns1:9876", "[::1]:9877"]
        );
        for bad in [
            "",
            ";",
            "ns1",
            "ns1:",
            ":9876",
            "ns1:99999",
            "ns1:0",
            "http://ns1:9876",
            "a:1/b",
            "u@h:1",
        ] {
            assert!(parse_addresses(bad).is_err(), "{bad:?}");
        }
    }
}
