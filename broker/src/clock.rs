//! The broker's two clocks.
//!
//! "Deliver at noon" follows the wall clock. "Wait ten seconds" must not care when the wall clock is
//! set, so it follows *steady* time: the wall clock, less every step that the broker has seen it take. The age of a
//! message is measured in steady time too. The log notes each step, and its `Timeline` converts between the two.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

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
#[derive(Clone, Debug, PartialEq)]
pub struct Uptime {
    /// Readings can be compared only if they have the same id.
    pub boot_id: String,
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
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |since| since.as_millis() as i64)
    }

    fn monotonic_ms(&self) -> i64 {
        self.0.elapsed().as_millis() as i64
    }

    #[cfg(target_os = "linux")]
    fn uptime(&self) -> Option<Uptime> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .ok()?
            .trim()
            .to_owned();
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Some(Uptime {
            boot_id,
            ms: time.tv_sec * 1000 + time.tv_nsec / 1_000_000,
        })
    }
}

/// A moment in steady time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SteadyMs(pub i64);

impl SteadyMs {
    pub(crate) const NEVER: Self = Self(i64::MAX);

    pub(crate) fn before(self, time: Duration) -> Self {
        Self(
            self.0
                .saturating_sub_unsigned(u64::try_from(time.as_millis()).unwrap_or(u64::MAX)),
        )
    }
}

#[derive(Clone)]
pub(crate) struct Clock {
    source: Arc<dyn TimeSource>,
    steady_origin_ms: i64,
    boot_id: Option<Arc<str>>,
}

impl Clock {
    /// A clock whose steady time is `steady_ms` now. `uptime` is a reading that was just taken from `source`.
    pub(crate) fn starting_at(
        source: Arc<dyn TimeSource>,
        steady_ms: i64,
        uptime: Option<Uptime>,
    ) -> Self {
        let steady_origin_ms = steady_ms.saturating_sub(source.monotonic_ms());
        Self {
            source,
            steady_origin_ms,
            boot_id: uptime.map(|uptime| uptime.boot_id.into()),
        }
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

    /// On a slave: its master's steady time, given the skew that the master has last logged. The slave's own
    /// steady time is the ceiling, so that a step of its wall clock makes no message older.
    pub(crate) fn steady_of_master(&self, skew_ms: i64) -> SteadyMs {
        SteadyMs(self.wall_ms().saturating_sub(skew_ms)).min(self.steady())
    }

    /// Names the machine's present boot, if the time source can tell.
    pub(crate) fn boot_id(&self) -> Option<&str> {
        self.boot_id.as_deref()
    }

    pub(crate) fn uptime(&self) -> Option<Uptime> {
        self.boot_id.as_ref()?;
        self.source.uptime()
    }
}
