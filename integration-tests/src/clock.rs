use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use mrmq_broker::{SystemClock, TimeSource};

/// The real clock, plus jumps.
#[derive(Debug, Default)]
pub struct TestClock {
    real: SystemClock,
    passed_ms: AtomicI64,
    stepped_ms: AtomicI64,
}

impl TestClock {
    /// Lets time pass.
    pub fn advance(&self, time: Duration) {
        self.passed_ms.fetch_add(time.as_millis() as i64, SeqCst);
    }

    /// Sets the wall clock forward or back, as an operator or NTP might. No time passes.
    pub fn step_ms(&self, step_ms: i64) {
        self.stepped_ms.fetch_add(step_ms, SeqCst);
    }

    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.wall_ms() as u64)
    }
}

impl TimeSource for TestClock {
    fn wall_ms(&self) -> i64 {
        self.real.wall_ms() + self.passed_ms.load(SeqCst) + self.stepped_ms.load(SeqCst)
    }

    fn monotonic_ms(&self) -> i64 {
        self.real.monotonic_ms() + self.passed_ms.load(SeqCst)
    }
}
