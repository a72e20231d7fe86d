//! A connected member, and the receipt by which it names what it was leased.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use bytes::{Buf, BufMut, Bytes};
use mrmq_proto::v1::Join;
use mrmq_store::{QueueKey, TopicId};
use mrmq_transport::access::Principal;
use tokio_util::sync::CancellationToken;

use crate::clock::SteadyMs;
use crate::signals::Bell;

/// One session of one member. Its counters change only under its group's lock.
pub(crate) struct Member {
    /// Random, so that no session can be mistaken for an earlier one.
    pub session_id: u64,
    pub join: Join,
    pub address: String,
    pub principal: Principal,
    /// It stands for clients that poll. It may take from any queue, and its leases never count as lost.
    pub polls: bool,
    pub bell: Arc<Bell>,
    /// Cancelled when a newer session takes its id.
    pub replaced: CancellationToken,
    leased_messages: AtomicU64,
    leased_bytes: AtomicU64,
    /// No lease of its expires before this.
    first_deadline: AtomicI64,
}

impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        self.session_id == other.session_id
    }
}

impl Eq for Member {}

/// An amount of messages, counted both ways.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub messages: u64,
    pub bytes: u64,
}

impl Load {
    /// What is left of this allowance, if anything is.
    pub(super) fn less(self, used: Self) -> Option<Self> {
        let left = Self {
            messages: self.messages.saturating_sub(used.messages),
            bytes: self.bytes.saturating_sub(used.bytes),
        };
        (left.messages > 0 && left.bytes > 0).then_some(left)
    }

    pub(super) fn min(self, other: Self) -> Self {
        Self { messages: self.messages.min(other.messages), bytes: self.bytes.min(other.bytes) }
    }

    pub(super) fn share(self, parts: usize) -> Self {
        let parts = parts.max(1) as u64;
        Self { messages: self.messages.div_ceil(parts), bytes: self.bytes.div_ceil(parts) }
    }
}

impl Member {
    pub(super) fn for_polls(group: &str) -> Self {
        let (group, member_id) = (group.into(), format!("polling-{:012x}", fastrand::u64(..1 << 48)));
        Self {
            polls: true,
            ..Self::new(
                Join { group, member_id, prefetches: true, accepts_compressed: true, ..Join::default() },
                String::new(),
                // Each poll is checked by itself.
                Principal::trusted(),
            )
        }
    }

    pub(super) fn new(mut join: Join, address: String, principal: Principal) -> Self {
        if join.member_id.is_empty() {
            join.member_id = uuid::Uuid::new_v4().simple().to_string();
        }
        let (bell, replaced, leased_messages, leased_bytes) = Default::default();
        let first_deadline = SteadyMs::NEVER.0.into();
        Self {
            session_id: fastrand::u64(..),
            polls: false,
            join,
            address,
            principal,
            bell,
            replaced,
            leased_messages,
            leased_bytes,
            first_deadline,
        }
    }

    pub(crate) fn load(&self) -> Load {
        Load { messages: self.leased_messages.load(Relaxed), bytes: self.leased_bytes.load(Relaxed) }
    }

    pub(super) fn add_load(&self, load: Load) {
        self.leased_messages.fetch_add(load.messages, Relaxed);
        self.leased_bytes.fetch_add(load.bytes, Relaxed);
    }

    pub(super) fn remove_load(&self, load: Load) {
        self.leased_messages.fetch_sub(load.messages, Relaxed);
        self.leased_bytes.fetch_sub(load.bytes, Relaxed);
    }

    pub(super) fn first_deadline(&self) -> SteadyMs {
        SteadyMs(self.first_deadline.load(Relaxed))
    }

    pub(super) fn note_deadline(&self, deadline: SteadyMs) {
        self.first_deadline.fetch_min(deadline.0, Relaxed);
    }

    pub(super) fn forget_deadlines(&self) {
        self.first_deadline.store(SteadyMs::NEVER.0, Relaxed);
    }
}

/// Who gave a lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Issuer {
    /// The last in its log.
    pub epoch: u64,
    pub is_slave: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Receipt {
    pub issuer: Issuer,
    pub generation: u64,
    pub queue: QueueKey,
    pub turn: u64,
}

impl Receipt {
    pub(super) fn encode(self) -> Bytes {
        let mut bytes = Vec::with_capacity(33);
        [self.issuer.epoch, self.generation, self.turn].into_iter().for_each(|number| bytes.put_u64(number));
        [self.queue.topic.0, self.queue.queue].into_iter().for_each(|number| bytes.put_u32(number));
        bytes.put_u8(self.issuer.is_slave.into());
        bytes.into()
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let (epoch, generation, turn) =
            (bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?, bytes.try_get_u64().ok()?);
        let queue = QueueKey { topic: TopicId(bytes.try_get_u32().ok()?), queue: bytes.try_get_u32().ok()? };
        Some(Self {
            issuer: Issuer { epoch, is_slave: bytes.try_get_u8().ok()? != 0 },
            generation,
            queue,
            turn,
        })
    }
}

#[cfg(feature = "fuzzing")]
pub fn reencode_receipt(bytes: &[u8]) -> Option<Vec<u8>> {
    Receipt::decode(bytes).map(|receipt| receipt.encode().into())
}
