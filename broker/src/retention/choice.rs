//! How far to trim. A trim that would copy more than a tenth of what it frees waits.

use std::collections::BTreeMap;
use std::ops::Range;

use mrmq_store::{Extent, Offset, Position, QueueKey, Reader, Trim};
use rangemap::RangeSet;

use super::needs::Needs;
use crate::error::Result;
use crate::limits::MAX_SURVIVORS;
use crate::state::State;

const FREED_PER_COPIED: u64 = 10;
/// How many waiting messages are read to guess the size of them all.
const SAMPLES: usize = 32;

pub(super) struct Circumstances {
    pub segments: Vec<Range<Position>>,
    /// Nothing after this may go.
    pub limit: Position,
    /// Going this far is enough. Otherwise it goes as far as it can.
    pub wanted: Option<Position>,
    /// The segment that is being written may be ended.
    pub may_roll: bool,
    pub image_bytes: u64,
}

pub(super) enum Choice {
    Wait,
    /// End the last segment, so that the next look can trim it.
    Roll,
    /// With the log's new start.
    Trim(Position, Trim),
}

struct Pricer<'a> {
    log: &'a Reader,
    kept: BTreeMap<QueueKey, RangeSet<Offset>>,
    /// Of the timers and the undecided transactions.
    waiting: Vec<Position>,
    start: Position,
    image_bytes: u64,
}

pub(super) fn choose(
    log: &Reader,
    state: &State,
    needs: &Needs,
    circumstances: &Circumstances,
) -> Result<Choice> {
    let Circumstances { segments, limit, wanted, may_roll, image_bytes } = circumstances;
    let Some((last, sealed)) = segments.split_last() else { return Ok(Choice::Wait) };
    let mut pricer = Pricer {
        log,
        kept: needs.kept(log, &state.catalog),
        waiting: Vec::new(),
        start: segments[0].start,
        image_bytes: *image_bytes,
    };

    // A few are enough to try, since the next look goes on from there.
    let ends: Vec<_> = sealed.iter().map(|segment| segment.end).filter(|end| end <= limit).collect();
    let enough = wanted.map_or(ends.len(), |wanted| ends.partition_point(|end| *end < wanted));
    let is_tried =
        |index: &usize| (index + 1).is_power_of_two() || index + 1 == ends.len() || *index == enough;
    let in_order_of_preference = (enough..ends.len()).chain((0..enough).rev()).filter(is_tried);
    // Listing the timers is the dearest part, so it is left until the messages alone would allow a trim.
    let affordable: Vec<_> =
        in_order_of_preference.map(|index| ends[index]).filter(|end| pricer.is_fair(*end)).collect();
    let may_roll = *may_roll && pricer.would_drop_from(last) && pricer.is_fair(last.end);
    if !affordable.is_empty() || may_roll {
        pricer.waiting =
            state.timers.positions().chain(state.transactions.undecided.keys().copied()).collect();
    }
    Ok(match affordable.into_iter().find(|end| pricer.is_fair(*end)) {
        Some(start) => {
            let kept = |key| {
                pricer
                    .kept
                    .get(&key)
                    .map_or(vec![crate::state::EVERY_OFFSET], |kept| kept.iter().cloned().collect())
            };
            Choice::Trim(start, log.plan_trim(start, std::mem::take(&mut pricer.waiting), kept)?)
        }
        None if may_roll && pricer.is_fair(last.end) => Choice::Roll,
        None => Choice::Wait,
    })
}

impl Pricer<'_> {
    /// What is kept of each queue's messages before a position, and the offsets that it has there.
    fn kept_before(&self, end: Position) -> impl Iterator<Item = Extent> {
        self.kept.iter().filter_map(move |(key, kept)| {
            let mut queue = self.log.queue(*key)?;
            let before = Offset(0)..queue.offset_at_position(end);
            let ranges = kept.iter().take_while(|range| range.start < before.end);
            Some(ranges.map(|range| queue.extent(range.start..range.end.min(before.end))).sum())
        })
    }

    fn would_drop_from(&self, segment: &Range<Position>) -> bool {
        self.kept.iter().any(|(key, kept)| {
            let from =
                self.log.queue(*key).map_or(Offset(0), |mut queue| queue.offset_at_position(segment.start));
            let (gone, in_segment) = (self.log.gone(*key), from..self.log.end_offset(*key).max(from));
            kept.gaps(&in_segment).any(|dropped| !gone.contains(&dropped))
        })
    }

    fn is_fair(&self, end: Position) -> bool {
        let allowed_bytes = (end - self.start) / FREED_PER_COPIED;
        let is_within = |cost: &Extent| cost.bytes <= allowed_bytes && cost.messages <= MAX_SURVIVORS;
        let mut cost = Extent { messages: 0, bytes: self.image_bytes };
        self.kept_before(end).chain(std::iter::once_with(|| self.waiting_before(end))).all(|more| {
            cost += more;
            is_within(&cost)
        })
    }

    fn waiting_before(&self, end: Position) -> Extent {
        let before: Vec<_> = self.waiting.iter().filter(|position| **position < end).collect();
        let samples = fastrand::choose_multiple(before.iter(), SAMPLES);
        let sampled_bytes: usize = samples
            .iter()
            .filter_map(|position| self.log.event(***position).ok())
            .map(|event| event.len())
            .sum();
        Extent {
            messages: before.len() as u64,
            bytes: (sampled_bytes * before.len() / samples.len().max(1)) as u64,
        }
    }
}
