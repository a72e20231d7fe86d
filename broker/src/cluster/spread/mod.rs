//! How the catalog spreads: broker groups, topics, consumer groups and subscriptions belong to the
//! whole cluster.
//!
//! Each of them is an [`Entry`], and every master holds every entry. There is one way for an entry
//! to get into a master's log, [`Spread::merge`], which gives the same result in whatever order
//! entries arrive. Entries reach it in two ways:
//!
//! - Each master `watch`es the catalog of every other broker group. That alone is enough to bring a
//!   master that is new, or has been away, up to date.
//! - A master that makes an entry also offers it to the others at once, in this file, so that the
//!   change holds on every master that is up when its caller is answered.
//!
//! `plan` has the rules of a merge. `deletion` makes tombstones, after counting what is `unread`.

mod deletion;
mod merge;
mod plan;
mod unread;
mod watch;
mod wire;

use std::sync::Arc;

use futures_util::future::join_all;
use mrmq_proto::limits::MAX_GRPC_MESSAGE_BYTES;
use mrmq_proto::v1::peer_client::PeerClient;
use mrmq_proto::v1::{BrokerInfo, MergeCatalogRequest};
use mrmq_transport::{Connection, describe};
use tokio::time::timeout;
use tonic::Code;

pub(crate) use self::deletion::{PendingDeletions, Safety};
pub(crate) use self::unread::{describe_losses, unread_of};
use self::watch::Hearing;
pub(crate) use self::wire::{decode_entries, encode_entries};
use crate::clock::Clock;
use crate::cluster::Members;
use crate::cluster::PEER_TIMEOUT;
use crate::cluster::Peers;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::log::Log;
use crate::model::state::Entry;

/// When a master takes an entry that it is offered.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Adopt {
    /// Whatever is newer in it.
    Always,
    /// Only if the master has no live entry of that name, or has one that the offered entry says
    /// was deleted.
    IfAbsent,
}

/// Keeps this broker's catalog in step with those of the other broker groups.
pub(crate) struct Spread {
    config: Arc<Config>,
    clock: Clock,
    log: Arc<Log>,
    peers: Arc<Peers>,
    members: Arc<dyn Members>,
    hearing: Hearing,
    pub pending_deletions: PendingDeletions,
}

impl Spread {
    pub(crate) fn new(
        config: Arc<Config>,
        clock: Clock,
        log: Arc<Log>,
        peers: Arc<Peers>,
        members: Arc<dyn Members>,
    ) -> Self {
        Self {
            config,
            clock,
            log,
            peers,
            members,
            hearing: Hearing::default(),
            pending_deletions: PendingDeletions::default(),
        }
    }

    /// Makes new entries on every master that is up, and returns what the masters then hold under
    /// those names.
    ///
    /// The masters are asked in name order. Two brokers that make an entry of one name at the same
    /// time therefore meet at the first master, and the later one goes on with the earlier one's
    /// entry.
    pub(crate) async fn introduce(&self, entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let mut entries = self.log.state().catalog.with_dependencies(entries);
        if !entries.iter().all(|entry| entry.name().is_shared()) {
            return self.merge(entries, Adopt::IfAbsent).await;
        }
        for master in self.peers.masters() {
            if let Some(held) = self.offer(&master, &entries, Adopt::IfAbsent).await? {
                entries = held;
            }
        }
        Ok(entries)
    }

    /// Stores changed entries on every master that is up, and returns all that those masters then
    /// hold under the same names.
    pub(crate) async fn spread(&self, entries: &[Entry]) -> Result<Vec<Entry>> {
        let masters = self.peers.masters();
        let answers = join_all(
            masters
                .iter()
                .map(|master| self.offer(master, entries, Adopt::Always)),
        )
        .await;
        let mut held = Vec::new();
        for answer in answers {
            held.extend(answer?.unwrap_or_default());
        }
        Ok(held)
    }

    /// Returns what the master then holds, or `None` if it is away. It hears of the entries when it
    /// is back.
    async fn offer(
        &self,
        master: &BrokerInfo,
        entries: &[Entry],
        adopt: Adopt,
    ) -> Result<Option<Vec<Entry>>> {
        if master.name == self.config.name {
            return self.merge(entries.to_vec(), adopt).await.map(Some);
        }
        let request = MergeCatalogRequest {
            entries: Some(encode_entries(
                entries.to_vec(),
                &self.log.read_wall_clock(),
            )),
            only_if_absent: adopt == Adopt::IfAbsent,
        };
        match timeout(PEER_TIMEOUT, self.peer(master)?.merge_catalog(request)).await {
            Ok(Ok(held)) => {
                decode_entries(held.into_inner(), &self.log.read_wall_clock()).map(Some)
            }
            Ok(Err(status)) if status.code() == Code::ResourceExhausted => {
                Err(Error::Limit(describe(&status)))
            }
            Ok(Err(_)) | Err(_) => Ok(None),
        }
    }

    fn peer(&self, broker: &BrokerInfo) -> Result<PeerClient<Connection>> {
        Ok(self
            .peers
            .connection(&broker.address)?
            .peer()
            .max_decoding_message_size(MAX_GRPC_MESSAGE_BYTES))
    }
}
