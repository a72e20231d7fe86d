//! A log that is a copy of another store's: appending that store's bytes, and giving up what differs from them.

pub(crate) mod copy;
pub(crate) mod diverged;
mod superseded;
