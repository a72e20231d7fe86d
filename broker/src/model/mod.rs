//! The records of the log, and the state that is derived from them. Nothing here waits, locks or
//! talks to the network.

pub(crate) mod envelope;
pub(crate) mod event;
pub(crate) mod filter;
#[cfg(test)]
mod frozen_events;
pub(crate) mod policy;
pub(crate) mod search_keys;
pub(crate) mod state;
pub(crate) mod subscription;
