//! Keeping the log's timeline in step with the broker's clock.

use std::sync::Arc;

use mrmq_store::{Offset, QueueKey, Reader};

use super::{Writer, append_events};
use crate::clock::{Clock, SMALLEST_STEP_MS, TimeSource, Uptime};
use crate::error::Result;
use crate::model::event::{self, ClockPeriod, Event};
use crate::model::state::Timeline;

/// One reading of the wall clock, with the steps that the clock has taken before it.
pub(crate) struct WallReading {
    pub now_ms: i64,
    skew_ms: i64,
    timeline: Arc<Timeline>,
}

impl WallReading {
    pub(super) fn take(clock: &Clock, timeline: Arc<Timeline>) -> Self {
        let now_ms = clock.wall_ms();
        Self {
            now_ms,
            skew_ms: now_ms.saturating_sub(clock.steady().0),
            timeline,
        }
    }

    /// See [`Timeline::by_present_clock`].
    pub(crate) fn by_present_clock(&self, reading_ms: i64) -> i64 {
        self.timeline.by_present_clock(reading_ms, self.skew_ms)
    }

    /// See [`Timeline::by_clock_of_the_time`].
    pub(crate) fn by_clock_of_the_time(&self, time_ms: i64) -> i64 {
        self.timeline.by_clock_of_the_time(time_ms, self.skew_ms)
    }
}

/// A clock that goes on with the steady time of a log.
pub(crate) fn resume_clock(
    source: Arc<dyn TimeSource>,
    timeline: &Timeline,
    last_store_time_ms: i64,
) -> Clock {
    let uptime = source.uptime();
    let steady_ms = steady_after_stop(
        timeline,
        last_store_time_ms,
        source.wall_ms(),
        uptime.as_ref(),
    );
    Clock::starting_at(source, steady_ms, uptime)
}

/// The steady time at which a broker starts. It is never before the last thing in the log.
///
/// If the machine has not restarted since the log's last period began, its uptime says how much time has passed.
/// Otherwise only the wall clock can, and where that has two readings, the shorter stop is believed.
fn steady_after_stop(
    timeline: &Timeline,
    last_store_time_ms: i64,
    wall_ms: i64,
    uptime: Option<&Uptime>,
) -> i64 {
    let by_wall_clock = wall_ms.saturating_sub(timeline.skew_ms());
    // A log of format 1 has no period, and its last store time may be from a clock that was ahead long before.
    let Some(period) = timeline.last_logged_period() else {
        return by_wall_clock;
    };
    let mut earliest = period.steady_ms;
    if last_store_time_ms != 0 {
        earliest = earliest.max(last_store_time_ms.saturating_sub(period.skew_ms));
    }
    if let Some((then, now)) = period.uptime.as_ref().zip(uptime)
        && then.boot_id == now.boot_id
    {
        return period
            .steady_ms
            .saturating_add(now.ms.saturating_sub(then.ms))
            .max(earliest);
    }
    // The clock's last step may have been a mistake that was undone during the stop.
    let if_step_was_undone = wall_ms.saturating_sub(timeline.skew_before_last_period_ms());
    if (earliest..by_wall_clock).contains(&if_step_was_undone) {
        if_step_was_undone
    } else {
        by_wall_clock.max(earliest)
    }
}

/// The period that must begin in the log before the wall clock's present reading can be stored, if one must.
fn new_period(clock: &Clock, timeline: &Timeline, wall_ms: i64) -> Option<ClockPeriod> {
    let steady_ms = clock.steady().0;
    let skew_ms = wall_ms - steady_ms;
    let is_in_period = |period: &ClockPeriod| {
        let boot_id = period.uptime.as_ref().map(|uptime| &*uptime.boot_id);
        skew_ms.abs_diff(period.skew_ms) < SMALLEST_STEP_MS && boot_id == clock.boot_id()
    };
    if timeline.last_logged_period().is_some_and(is_in_period) {
        return None;
    }
    let uptime = clock
        .uptime()
        .map(|Uptime { boot_id, ms }| event::Uptime { boot_id, ms });
    Some(ClockPeriod {
        start: 0,
        steady_ms,
        skew_ms,
        uptime,
    })
}

/// Whether the wall clock has taken a step that the log has yet to note.
pub(crate) fn clock_has_stepped(clock: &Clock, timeline: &Timeline) -> bool {
    new_period(clock, timeline, clock.wall_ms()).is_some()
}

/// On the writer: the store time for the messages that are about to be appended. This first logs any step that the
/// wall clock has taken.
pub(crate) fn store_time_ms(clock: &Clock, writer: &mut Writer) -> Result<i64> {
    let wall_ms = clock.wall_ms();
    let timeline = &writer.state().timeline;
    if let Some(period) = new_period(clock, timeline, wall_ms) {
        let step_ms = period.skew_ms.saturating_sub(timeline.skew_ms());
        if step_ms.unsigned_abs() >= SMALLEST_STEP_MS {
            tracing::warn!(by_ms = step_ms, "the wall clock has stepped");
        }
        append_events(
            writer,
            &[Event::ClockSet(ClockPeriod {
                start: writer.end().0,
                ..period
            })],
        )?;
    }
    Ok(wall_ms)
}

/// The offset in each queue of its first message at or after a time on the wall clock.
pub(crate) fn offsets_at_time(
    log: &Reader,
    timeline: &Timeline,
    queues: &[QueueKey],
    time_ms: i64,
) -> Vec<Result<Offset>> {
    let wall_time = timeline.wall_times();
    let find = |queue: &QueueKey| {
        let Some(mut queue) = log.queue(*queue) else {
            return Ok(Offset(0));
        };
        Ok(queue.offset_at_time(time_ms, |message| {
            wall_time(message.position, message.store_time_ms)
        })?)
    };
    queues.iter().map(find).collect()
}
