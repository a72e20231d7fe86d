//! How often, and how soon, a failed message is tried again.

use mrmq_proto::limits::MAX_DELAY;
use mrmq_proto::v1::{GroupSettings, RetryPolicy};
use mrmq_proto::{Invalid, require};

use crate::config::Config;
use crate::limits::MAX_BACKOFF_STEPS;

pub(super) const MAX_DELAY_MS: u64 = MAX_DELAY.as_millis() as u64;
const DEFAULT_MAX_RETRIES: u32 = 16;
const DEFAULT_CONSUME_TIMEOUT_MS: u64 = 15 * 60_000;
const ORDERLY_BACKOFF_MS: u64 = 1000;
/// The delay level of the first retry.
const FIRST_RETRY_LEVEL: u32 = 3;

pub(crate) fn check_retry_policy(policy: &RetryPolicy) -> Result<(), Invalid> {
    require!(
        policy.backoff_ms.len() <= MAX_BACKOFF_STEPS
            && policy.backoff_ms.iter().all(|ms| *ms <= MAX_DELAY_MS),
        "a back-off can have at most {MAX_BACKOFF_STEPS} steps, of at most 40 days each"
    );
    require!(
        policy.consume_timeout_ms.is_none_or(|ms| (1..=MAX_DELAY_MS).contains(&ms)),
        "the consume timeout must be from 1 ms to 40 days"
    );
    Ok(())
}

/// A group's settings, with those that are set in `newer` in place of the older ones.
pub(crate) fn overlay_settings(older: &GroupSettings, newer: &GroupSettings) -> GroupSettings {
    let retry = match (&older.retry, &newer.retry) {
        (Some(older), Some(newer)) => Some(Policy(older.clone()).overridden_by(newer).0),
        (older, newer) => newer.clone().or(older.clone()),
    };
    GroupSettings { retry, paused: newer.paused.or(older.paused), ordered: newer.ordered.or(older.ordered) }
}

/// Settings in which each field that is not set takes its default.
#[derive(Clone, Default)]
pub(crate) struct Policy(pub RetryPolicy);

impl Policy {
    pub(crate) fn overridden_by(&self, other: &RetryPolicy) -> Self {
        Self(RetryPolicy {
            max_retries: other.max_retries.or(self.0.max_retries),
            backoff_ms: if other.backoff_ms.is_empty() { &self.0 } else { other }.backoff_ms.clone(),
            consume_timeout_ms: other.consume_timeout_ms.or(self.0.consume_timeout_ms),
        })
    }

    pub(super) fn consume_timeout_ms(&self, member: &RetryPolicy) -> u64 {
        member.consume_timeout_ms.or(self.0.consume_timeout_ms).unwrap_or(DEFAULT_CONSUME_TIMEOUT_MS)
    }

    /// For clients that apply the policy themselves: how many deliveries there may be, and the waits between them.
    pub(crate) fn schedule_ms(&self, config: &Config) -> (u32, Vec<u64>) {
        let levels_ms = || config.delay_levels.iter().map(|level| level.as_millis() as u64).collect();
        let waits_ms = if self.0.backoff_ms.is_empty() { levels_ms() } else { self.0.backoff_ms.clone() };
        (self.0.max_retries.unwrap_or(DEFAULT_MAX_RETRIES).saturating_add(1), waits_ms)
    }

    /// The wait after a message has failed this many times, or `None` if it has no retry left.
    pub(super) fn wait_ms(&self, failures: u32, orderly: bool, config: &Config) -> Option<u64> {
        let max_retries = self.0.max_retries.unwrap_or(if orderly { u32::MAX } else { DEFAULT_MAX_RETRIES });
        (failures <= max_retries).then(|| {
            match self.0.backoff_ms.iter().take(failures as usize).next_back() {
                Some(step_ms) => *step_ms,
                None if orderly => ORDERLY_BACKOFF_MS,
                None => {
                    config.delay_of_level(failures.saturating_add(FIRST_RETRY_LEVEL - 1)).as_millis() as u64
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_back_off_is_rocketmqs() {
        let config = Config::new("data");
        let waits_secs: Vec<_> =
            (1..).map_while(|n| Policy::default().wait_ms(n, false, &config)).map(|ms| ms / 1000).collect();
        assert_eq!(
            waits_secs,
            [10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200]
        );
        assert_eq!(Policy::default().wait_ms(1_000_000, true, &config), Some(1000));
    }

    #[test]
    fn the_last_step_of_a_back_off_repeats() {
        let policy =
            Policy(RetryPolicy { max_retries: Some(3), backoff_ms: vec![5, 7], consume_timeout_ms: None });
        let waits = [1, 2, 3, 4].map(|failures| policy.wait_ms(failures, false, &Config::new("data")));
        assert_eq!(waits, [Some(5), Some(7), Some(7), None]);
    }
}
