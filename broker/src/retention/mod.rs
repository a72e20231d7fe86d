//! Removing what nobody needs any more. The store does the trimming; this decides when, and what stays.
//!
//! `needs` says which messages must be kept, and `choice` how far the log can be trimmed at a fair price.

mod choice;
mod needs;

use std::sync::Arc;
use std::time::{Duration, Instant};

use mrmq_store::{Position, Trim};
use mrmq_transport::access::Principal;
use parking_lot::Mutex;

use self::choice::{Choice, Circumstances};
use self::needs::Needs;
use crate::clock::SteadyMs;
use crate::core::Core;
use crate::error::{Error, Result};
use crate::event::{Attendance, Event};
use crate::state::GroupName;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Unless it is urgent, looking takes at most one part in this many of the time.
const PAUSE_PER_LOOK: u32 = 200;
/// But one look that a busy machine has slowed must not leave data lying for long beyond its time.
const LOOKS_PER_RETENTION: u32 = 10;
/// Space is short when fewer than this many more segments would fit.
const COMFORTABLE_SEGMENTS: u64 = 4;
/// The segment being written is ended early, so that it can go, at most this often.
const EARLY_ROLL_INTERVAL: Duration = Duration::from_secs(3600);

/// While sends are refused for want of space: what holds it.
#[derive(Default)]
pub(crate) struct Shortage(Mutex<Option<String>>);

impl Shortage {
    pub(crate) fn cause(&self) -> Option<String> {
        self.0.lock().clone()
    }
}

struct Keeper {
    core: Arc<Core>,
    /// The end of the log at the last look. What is newer may still be asked about by a producer.
    settled: Position,
    next_look: SteadyMs,
    next_early_roll: SteadyMs,
}

impl Core {
    pub(crate) async fn run_retention(self: Arc<Self>) {
        let mut keeper = Keeper {
            core: Arc::clone(&self),
            settled: Position(0),
            next_look: SteadyMs(0),
            next_early_roll: SteadyMs(0),
        };
        let mut last_error = None;
        while self.store.failure().is_none() {
            tokio::time::sleep(SHORTEST_PAUSE).await;
            let error = keeper.tend().await.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("old data is not being removed: {error}");
            }
            last_error = error;
        }
    }

    /// Says what holds the space, if a write was refused for want of it.
    pub(crate) fn explain_shortage(&self, error: Error) -> Error {
        match error {
            Error::Store(full) if full.is_disk_full() => Error::Limit(
                self.shortage.cause().unwrap_or_else(|| format!("{full}; see `mrmq cluster usage`")),
            ),
            other => other,
        }
    }

    async fn note_shortage(&self, is_refusing: bool) -> Result<()> {
        let mut holder = None;
        if is_refusing {
            let mut text = self.usage(&Principal::trusted()).await?.greatest_holder();
            for group in self.unheard_groups() {
                text.push_str(&format!(
                    "; it trims no topic that it shares with {group} until that is back or retired"
                ));
            }
            holder = Some(text);
        }
        let explain = |holder: &str| {
            format!(
                "the disk of {} is full, so it takes no sends; {holder}see `mrmq cluster usage`",
                self.config.name
            )
        };
        let cause = holder.map(|holder| explain(&format!("{holder}; ")));
        // With access control, not every client may know of that topic or group.
        let for_clients = cause
            .clone()
            .map(|cause| if self.config.security.access_file.is_some() { explain("") } else { cause });
        match (std::mem::replace(&mut *self.shortage.0.lock(), for_clients), cause) {
            (None, Some(cause)) => tracing::error!("{cause}"),
            (Some(_), None) => tracing::info!("the disk has room again"),
            _ => {}
        }
        Ok(())
    }

    /// Notes since when each named broadcast instance has been away.
    async fn take_attendance(&self) -> Result<()> {
        let (groups, now_ms) = (self.store.state().catalog.groups.clone(), self.clock.steady().0);
        let named = groups
            .iter()
            .filter(|(name, _)| GroupName(name).is_instance() && !GroupName(name).is_unnamed_instance());
        let changes: Vec<_> = named
            .map(|(name, group)| {
                (name.clone(), !self.delivery.has_members(name), group.attendance.away_since_ms.is_some())
            })
            .filter(|(_, is_away, was_away)| is_away != was_away)
            .collect();
        if changes.is_empty() {
            return Ok(());
        }
        self.decide(move |state| {
            let event = |(name, is_away, _): (String, bool, bool)| {
                let known = state.catalog.groups.get(&name)?.attendance.clone();
                Some(Event::Attended(Attendance {
                    group: name,
                    away_since_ms: is_away.then_some(now_ms),
                    ..known
                }))
            };
            Ok(changes.into_iter().filter_map(event).collect())
        })
        .await
    }
}

impl Keeper {
    async fn tend(&mut self) -> Result<()> {
        let (core, began) = (Arc::clone(&self.core), self.core.clock.steady());
        let (segments, config) = (core.store.reader().segments(), &core.config);
        let start = segments.first().map_or(Position(0), |first| first.start);
        let lacking_bytes = (COMFORTABLE_SEGMENTS * config.store.segment_bytes)
            .saturating_sub(core.store.disk_space()?.available_bytes);
        let excess_bytes = segments
            .last()
            .zip(config.max_log_bytes)
            .map_or(0, |(last, max)| (last.end - start).saturating_sub(max));
        let is_urgent = lacking_bytes > 0 || excess_bytes > 0;
        if began < self.next_look && !is_urgent && core.shortage.cause().is_none() {
            return Ok(());
        }
        // Once this is answered, the state and the queues have all that is in those segments, bar the last.
        let (is_refusing, room_bytes) =
            core.write(0, |writer| Ok((writer.is_short_of_space()?, writer.room_bytes()?))).await?;
        core.note_shortage(is_refusing).await?;
        // With the disk full, these may fail, and a trim is what would cure that.
        let noted = core.take_attendance().await.and(core.save_progress().await);

        let settled = std::mem::replace(&mut self.settled, core.store.written_end());
        let circumstances = Circumstances {
            segments,
            limit: if is_urgent {
                Position(u64::MAX)
            } else {
                core.least_held_by_slaves().map_or(settled, |held| held.min(settled))
            },
            wanted: is_urgent.then(|| start + lacking_bytes.max(excess_bytes)),
            may_roll: is_refusing || core.clock.steady() >= self.next_early_roll,
            image_bytes: core.store.snapshot_bytes(),
            room_bytes,
        };
        let (state, surveyor) = (core.store.state(), Arc::clone(&core));
        let look = core.read(move |log| {
            // Only the survey is timed: a wait for the disk costs nothing, and says nothing of the next look.
            let surveying = Instant::now();
            let over_size = circumstances
                .segments
                .iter()
                .map(|segment| segment.end)
                .find(|end| *end - start >= excess_bytes);
            let over_size = over_size.filter(|_| excess_bytes > 0);
            let needs = Needs::survey(&surveyor, log, &state, lacking_bytes > 0, over_size)?;
            Ok((choice::choose(log, &state, &needs, &circumstances)?, needs, surveying.elapsed()))
        });
        let (choice, needs, cost) = look.await?;
        let pause = (cost * PAUSE_PER_LOOK).min(config.retention / LOOKS_PER_RETENTION);
        self.next_look = SteadyMs(began.0.saturating_add_unsigned(pause.as_millis() as u64));
        match choice {
            Choice::Wait => {}
            Choice::Roll => {
                let interval =
                    EARLY_ROLL_INTERVAL.min(config.retention).min(config.max_age.unwrap_or(Duration::MAX));
                (self.next_early_roll, self.next_look) =
                    (core.clock.steady_after(interval.as_millis() as u64), began);
                core.write(0, |writer| Ok(writer.roll()?)).await?;
            }
            Choice::Trim(start, trim) => {
                self.next_look = began;
                self.trim(start, trim, needs).await?;
            }
        }
        noted
    }

    async fn trim(&self, start: Position, mut trim: Trim, needs: Needs) -> Result<()> {
        self.core.store.copy_survivors(&mut trim).await?;
        let log = self.core.store.reader().clone();
        let finish = self.core.write(0, move |writer| {
            // A group that has joined or been reset since the plan was made may need more, and the next look will see that.
            let Some(losses) = needs.losses(&log, &writer.state().catalog, &trim) else {
                return Ok(Vec::new());
            };
            let events: Vec<_> =
                losses.iter().flat_map(|loss| loss.events()).chain([Event::Trimmed(start.0)]).collect();
            writer.trim(trim, |unit| events.iter().for_each(|event| _ = event.log(unit)))?;
            Ok(losses)
        });
        for loss in finish.await? {
            tracing::warn!(
                group = loss.attendance.group,
                messages = loss.messages,
                "messages were removed before their group had them"
            );
        }
        Ok(())
    }
}
