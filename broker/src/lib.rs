//! The broker of mini-RocketMQ: it stores messages and runs their delivery.
//!
//! A message comes in through `grpc` or `apache`, is checked and appended by `publish`, and is leased to a
//! consumer by `delivery`. Everything durable is an `event` in the log, and `state` is their sum.
//! `spread` shares topics, groups and subscriptions with the other masters.
//! `run` opens the store as a master or a slave, and `replication` keeps the two in step.

mod admin;
mod apache;
mod clock;
mod cluster;
mod config;
mod core;
mod delivery;
mod dump;
mod envelope;
mod error;
mod event;
mod filter;
#[cfg(test)]
mod frozen_events;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod grpc;
mod keys;
mod limits;
mod metrics;
mod publish;
mod registration;
mod replication;
mod retention;
mod run;
#[cfg(test)]
mod seeded;
mod set_aside;
mod signals;
mod spread;
mod state;
mod timers;
mod topics;
mod transactions;

pub use clock::{SystemClock, TimeSource, Uptime};
pub use config::{Config, Role, parse_duration};
pub use dump::{DumpedRecord, dump, repair};
pub use error::Error;
pub use run::Broker;
pub use set_aside::{LeftOut, LostKind, LostMessage, SetAside};
