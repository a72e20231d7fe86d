//! Loopback addresses for servers that stop and start.
//!
//! Tests run side by side in one process, and many start programs. From its fork to its exec, each of those has a
//! copy of every listener, so a port can stay taken for a moment after its owner has closed it.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

use tokio::net::TcpSocket;

use crate::eventually;

/// A free address that a server can come back on, because the kernel never hands out its port.
pub fn steady_address() -> String {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    loop {
        let step = u32::from(NEXT.fetch_add(1, Ordering::Relaxed));
        let port = 12_000 + (std::process::id() % 400 * 50 + step) % 20_000;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port as u16));
        if is_free(address) {
            return address.to_string();
        }
    }
}

/// Waits until nothing listens on an address.
pub async fn vacated(address: SocketAddr) {
    eventually!(is_free(address));
}

/// The probe does not listen, so on Linux a copy of it keeps nobody out.
fn is_free(address: SocketAddr) -> bool {
    let probe = TcpSocket::new_v4().unwrap();
    probe.set_reuseaddr(true).unwrap();
    probe.bind(address).is_ok()
}
