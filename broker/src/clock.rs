//! The broker's two clocks.
//!
//! "Deliver at noon" follows the wall clock. "Wait ten seconds" must not care when the wall clock is
//! set, so it follows *steady* time: the wall clock, less every step that the broker has seen it take. The age of a
//! message is measured in steady time too. The log notes each step, and its [`Timeline`] converts between the two.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::core::{Writer, append_events};
use crate::error::Result;
use crate::event::{ClockPeriod, Event};
use crate::state::Timeline;

/// A smaller difference between the clocks is taken for noise in reading them.
pub(crate) const SMALLEST_STEP_MS: u64 = 100;

/// Where the time comes from. Tests supply their own, so as not to wait for hours.
pub trait TimeSource: Debug + Send + Sync + 'static {
    /// Milliseconds since 1970.
    fn wall_ms(&self) -> i64;
    /// Milliseconds since any fixed moment. It never steps.
    fn monotonic_ms(&self) -> i64;

    /// The time since the machine started, if that can be told. With it, a broker notices a step that the wall clock
    /// took while the broker was stopped.
    fn uptime(&self) -> Option<Uptime> {
        None
    }
}

/// A reading of a clock that never steps, and that outlasts the process.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Uptime {
    /// Readings can be compared only if they have the same id.
    #[prost(string, tag = 1)]
    pub boot_id: String,
    #[prost(sint64, tag = 2)]
    pub ms: i64,
}

#[derive(Debug)]
pub struct SystemClock(Instant);

impl Default for SystemClock {
    fn default() -> Self {
        Self(Instant::now())
    }
}

impl TimeSource for SystemClock {
    fn wall_ms(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
    }

    fn monotonic_ms(&self) -> i64 {
        self.0.elapsed().as_millis() as i64
    }

    #[cfg(target_os = "linux")]
    fn uptime(&self) -> Option<Uptime> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned();
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Some(Uptime { boot_id, ms: time.tv_sec * 1000 + time.tv_nsec / 1_000_000 })
    }
}

/// A moment in steady time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SteadyMs(pub i64);

impl SteadyMs {
    pub(crate) const NEVER: Self = Self(i64::MAX);

    pub(crate) fn before(self, time: Duration) -> Self {
        Self(self.0.saturating_sub_unsigned(u64::try_from(time.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// One reading of the wall clock, with the steps that the clock has taken before it.
pub(crate) struct WallReading {
    pub now_ms: i64,
    skew_ms: i64,
    timeline: Arc<Timeline>,
}

impl WallReading {
    /// See [`Timeline::by_present_clock`].
    pub(crate) fn by_present_clock(&self, reading_ms: i64) -> i64 {
        self.timeline.by_present_clock(reading_ms, self.skew_ms)
    }

    /// See [`Timeline::by_clock_of_the_time`].
    pub(crate) fn by_clock_of_the_time(&self, time_ms: i64) -> i64 {
        self.timeline.by_clock_of_the_time(time_ms, self.skew_ms)
    }
}

#[derive(Clone)]
pub(crate) struct Clock {
    source: Arc<dyn TimeSource>,
    steady_origin_ms: i64,
    boot_id: Option<Arc<str>>,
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
    let Some(period) = timeline.last_logged_period() else { return by_wall_clock };
    let mut earliest = period.steady_ms;
    if last_store_time_ms != 0 {
        earliest = earliest.max(last_store_time_ms.saturating_sub(period.skew_ms));
    }
    if let Some((then, now)) = period.uptime.as_ref().zip(uptime)
        && then.boot_id == now.boot_id
    {
        return period.steady_ms.saturating_add(now.ms.saturating_sub(then.ms)).max(earliest);
    }
    // The clock's last step may have been a mistake that was undone during the stop.
    let if_step_was_undone = wall_ms.saturating_sub(timeline.skew_before_last_period_ms());
    if (earliest..by_wall_clock).contains(&if_step_was_undone) {
        if_step_was_undone
    } else {
        by_wall_clock.max(earliest)
    }
}

impl Clock {
    /// Goes on with the steady time of a log.
    pub(crate) fn resume(source: Arc<dyn TimeSource>, timeline: &Timeline, last_store_time_ms: i64) -> Self {
        let uptime = source.uptime();
        let steady_ms = steady_after_stop(timeline, last_store_time_ms, source.wall_ms(), uptime.as_ref());
        let steady_origin_ms = steady_ms.saturating_sub(source.monotonic_ms());
        Self { source, steady_origin_ms, boot_id: uptime.map(|uptime| uptime.boot_id.into()) }
    }

    pub(crate) fn wall_ms(&self) -> i64 {
        self.source.wall_ms()
    }

    pub(crate) fn read_wall(&self, timeline: &Arc<Timeline>) -> WallReading {
        let now_ms = self.wall_ms();
        WallReading {
            now_ms,
            skew_ms: now_ms.saturating_sub(self.steady().0),
            timeline: Arc::clone(timeline),
        }
    }

    pub(crate) fn steady(&self) -> SteadyMs {
        SteadyMs(self.steady_origin_ms + self.source.monotonic_ms())
    }

    /// A moment at which at least `delay_ms` will have passed.
    pub(crate) fn steady_after(&self, delay_ms: u64) -> SteadyMs {
        // Steady time is made from two readings that are each rounded down.
        const ROUNDING_MS: i64 = 2;
        SteadyMs((self.steady().0 + ROUNDING_MS).saturating_add_unsigned(delay_ms))
    }

    /// On a slave: its master's steady time, given the skew that the master has last logged. The slave's own
    /// steady time is the ceiling, so that a step of its wall clock makes no message older.
    pub(crate) fn steady_of_master(&self, skew_ms: i64) -> SteadyMs {
        SteadyMs(self.wall_ms().saturating_sub(skew_ms)).min(self.steady())
    }

    /// The period that must begin in the log before the wall clock's present reading can be stored, if one must.
    fn new_period(&self, timeline: &Timeline, wall_ms: i64) -> Option<ClockPeriod> {
        let steady_ms = self.steady().0;
        let skew_ms = wall_ms - steady_ms;
        let is_in_period = |period: &ClockPeriod| {
            let boot_id = period.uptime.as_ref().map(|uptime| &*uptime.boot_id);
            skew_ms.abs_diff(period.skew_ms) < SMALLEST_STEP_MS && boot_id == self.boot_id.as_deref()
        };
        if timeline.last_logged_period().is_some_and(is_in_period) {
            return None;
        }
        let uptime = self.source.uptime().filter(|_| self.boot_id.is_some());
        Some(ClockPeriod { start: 0, steady_ms, skew_ms, uptime })
    }

    pub(crate) fn has_stepped(&self, timeline: &Timeline) -> bool {
        self.new_period(timeline, self.wall_ms()).is_some()
    }

    /// On the writer: the store time for the messages that are about to be appended. It first logs any step that the
    /// wall clock has taken.
    pub(crate) fn store_time_ms(&self, writer: &mut Writer) -> Result<i64> {
        let wall_ms = self.wall_ms();
        let timeline = &writer.state().timeline;
        if let Some(period) = self.new_period(timeline, wall_ms) {
            let step_ms = period.skew_ms.saturating_sub(timeline.skew_ms());
            if step_ms.unsigned_abs() >= SMALLEST_STEP_MS {
                tracing::warn!(by_ms = step_ms, "the wall clock has stepped");
            }
            append_events(writer, &[Event::ClockSet(ClockPeriod { start: writer.end().0, ..period })])?;
        }
        Ok(wall_ms)
    }
}
