//! What the store times in the log mean, given that the wall clock may have been set while they were written.
//!
//! A message's store time is the wall clock's reading, right or wrong. Each step of that clock begins a new *period*
//! of the log. Within a period store times never fall, and steady time is the store time less the period's skew.

use std::sync::Arc;

use mrmq_store::{MessageRecord, Position};

use crate::clock::{SMALLEST_STEP_MS, SteadyMs};
use crate::event::{ClockPeriod, Event};

/// Beyond this many, the oldest period is taken for a part of the first.
const REMEMBERED_PERIODS: usize = 1024;

#[derive(Clone)]
pub(crate) struct Timeline {
    /// Oldest first. The first is not logged: it covers whatever comes before the others.
    periods: Vec<ClockPeriod>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { periods: vec![ClockPeriod { start: 0, steady_ms: i64::MIN, skew_ms: 0, uptime: None }] }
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

    /// The steady time at which a period ended. The last one has not.
    fn end_ms(&self, index: usize) -> i64 {
        self.periods.get(index + 1).map_or(i64::MAX, |next| next.steady_ms)
    }

    /// When a message was stored, in steady time. Ages are measured by this, so that no step expires a message.
    pub(crate) fn steady_of(&self, message: &MessageRecord) -> SteadyMs {
        let index = self.index_at(message.position);
        let period = &self.periods[index];
        let steady_ms = message.store_time_ms.saturating_sub(period.skew_ms);
        SteadyMs(steady_ms.max(period.steady_ms).min(self.end_ms(index)))
    }

    /// The lowest and the highest skew that the wall clock may have had at some moment, where `steady_in` gives that
    /// moment for a period. The skew `present_ms` counts too, and so a difference from it is a step of the clock.
    fn skews_at(&self, present_ms: i64, steady_in: impl Fn(&ClockPeriod) -> i64) -> (i64, i64) {
        let mut lowest_ms = present_ms;
        let mut highest_ms = present_ms;
        for (index, period) in self.periods.iter().enumerate() {
            let start_ms = period.steady_ms.saturating_sub_unsigned(SMALLEST_STEP_MS);
            let end_ms = self.end_ms(index).saturating_add_unsigned(SMALLEST_STEP_MS);
            let is_step = period.skew_ms.abs_diff(present_ms) >= SMALLEST_STEP_MS;
            if is_step && (start_ms..=end_ms).contains(&steady_in(period)) {
                lowest_ms = lowest_ms.min(period.skew_ms);
                highest_ms = highest_ms.max(period.skew_ms);
            }
        }
        (lowest_ms, highest_ms)
    }

    /// Takes a past reading of the wall clock, and moves it back if the clock has been set back since.
    pub(crate) fn by_present_clock(&self, reading_ms: i64, present_skew_ms: i64) -> i64 {
        let (_, highest_ms) =
            self.skews_at(present_skew_ms, |period| reading_ms.saturating_sub(period.skew_ms));
        reading_ms.saturating_sub(highest_ms.saturating_sub(present_skew_ms))
    }

    /// Takes a past time by the present wall clock, and moves it back if the clock has been set forward since. The
    /// result is not later than the store time of any message that came after that time.
    pub(crate) fn by_clock_of_the_time(&self, time_ms: i64, present_skew_ms: i64) -> i64 {
        let (lowest_ms, _) = self.skews_at(present_skew_ms, |_| time_ms.saturating_sub(present_skew_ms));
        time_ms.saturating_sub(present_skew_ms.saturating_sub(lowest_ms))
    }

    /// Makes store times fit for a search by the wall clock, in that they never fall along the log. A store time is
    /// kept unless it is later than the end of its period by the present clock, or earlier than the period before.
    pub(crate) fn wall_times(&self) -> impl Fn(Position, i64) -> i64 {
        let mut ends_ms: Vec<i64> = Vec::new();
        for (index, period) in self.periods.iter().enumerate() {
            let end_ms = self.end_ms(index).saturating_add(period.skew_ms.min(self.skew_ms()));
            ends_ms.push(ends_ms.last().map_or(end_ms, |previous| end_ms.max(*previous)));
        }
        move |position, store_time_ms| {
            let index = self.index_at(position);
            let start_ms = index.checked_sub(1).map_or(i64::MIN, |previous| ends_ms[previous]);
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
