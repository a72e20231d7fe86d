//! Spacing out the attempts to reach a server.

use std::time::Duration;

const FIRST_CEILING: Duration = Duration::from_millis(10);
const MAX_CEILING: Duration = Duration::from_millis(500);

/// The pause before trying a server again.
///
/// The pause has a ceiling that doubles with each failure, from 10 ms to half a second. Each pause is drawn
/// from the upper half of that range, so that the clients of a server that restarts do not all come back in
/// step.
#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// Counts a failure, and returns how long to wait before the next attempt.
    pub fn next_pause(&mut self) -> Duration {
        let factor = 2_u32.saturating_pow(self.failures);
        let ceiling = FIRST_CEILING.saturating_mul(factor).min(MAX_CEILING);
        self.failures = self.failures.saturating_add(1);
        let half = ceiling / 2;
        half + half.mul_f64(fastrand::f64())
    }

    /// Whether nothing has failed since the last reset. Lets an outage be logged once.
    pub fn is_fresh(&self) -> bool {
        self.failures == 0
    }

    /// Notes a success, so that the next pause is the shortest again.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn pauses_double_up_to_the_cap_and_start_over_after_a_reset() {
        let mut backoff = Backoff::default();
        for ceiling_ms in [10, 20, 40, 80, 160, 320].into_iter().chain([500; 100]) {
            let ceiling = Duration::from_millis(ceiling_ms);
            let pause = backoff.next_pause();
            assert!(
                (ceiling / 2..=ceiling).contains(&pause),
                "{pause:?} for a ceiling of {ceiling:?}"
            );
        }
        backoff.reset();
        assert!(backoff.is_fresh());
        assert!(backoff.next_pause() <= FIRST_CEILING);
    }

    #[test]
    fn clients_that_fail_together_pause_differently() {
        let pauses: HashSet<Duration> = (0..100).map(|_| Backoff::default().next_pause()).collect();
        assert!(pauses.len() > 50);
    }
}
