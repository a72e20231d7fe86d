//! Listing, resending and purging dead letters.

use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::stream::BoxStream;
use mrmq_proto::v1::{self, ClearDeadLettersRequest, Origin};

use super::asking::Scope;
use super::{Admin, ByBroker};
use crate::routes::Broker;
use crate::time::time_from_ms;
use crate::{Received, Result};

/// A message that a group gave up on. One that is damaged is empty, and its error says so.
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

/// Which of a group's dead letters are meant.
#[derive(Clone, Debug)]
pub enum Letters {
    /// Every one.
    All,
    /// Those with these message ids. An empty list means none.
    WithIds(Vec<String>),
}

/// What resending or purging dead letters did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cleared {
    /// How many were resent or purged.
    pub messages: u64,
    /// How many could not be resent, because their topic has been deleted or they are damaged.
    pub not_resent: u64,
}

impl Admin {
    /// A group's dead letters, broker by broker and oldest first. They are fetched as they are read.
    pub async fn list_dead_letters(
        &self,
        group: &str,
    ) -> Result<BoxStream<'static, Result<DeadLetter>>> {
        let group = group.to_owned();
        self.paged(0, move |broker, from_offset| {
            let request = v1::ListDeadLettersRequest {
                group: group.clone(),
                from_offset,
            };
            async move {
                let page = broker
                    .answer(broker.connection.admin().list_dead_letters(request))
                    .await?;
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

    /// Delivers dead letters to their group again, from attempt 1.
    pub async fn resend_dead_letters(&self, group: &str, letters: Letters) -> Result<Cleared> {
        self.clear_dead_letters(
            ClearDeadLettersRequest {
                group: group.into(),
                resend: true,
                ..Default::default()
            },
            letters,
        )
        .await
    }

    /// Discards dead letters.
    pub async fn purge_dead_letters(&self, group: &str, letters: Letters) -> Result<Cleared> {
        self.clear_dead_letters(
            ClearDeadLettersRequest {
                group: group.into(),
                ..Default::default()
            },
            letters,
        )
        .await
    }

    async fn clear_dead_letters(
        &self,
        mut request: ClearDeadLettersRequest,
        letters: Letters,
    ) -> Result<Cleared> {
        match letters {
            Letters::All => {}
            // On the wire, no ids would mean all.
            Letters::WithIds(ids) if ids.is_empty() => return Ok(Cleared::default()),
            Letters::WithIds(ids) => request.message_ids = ids,
        }
        let request = &request;
        let clear = |broker: Arc<Broker>| async move {
            let mut pages = Vec::new();
            let mut offsets = None;
            loop {
                let request = ClearDeadLettersRequest {
                    offsets,
                    ..request.clone()
                };
                let page = broker
                    .answer(broker.connection.admin().clear_dead_letters(request))
                    .await?;
                offsets = page.rest;
                pages.push(page);
                if offsets.is_none() {
                    return Ok(pages);
                }
            }
        };
        let add_up = |pages: ByBroker<Vec<v1::ClearDeadLettersResponse>>| {
            pages
                .into_values()
                .flatten()
                .fold(Cleared::default(), |sum, page| Cleared {
                    messages: sum.messages + page.cleared,
                    not_resent: sum.not_resent + page.orphaned,
                })
        };
        self.ask(Scope::Cluster, clear)
            .await?
            .map(add_up)
            .into_result()
    }
}
