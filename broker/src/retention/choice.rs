//! How far to trim. A trim that would copy too much for what it frees waits, and one whose copies would not fit on
//! the disk is made in steps.

use std::collections::BTreeMap;
use std::ops::Range;

use mrmq_store::{Extent, Offset, Position, QueueKey, Reader, Trim};
use rangemap::RangeSet;

use super::needs::Needs;
use crate::error::Result;
use crate::limits::MAX_SURVIVORS;
use crate::model::state::State;

const FREED_PER_COPIED: u64 = 10;
/// The same while space is short, or the log is over its size.
const FREED_PER_COPIED_IF_URGENT: u64 = 2;
/// What a trim appends for each survivor besides the record: its wrapper, and its entries in the image.
const SURVIVOR_OVERHEAD_BYTES: u64 = 80;
/// How many waiting messages are read to guess the size of them all.
const SAMPLES: usize = 32;

pub(super) struct TrimInputs {
    pub segments: Vec<Range<Position>>,
    /// Nothing after this may go.
    pub limit: Position,
    /// Going this far is enough. Otherwise it goes as far as it can.
    pub wanted: Option<Position>,
    /// The segment that is being written may be ended.
    pub may_roll: bool,
    pub image_bytes: u64,
    /// How much the disk can still take.
    pub room_bytes: u64,
}

pub(super) enum Choice {
    Wait,
    /// End the last segment, so that the next look can trim it.
    Roll,
    /// With the log's new start.
    Trim(Position, Trim),
}

struct TrimCost<'a> {
    log: &'a Reader,
    kept: BTreeMap<QueueKey, RangeSet<Offset>>,
    /// Of the timers and the undecided transactions.
    waiting: Vec<Position>,
    start: Position,
    image_bytes: u64,
    freed_per_copied: u64,
}

pub(super) fn choose(
    log: &Reader,
    state: &State,
    needs: &Needs,
    inputs: &TrimInputs,
) -> Result<Choice> {
    let TrimInputs {
        segments,
        limit,
        wanted,
        may_roll,
        image_bytes,
        room_bytes,
    } = inputs;
    let Some((last, sealed)) = segments.split_last() else {
        return Ok(Choice::Wait);
    };
    let mut cost = TrimCost {
        log,
        kept: needs.kept(log, &state.catalog),
        waiting: Vec::new(),
        start: segments[0].start,
        image_bytes: *image_bytes,
        freed_per_copied: if wanted.is_some() {
            FREED_PER_COPIED_IF_URGENT
        } else {
            FREED_PER_COPIED
        },
    };

    // A few are enough to try, since the next look goes on from there.
    let ends: Vec<_> = sealed
        .iter()
        .map(|segment| segment.end)
        .filter(|end| end <= limit)
        .collect();
    let enough = wanted.map_or(ends.len(), |wanted| {
        ends.partition_point(|end| *end < wanted)
    });
    let is_tried = |index: &usize| {
        (index + 1).is_power_of_two() || index + 1 == ends.len() || *index == enough
    };
    let in_order_of_preference = (enough..ends.len())
        .chain((0..enough).rev())
        .filter(is_tried);
    // Listing the timers is the dearest part, so it is left until the messages alone would allow a trim.
    let affordable: Vec<_> = in_order_of_preference
        .map(|index| ends[index])
        .filter(|end| cost.is_worthwhile(*end))
        .collect();
    let may_roll = *may_roll && cost.would_drop_from(last) && cost.is_worthwhile(last.end);
    if !affordable.is_empty() || may_roll {
        cost.waiting = state
            .timers
            .positions()
            .chain(state.transactions.undecided.keys().copied())
            .collect();
    }
    // Units do not pack segments tightly, so half the room is left over, unless not even one segment could then go.
    let step_towards = |goal: Position| {
        let fitting =
            ends.partition_point(|end| *end <= goal && cost.costs_at_most(*end, room_bytes / 2));
        ends[..fitting]
            .last()
            .or(ends
                .first()
                .filter(|end| cost.costs_at_most(**end, *room_bytes)))
            .copied()
    };
    Ok(
        match affordable
            .into_iter()
            .find(|end| cost.is_worthwhile(*end))
            .and_then(step_towards)
        {
            Some(start) => {
                let kept = |key| {
                    cost.kept
                        .get(&key)
                        .map_or(vec![crate::model::state::EVERY_OFFSET], |kept| {
                            kept.iter().cloned().collect()
                        })
                };
                Choice::Trim(
                    start,
                    log.plan_trim(start, std::mem::take(&mut cost.waiting), kept)?,
                )
            }
            None if may_roll && cost.is_worthwhile(last.end) => Choice::Roll,
            None => Choice::Wait,
        },
    )
}

impl TrimCost<'_> {
    /// What each queue would need copied from before a position.
    fn kept_before(&self, end: Position) -> impl Iterator<Item = Extent> {
        self.kept.iter().filter_map(move |(key, kept)| {
            let mut queue = self.log.queue(*key)?;
            let last = queue.offset_at_position(end);
            let ranges = kept
                .iter()
                .take_while(|range| range.start < last)
                .map(|range| range.start..range.end.min(last));
            Some(
                ranges
                    .map(|range| queue.extent(range.clone()) - queue.extent_moved_to(&range, end))
                    .sum(),
            )
        })
    }

    fn would_drop_from(&self, segment: &Range<Position>) -> bool {
        self.kept.iter().any(|(key, kept)| {
            let from = self.log.queue(*key).map_or(Offset(0), |mut queue| {
                queue.offset_at_position(segment.start)
            });
            let (gone, in_segment) = (
                self.log.trimmed_ranges(*key),
                from..self.log.end_offset(*key).max(from),
            );
            kept.gaps(&in_segment)
                .any(|dropped| !gone.contains(&dropped))
        })
    }

    fn is_worthwhile(&self, end: Position) -> bool {
        self.costs_at_most(end, (end - self.start) / self.freed_per_copied)
    }

    fn costs_at_most(&self, end: Position, allowed_bytes: u64) -> bool {
        let is_within = |Extent { messages, bytes }: &Extent| {
            bytes + messages * SURVIVOR_OVERHEAD_BYTES <= allowed_bytes
                && *messages <= MAX_SURVIVORS
        };
        let mut cost = Extent {
            messages: 0,
            bytes: self.image_bytes,
        };
        self.kept_before(end)
            .chain(std::iter::once_with(|| self.waiting_before(end)))
            .all(|more| {
                cost += more;
                is_within(&cost)
            })
    }

    fn waiting_before(&self, end: Position) -> Extent {
        let locate = self.log.locator();
        let before: Vec<_> = self
            .waiting
            .iter()
            .filter(|position| locate(**position) < end)
            .collect();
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
