//! Reading a log that no broker is running on, for the `mrmq store` commands.

pub(crate) mod dump;
pub(crate) mod set_aside;
