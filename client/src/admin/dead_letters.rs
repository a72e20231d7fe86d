//! Listing, resending and purging dead letters.

use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::stream::BoxStream;
use mrmq_proto::v1::{self, Origin};

use super::Admin;
use crate::received::time_from_ms;
use crate::routes::Broker;
use crate::{Received, Result};

/// A message that a group gave up on.
#[derive(Clone, Debug)]
pub struct DeadLetter {
    /// The broker that holds it.
    pub broker: String,
    /// Where it was first delivered from, and its last error.
    pub origin: Origin,
    /// How many deliveries failed.
    pub attempts: u32,
    /// When the group gave up.
    pub dead_time: SystemTime,
    message: Received,
}

impl Deref for DeadLetter {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.message
    }
}

/// What resending or purging dead letters did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cleared {
    /// How many were resent or purged.
    pub messages: u64,
    /// How many could not be resent, because their topic has been deleted.
    pub orphaned: u64,
}

impl Admin {
    /// A group's dead letters, broker by broker and oldest first. They are fetched as they are read.
    pub async fn dead_letters(&self, group: &str) -> Result<BoxStream<'static, Result<DeadLetter>>> {
        let group = group.to_owned();
        self.paged(0, move |broker, from_offset| {
            let request = v1::ListDeadLettersRequest { group: group.clone(), from_offset };
            async move {
                let page = broker.answer(broker.connection.admin().list_dead_letters(request)).await?;
                let letters = page.messages.into_iter().map(|stored| {
                    Ok(DeadLetter {
                        broker: broker.info.name.clone(),
                        origin: *stored.origin.unwrap_or_default(),
                        attempts: stored.attempt,
                        dead_time: time_from_ms(stored.store_time_ms),
                        message: Received::decode(stored.message)?,
                    })
                });
                Ok((letters.collect(), page.next_offset))
            }
        })
        .await
    }

    /// Delivers dead letters to their group again, from attempt 1: those with these ids, or all if none is given.
    pub async fn resend_dead_letters(&self, group: &str, message_ids: &[String]) -> Result<Cleared> {
        self.clear_dead_letters(group, message_ids, true).await
    }

    /// Discards dead letters: those with these ids, or all if none is given.
    pub async fn purge_dead_letters(&self, group: &str, message_ids: &[String]) -> Result<Cleared> {
        self.clear_dead_letters(group, message_ids, false).await
    }

    async fn clear_dead_letters(&self, group: &str, message_ids: &[String], resend: bool) -> Result<Cleared> {
        let clear = |broker: Arc<Broker>| async move {
            let (mut pages, mut offsets) = (Vec::new(), None);
            while pages.is_empty() || offsets.is_some() {
                let request = v1::ClearDeadLettersRequest {
                    group: group.into(),
                    resend,
                    message_ids: message_ids.into(),
                    offsets,
                };
                let page = broker.answer(broker.connection.admin().clear_dead_letters(request)).await?;
                offsets = page.rest;
                pages.push(page);
            }
            Ok(pages)
        };
        let pages = self.change(None, clear).await?.into_values().flatten();
        Ok(pages.fold(Cleared::default(), |sum, page| Cleared {
            messages: sum.messages + page.cleared,
            orphaned: sum.orphaned + page.orphaned,
        }))
    }
}
