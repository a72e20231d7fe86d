//! The log line that each administrative change leaves.

use std::fmt::Display;

use mrmq_transport::access::Principal;
use mrmq_transport::server::Peer;
use tonic::Request;

/// Whoever makes an administrative call.
pub(super) struct Operator {
    pub principal: Principal,
    address: String,
}

impl Operator {
    pub(super) fn of<T>(request: &Request<T>) -> Self {
        Self { principal: Principal::of(request), address: Peer::address_of(request) }
    }

    /// `change` is in the past tense, and quotes any name that has not been checked.
    pub(super) fn log(&self, change: impl Display) {
        let key = self.principal.key().unwrap_or("anonymous");
        tracing::info!(key, from = self.address, "an operator {change}");
    }
}

/// The end of a log line, for a change that may have been forced.
pub(super) fn by_force(force: bool) -> &'static str {
    if force { ", by force" } else { "" }
}
