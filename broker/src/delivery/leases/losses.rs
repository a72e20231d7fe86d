//! Finding a message that crashes its consumer, by counting the sessions that were lost while a
//! handler had it.

use std::ops::Range;

use mrmq_store::Offset;
use rangemap::RangeMap;

use super::{each_offset, overlap};

/// A message that was in a handler when this many sessions were lost is a *poison candidate*.
/// Candidates are leased apart from other messages, and the loss of a session that holds just one
/// is that message's failure.
pub(in crate::delivery) const POISON_LOSSES: u8 = 3;
/// A candidate that has been through a further loss is never again leased together with other
/// candidates.
const ALWAYS_ALONE_LOSSES: u8 = POISON_LOSSES + 1;
/// The most messages of one queue that are presumed to have been started, without a report.
const MAX_PRESUMED_STARTS: u64 = 64;

#[derive(Default)]
pub(super) struct SessionLosses {
    /// Every message that was taken from its holder without the holder's word, with how many of
    /// those times count against it. The count is 0 for a message that was only ever prefetched.
    counts: RangeMap<Offset, u8>,
    /// How many messages were presumed started at the last loss of a session that had reported no
    /// start.
    presumed_starts: u64,
    /// How many candidates have become done since a session was last lost.
    cleared_candidates: u64,
}

impl SessionLosses {
    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Notes that messages were taken from a holder that may yet handle and acknowledge them.
    pub(super) fn note_taken(&mut self, offsets: &Range<Offset>) {
        let new: Vec<_> = self.counts.gaps(offsets).collect();
        for range in new {
            self.counts.insert(range, 0);
        }
    }

    /// Counts a lost session against messages that were in its handlers.
    pub(super) fn count_loss(&mut self, offsets: &Range<Offset>) {
        if offsets.is_empty() {
            return;
        }
        self.cleared_candidates = 0;
        self.note_taken(offsets);
        let counts = self
            .counts
            .overlapping(offsets)
            .map(|(range, count)| (overlap(range, offsets), *count));
        for (range, count) in counts.collect::<Vec<_>>() {
            self.counts
                .insert(range, ALWAYS_ALONE_LOSSES.min(count + 1));
        }
    }

    /// How many of its first messages to count against, for a session that was lost with no start
    /// reported.
    ///
    /// A handler can crash its process before the report of its start has left. If such losses
    /// never counted, the consumer would crash on that message for ever. The culprit is near the
    /// front of what was prefetched, so the first loss counts against one message, and each further
    /// loss against twice as many.
    pub(super) fn presume_starts(&mut self) -> u64 {
        self.presumed_starts = (2 * self.presumed_starts).clamp(1, MAX_PRESUMED_STARTS);
        self.presumed_starts
    }

    pub(super) fn mark_poison_candidate(&mut self, offset: Offset) {
        self.counts.insert(offset..offset + 1, ALWAYS_ALONE_LOSSES);
    }

    pub(super) fn poison_candidates<'a>(
        &'a self,
        offsets: &'a Range<Offset>,
    ) -> impl Iterator<Item = Offset> {
        let candidates = self
            .counts
            .overlapping(offsets)
            .filter(|(_, count)| **count >= POISON_LOSSES);
        candidates.flat_map(|(range, _)| each_offset(&overlap(range, offsets)))
    }

    /// Where a lease of candidates that begins with `first` must end.
    ///
    /// A batch handler makes candidates of hundreds of messages at once, and nearly all of them are
    /// harmless. So a lease may hold as many as have been cleared since the last loss: one, one,
    /// two, four, and so on.
    pub(super) fn end_of_trial(&self, first: Offset) -> Offset {
        match self.counts.get_key_value(&first) {
            Some((range, &POISON_LOSSES)) => range.end.min(first + self.cleared_candidates.max(1)),
            _ => first + 1,
        }
    }

    /// The parts of `offsets` that were ever taken from a holder.
    pub(super) fn taken_among(&self, offsets: &Range<Offset>) -> Vec<Range<Offset>> {
        self.counts
            .overlapping(offsets)
            .map(|(range, _)| overlap(range, offsets))
            .collect()
    }

    /// Forgets messages that are done.
    pub(super) fn forget(&mut self, offsets: Range<Offset>) {
        self.cleared_candidates += self.poison_candidates(&offsets).count() as u64;
        self.counts.remove(offsets);
        if self.counts.is_empty() {
            *self = Self::default();
        }
    }
}
