//! Reading claimed offsets from the log, through the subscription's filter. This may wait for the disk.

use std::ops::Range;
use std::sync::Arc;

use mrmq_proto::MessageView;
use mrmq_store::{Offset, QueueKey, QueueReader, Reader};

use super::expiry::Expiry;
use super::member::Load;
use super::subscribe::Terms;
use crate::envelope::Queued;
use crate::error::{Error, Result};

/// One read gives up its claim after passing over this much that is filtered out or has expired.
const MAX_SKIPPED_BYTES: u64 = 8 << 20;

/// Offsets that are set aside for one session while it reads them.
pub(super) struct Claim {
    pub queue: QueueKey,
    pub offsets: Range<Offset>,
    pub limit: Load,
    pub terms: Arc<Terms>,
    /// The queue holds the group's retries, which have passed the filter already.
    pub is_retry: bool,
    /// The member is to hold this one message and no other.
    pub alone: bool,
    /// No message is suspect to a member that polls.
    pub is_polled: bool,
    /// They are few, and have only just been written, so reading them does not wait for the disk.
    pub is_fresh: bool,
    /// Set if the queue's messages have a maximum age.
    pub expiry: Option<Expiry>,
}

#[derive(Default)]
pub(super) struct Page {
    pub messages: Vec<Queued>,
    pub bytes: u64,
    /// Every claimed offset below this is in `messages`, is filtered out, or has expired.
    pub end: Offset,
    pub expired: u64,
    /// What stopped the read at `end`, other than a limit.
    pub obstacle: Option<Obstacle>,
}

pub(super) enum Obstacle {
    /// A retry that must be leased alone.
    Suspect,
    Damaged(String),
}

/// Reads a page for each claim, within `room_bytes` for them all.
pub(super) fn read_pages(log: &Reader, claims: &[Claim], mut room_bytes: u64, expand: bool) -> Vec<Page> {
    let read = |claim: &Claim| {
        let mut page = Page { end: claim.offsets.start, ..Page::default() };
        let limit = Load { bytes: claim.limit.bytes.min(room_bytes), ..claim.limit };
        match log.queue(claim.queue).map(|mut queue| page.fill(&mut queue, claim, limit, expand)) {
            // The lane is about to hear that it is gone.
            None | Some(Ok(()) | Err(Error::Store(mrmq_store::Error::Trimmed))) => {}
            Some(Err(error)) => page.obstacle = Some(Obstacle::Damaged(error.to_string())),
        }
        room_bytes = room_bytes.saturating_sub(page.bytes);
        page
    };
    claims.iter().map(read).collect()
}

impl Page {
    fn fill(&mut self, queue: &mut QueueReader, claim: &Claim, limit: Load, expand: bool) -> Result<()> {
        let Terms { filter, tag_hashes, .. } = &*claim.terms;
        let tag_hashes = tag_hashes.as_ref().filter(|_| !claim.is_retry);
        let mut skipped_bytes = 0;
        self.messages.reserve(limit.messages.min(claim.offsets.end - claim.offsets.start) as usize);
        while self.end < claim.offsets.end
            && (self.messages.len() as u64) < limit.messages
            && self.bytes < limit.bytes
            && skipped_bytes < MAX_SKIPPED_BYTES
        {
            if let Some(hashes) = tag_hashes
                && hashes.binary_search(&queue.tag_hash(self.end)?).is_err()
            {
                self.end = self.end + 1;
                continue;
            }
            let record = queue.message(self.end)?;
            if claim.expiry.as_ref().is_some_and(|expiry| expiry.covers(&record)) {
                skipped_bytes += record.payload.len() as u64;
                self.expired += 1;
                self.end = self.end + 1;
                continue;
            }
            let mut queued = Queued::decode(record)?;
            if claim.is_retry && queued.envelope.suspect && !claim.alone && !claim.is_polled {
                self.obstacle = Some(Obstacle::Suspect);
                break;
            }
            let bytes = queued.envelope.size_bytes() as u64;
            if claim.is_retry
                || filter.is_everything()
                || claim.terms.passes(&queued.envelope.view()?, &queued.envelope)
            {
                if expand && queued.envelope.view()?.compressed {
                    queued.envelope.message = MessageView::expand(queued.envelope.message)?;
                }
                self.bytes += bytes;
                self.messages.push(queued);
            } else {
                skipped_bytes += bytes;
            }
            self.end = self.end + 1;
        }
        Ok(())
    }
}
