//! What the store times in the log mean, given that the wall clock may have been set while they were written.
//!
//! A message's store time is the wall clock's reading, right or wrong. Each step of that clock begins a new *period*
//! of the log. Within a period store times never fall, and steady time is the store time less the period's skew.

use std::sync::Arc;

use mrmq_store::{MessageRecord, Position};

use crate::clock::{SMALLEST_STEP_MS, SteadyMs};
use crate::model::event::{ClockPeriod, Event};

/// Beyond this many periods, the oldest logged one is merged into the first.
const REMEMBERED_PERIODS: usize = 1024;

#[derive(Clone)]
pub(crate) struct Timeline {
    /// Oldest first. The first is not logged: it covers whatever comes before the others.
    periods: Vec<ClockPeriod>,
}

/// The largest steps of the wall clock in each direction. Neither is negative.
struct Steps {
    back_ms: i64,
    forward_ms: i64,
}

impl Default for Timeline {
    fn default() -> Self {
        Self {
            periods: vec![ClockPeriod {
                start: 0,
                steady_ms: i64::MIN,
                skew_ms: 0,
                uptime: None,
            }],
        }
    }
}

impl Timeline {
    /// How far the wall clock was ahead of steady time when the log last noted that.
    pub(crate) fn skew_ms(&self) -> i64 {
        self.periods.last().map_or(0, |period| period.skew_ms)
    }

    pub(crate) fn skew_before_last_period_ms(&self) -> i64 {
        self.periods[self.periods.len().saturating_sub(2)].skew_ms
    }

    /// `None` in a log that has no `ClockSet` event yet.
    pub(crate) fn last_logged_period(&self) -> Option<&ClockPeriod> {
        self.periods[1..].last()
    }

    fn index_at(&self, position: Position) -> usize {
        self.periods[1..].partition_point(|period| period.start <= position.0)
    }

    /// The steady time at which a period ended, or `i64::MAX` for the last period.
    fn end_ms(&self, index: usize) -> i64 {
        self.periods
            .get(index + 1)
            .map_or(i64::MAX, |next| next.steady_ms)
    }

    /// When a message was stored, in steady time. Ages are measured by this, so that no step expires a message.
    pub(crate) fn steady_of(&self, message: &MessageRecord) -> SteadyMs {
        let index = self.index_at(message.position);
        let period = &self.periods[index];
        let steady_ms = message.store_time_ms.saturating_sub(period.skew_ms);
        SteadyMs(steady_ms.max(period.steady_ms).min(self.end_ms(index)))
    }

    /// The furthest that the wall clock may have been set back, and forward, since some past
    /// moment.
    ///
    /// `steady_in` gives the steady time of that moment, supposing that it was in a given period. A
    /// clock that was set back shows the same reading twice, so the moment can fit several periods.
    /// Each period that it fits is compared with the skew of every later one, and the largest
    /// difference in each direction is kept.
    fn steps_since(&self, present_skew_ms: i64, steady_in: impl Fn(&ClockPeriod) -> i64) -> Steps {
        let mut lowest_later_ms = present_skew_ms;
        let mut highest_later_ms = present_skew_ms;
        let mut steps = Steps {
            back_ms: 0,
            forward_ms: 0,
        };
        let unless_noise = |step_ms: i64| {
            if step_ms < SMALLEST_STEP_MS as i64 {
                0
            } else {
                step_ms
            }
        };
        for (index, period) in self.periods.iter().enumerate().rev() {
            let start_ms = period.steady_ms.saturating_sub_unsigned(SMALLEST_STEP_MS);
            let end_ms = self.end_ms(index).saturating_add_unsigned(SMALLEST_STEP_MS);
            if (start_ms..=end_ms).contains(&steady_in(period)) {
                let back_ms = unless_noise(period.skew_ms.saturating_sub(lowest_later_ms));
                let forward_ms = unless_noise(highest_later_ms.saturating_sub(period.skew_ms));
                steps.back_ms = steps.back_ms.max(back_ms);
                steps.forward_ms = steps.forward_ms.max(forward_ms);
            }
            lowest_later_ms = lowest_later_ms.min(period.skew_ms);
            highest_later_ms = highest_later_ms.max(period.skew_ms);
        }
        steps
    }

    /// Takes a past reading of the wall clock, and moves it back if the clock has been set back since.
    pub(crate) fn by_present_clock(&self, reading_ms: i64, present_skew_ms: i64) -> i64 {
        let steps = self.steps_since(present_skew_ms, |period| {
            reading_ms.saturating_sub(period.skew_ms)
        });
        reading_ms.saturating_sub(steps.back_ms)
    }

    /// Takes a past time by the present wall clock, and moves it back if the clock has been set forward since. The
    /// result is not later than the store time of any message that came after that time.
    pub(crate) fn by_clock_of_the_time(&self, time_ms: i64, present_skew_ms: i64) -> i64 {
        let steps = self.steps_since(present_skew_ms, |_| time_ms.saturating_sub(present_skew_ms));
        time_ms.saturating_sub(steps.forward_ms)
    }

    /// Returns a function from a message's position and store time to a time that never falls along
    /// the log, so that a queue can be searched by wall-clock time.
    ///
    /// Each store time is clamped between the end of the previous period and the end of its own. If
    /// the clock has been set back since a period, that period's end is taken by the present clock.
    pub(crate) fn wall_times(&self) -> impl Fn(Position, i64) -> i64 {
        let mut ends_ms: Vec<i64> = Vec::new();
        for (index, period) in self.periods.iter().enumerate() {
            let end_ms = self
                .end_ms(index)
                .saturating_add(period.skew_ms.min(self.skew_ms()));
            let previous_end_ms = ends_ms.last().copied().unwrap_or(i64::MIN);
            ends_ms.push(end_ms.max(previous_end_ms));
        }
        move |position, store_time_ms| {
            let index = self.index_at(position);
            let start_ms = index
                .checked_sub(1)
                .map_or(i64::MIN, |previous| ends_ms[previous]);
            store_time_ms.clamp(start_ms, ends_ms[index])
        }
    }

    pub(super) fn set_first_skew(self: &mut Arc<Self>, skew_ms: i64) {
        Arc::make_mut(self).periods[0].skew_ms = skew_ms;
    }

    pub(super) fn begin_period(self: &mut Arc<Self>, period: ClockPeriod) {
        let periods = &mut Arc::make_mut(self).periods;
        if periods.len() == REMEMBERED_PERIODS {
            periods.remove(1);
        }
        periods.push(period);
    }

    pub(super) fn snapshot(&self) -> impl Iterator<Item = Event> {
        let logged = self.periods[1..].iter().cloned().map(Event::ClockSet);
        std::iter::once(Event::ClockStepped(self.periods[0].skew_ms)).chain(logged)
    }
}
