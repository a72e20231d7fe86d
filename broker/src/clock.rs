//! The broker's two clocks.
//!
//! "Deliver at noon" follows the wall clock. "Wait ten seconds" must not care when the wall clock is
//! set, so it follows *steady* time: the wall clock, less every step that the broker has seen it take.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// Where the time comes from. Tests supply their own, so as not to wait for hours.
pub trait TimeSource: Debug + Send + Sync + 'static {
    /// Milliseconds since 1970.
    fn wall_ms(&self) -> i64;
    /// Milliseconds since any fixed moment. It never steps.
    fn monotonic_ms(&self) -> i64;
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
}

/// A moment in steady time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SteadyMs(pub i64);

impl SteadyMs {
    pub(crate) const NEVER: Self = Self(i64::MAX);
}

#[derive(Clone)]
pub(crate) struct Clock {
    source: Arc<dyn TimeSource>,
    steady_origin_ms: i64,
}

impl Clock {
    /// `skew_ms` is how far the wall clock was ahead of steady time when the broker last ran.
    pub(crate) fn new(source: Arc<dyn TimeSource>, skew_ms: i64) -> Self {
        Self { steady_origin_ms: source.wall_ms() - skew_ms - source.monotonic_ms(), source }
    }

    pub(crate) fn wall_ms(&self) -> i64 {
        self.source.wall_ms()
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

    pub(crate) fn skew_ms(&self) -> i64 {
        self.wall_ms() - self.steady().0
    }
}
