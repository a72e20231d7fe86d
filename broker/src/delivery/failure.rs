//! What becomes of a message that failed: a retry later, a retry in place, or a dead letter.

use std::sync::Arc;

use mrmq_proto::limits::clip_error;
use mrmq_proto::v1;
use mrmq_store::{Offset, QueueKey, Reader, Unit};

use super::policy::{MAX_DELAY_MS, Policy};
use crate::core::Core;
use crate::envelope::Queued;
use crate::error::{Error, Result};
use crate::event::{CursorRef, Envelope, Event, Progress};
use crate::limits::{MAX_TIMERS, PAGE_BYTES, PAGE_MESSAGES};
use crate::state::{Due, Failing, GroupName, State};

/// How long a message waits in place if its failure could not be logged.
const UNLOGGED_PAUSE_MS: u64 = 1000;

/// One failure of one message.
#[derive(Clone)]
pub(crate) struct Setback {
    pub queue: QueueKey,
    pub cursor: CursorRef,
    pub orderly: bool,
    /// It must keep its place in its queue.
    pub in_place: bool,
    pub offset: Offset,
    /// Earlier failures of this copy, in place.
    pub failures_here: u32,
    pub cause: Cause,
}

#[derive(Clone)]
pub(crate) enum Cause {
    Reported(v1::Failure),
    TimedOut,
    SessionsLost,
    /// An operator gives up on a message whose last failure was this.
    Skipped {
        error: String,
    },
}

pub(super) enum Fate {
    /// Its queue is done with it.
    Done,
    InPlace(Failing),
}

impl Setback {
    fn error(&self) -> String {
        clip_error(match &self.cause {
            Cause::Reported(v1::Failure { error, .. }) | Cause::Skipped { error } => error.clone(),
            Cause::TimedOut => "the consume timeout expired".into(),
            Cause::SessionsLost => "its consumer died or was cut off, repeatedly, while handling it".into(),
        })
    }
}

impl Core {
    /// Logs each failure. One that cannot be logged costs no attempt, and waits a moment in place.
    pub(super) async fn settle(
        self: &Arc<Self>,
        policy: Policy,
        mut setbacks: Vec<Setback>,
    ) -> Vec<(Setback, Fate)> {
        self.metrics.failed_deliveries.inc_by(setbacks.len() as u64);
        if !self.is_master {
            // It stays unacknowledged, for the master to count.
            let retry_at = self.clock.steady_after(
                policy.wait_ms(1, false, &self.config).unwrap_or(MAX_DELAY_MS).max(UNLOGGED_PAUSE_MS),
            );
            let fate = |setback: &Setback| {
                Fate::InPlace(Failing { failures: setback.failures_here, error: String::new(), retry_at })
            };
            return setbacks.into_iter().map(|setback| (setback.clone(), fate(&setback))).collect();
        }
        let mut settled = Vec::new();
        while !setbacks.is_empty() {
            let page = setbacks[..setbacks.len().min(PAGE_MESSAGES)].to_vec();
            let fates = self.settle_page(policy.clone(), page).await.unwrap_or_else(|error| {
                tracing::warn!("a consumer's failure could not be logged: {error}");
                setbacks.iter().map(|setback| self.unlogged(setback, &error)).collect()
            });
            settled.extend(setbacks.drain(..fates.len()).zip(fates));
        }
        settled
    }

    fn unlogged(&self, setback: &Setback, error: &Error) -> Fate {
        let retry_at = self.clock.steady_after(UNLOGGED_PAUSE_MS);
        Fate::InPlace(Failing { failures: setback.failures_here, error: error.to_string(), retry_at })
    }

    /// Dead-letters a message for an operator, or passes over it if it cannot be read.
    pub(crate) async fn skip(self: &Arc<Self>, setback: Setback) -> Result<()> {
        self.settle_page(Policy::default(), vec![setback]).await.map(drop)
    }

    /// Settles at least the first of `setbacks`, and as many more as fit one unit.
    async fn settle_page(self: &Arc<Self>, policy: Policy, setbacks: Vec<Setback>) -> Result<Vec<Fate>> {
        let (page, bytes) = self.read(move |log| Ok(read_page(log, setbacks))).await?;
        let core = Arc::clone(self);
        self.write(bytes, move |writer| {
            let mut page = page;
            if writer.is_short_of_space()? {
                // A retry in place takes no room.
                page.iter_mut().for_each(|(setback, _)| setback.in_place = true);
            }
            let now_ms = core.clock.store_time_ms(writer)?;
            Ok(writer.append(now_ms, |unit, state| {
                page.iter()
                    .map(|(setback, envelope)| core.log_failure(unit, state, &policy, setback, envelope))
                    .collect()
            })?)
        })
        .await
    }

    fn log_failure(
        &self,
        unit: &mut Unit<'_>,
        state: &State,
        policy: &Policy,
        setback: &Setback,
        envelope: &Result<Envelope>,
    ) -> Fate {
        let Setback { cursor, offset, orderly, cause, .. } = setback;
        let catalog = &state.catalog;
        let subscription = catalog
            .subscription(&cursor.group, &cursor.topic)
            .filter(|found| found.terms.generation == cursor.generation);
        let is_pending = subscription
            .is_some_and(|found| found.cursors.get(&cursor.queue).is_none_or(|at| !at.done.contains(offset)));
        let (true, Some(group), Some((topic_id, _))) =
            (is_pending, catalog.groups.get(&cursor.group), catalog.readable(&cursor.topic))
        else {
            return Fate::Done;
        };
        let by_operator = matches!(cause, Cause::Skipped { .. });
        let mut done = Progress {
            is_external: by_operator,
            time_ms: self.clock.wall_ms(),
            ..Progress::new(cursor.clone(), std::iter::once(*offset..*offset + 1))
        };
        let envelope = match envelope {
            Ok(envelope) => envelope,
            Err(Error::Store(mrmq_store::Error::Trimmed)) => return Fate::Done,
            Err(_) if by_operator => {
                Event::Progress(done).log(unit);
                return Fate::Done;
            }
            Err(error) => return self.unlogged(setback, error),
        };

        let failures_here = setback.failures_here.saturating_add(u32::from(!by_operator));
        let failures =
            failures_here.saturating_add(if cursor.queue.is_none() { envelope.failures } else { 0 });
        let usual_wait_ms = policy.wait_ms(failures, *orderly, &self.config);
        let wait_ms = match cause {
            Cause::Skipped { .. } | Cause::Reported(v1::Failure { dead_letter: true, .. }) => None,
            Cause::Reported(v1::Failure { retry_after_ms: Some(own_ms), .. }) => {
                usual_wait_ms.and(Some(MAX_DELAY_MS.min(*own_ms)))
            }
            _ => usual_wait_ms,
        };
        let is_instance = GroupName(&cursor.group).is_instance();
        let copy = || {
            let here = |queue| v1::Origin {
                topic: cursor.topic.clone(),
                queue,
                offset: offset.0,
                error: String::new(),
            };
            let origin =
                cursor.queue.map(here).or_else(|| envelope.origin.as_deref().cloned()).unwrap_or_default();
            let origin = Some(Box::new(v1::Origin { error: setback.error(), ..origin }));
            Envelope {
                failures,
                origin,
                suspect: matches!(cause, Cause::SessionsLost),
                source: None,
                ..envelope.clone()
            }
        };
        match wait_ms.map(|wait_ms| self.clock.steady_after(wait_ms)) {
            Some(retry_at) if setback.in_place || is_instance || state.timers.len() >= MAX_TIMERS => {
                let failing = Failing { failures: failures_here, error: setback.error(), retry_at };
                failing.event(cursor.clone(), *offset).log(unit);
                return Fate::InPlace(failing);
            }
            Some(retry_at) => {
                _ = Due::Steady(retry_at).hold(group.retry_queue(topic_id), copy(), None).log(unit)
            }
            None if is_instance => {
                tracing::warn!(cursor.group, cursor.topic, %offset, "a broadcast instance gave up on a message");
                done.missed = 1;
            }
            None => _ = copy().publish(unit, group.dead_letter_queue()),
        }
        Event::Progress(done).log(unit);
        Fate::Done
    }
}

/// The first of `setbacks` with their messages, and the size of those.
fn read_page(log: &Reader, setbacks: Vec<Setback>) -> (Vec<(Setback, Result<Envelope>)>, usize) {
    let mut bytes = 0;
    let read = |setback: Setback| {
        let queue = (bytes < PAGE_BYTES)
            .then(|| log.queue(setback.queue).ok_or_else(|| Error::no_topic(&setback.cursor.topic)))?;
        let envelope = queue.and_then(|mut queue| Ok(Queued::read(&mut queue, setback.offset)?.envelope));
        bytes += envelope.as_ref().map_or(0, |envelope| envelope.message.len());
        Some((setback, envelope))
    };
    let page = setbacks.into_iter().map_while(read).collect();
    (page, bytes)
}
