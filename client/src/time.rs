//! Times as the protocol has them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) fn time_from_ms(time_ms: i64) -> SystemTime {
    UNIX_EPOCH
        .checked_add(Duration::from_millis(time_ms.max(0) as u64))
        .unwrap_or(UNIX_EPOCH)
}

/// Rounded down.
pub(crate) fn time_to_ms(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_millis().try_into().unwrap_or(i64::MAX))
}

/// Rounded up, so that nothing happens early.
pub(crate) fn duration_to_ms(duration: Duration) -> u64 {
    duration
        .as_nanos()
        .div_ceil(1_000_000)
        .try_into()
        .unwrap_or(u64::MAX)
}
