//! Moving a group's place by hand: resetting it, and skipping what blocks a queue.

use std::sync::Arc;

use mrmq_proto::v1::Move;
use mrmq_store::{Offset, QueueKey};

use super::groups::family_names;
use crate::core::Core;
use crate::delivery::{Cause, Lane, offsets_at_time};
use crate::error::{Error, Result};
use crate::event::{CursorRef, Event, Progress, Subscribed};

/// Some of a group's queues.
pub(crate) struct Selection {
    pub group: String,
    pub topic: Option<String>,
    pub queue: Option<u32>,
}

#[derive(Clone, Copy)]
pub(crate) enum ResetTo {
    Offset(Offset),
    TimeMs(i64),
}

impl Core {
    /// Picks something from each selected lane.
    fn select<T>(&self, selection: &Selection, pick: impl Fn(&Lane) -> Option<T>) -> Result<Vec<T>> {
        let Selection { group, topic, queue } = selection;
        let catalog = &self.state().catalog;
        let names = family_names(catalog, group)?;
        if let Some(topic) = topic
            .as_ref()
            .filter(|topic| names.iter().all(|name| catalog.subscription(name, topic).is_none()))
        {
            return Err(Error::NotFound(format!(
                "{group} has never subscribed to {topic:?}; `mrmq group describe` shows its topics"
            )));
        }
        let is_selected = |lane: &&Lane| {
            topic.as_ref().is_none_or(|topic| *topic == lane.cursor.topic)
                && queue.is_none_or(|queue| Some(queue) == lane.cursor.queue)
        };
        let pick_from = |name: &String| {
            self.inspect_group(name, |live| {
                live.lanes.values().filter(is_selected).filter_map(&pick).collect::<Vec<_>>()
            })
        };
        Ok(names.iter().flat_map(pick_from).collect())
    }

    /// Retries that are waiting stay as they are.
    pub(crate) async fn reset_group(
        &self,
        selection: &Selection,
        to: ResetTo,
        dry_run: bool,
    ) -> Result<Vec<Move>> {
        // A reset rebuilds all of a subscription's lanes from the log, the unselected ones too.
        self.save_progress().await?;
        let lanes = self.select(selection, |lane| {
            lane.cursor.queue.map(|_| (lane.key, lane.cursor.clone(), lane.first_not_done()))
        })?;
        let queues: Vec<QueueKey> = lanes.iter().map(|(key, ..)| *key).collect();
        let targets = match to {
            ResetTo::Offset(offset) => {
                queues.iter().map(|queue| offset.min(self.store.reader().end_offset(*queue))).collect()
            }
            ResetTo::TimeMs(time_ms) => self.read(move |log| offsets_at_time(log, &queues, time_ms)).await?,
        };
        let moves =
            lanes.iter().zip(&targets).map(|((_, cursor, from), to)| moved(cursor, *from, *to)).collect();
        if dry_run {
            return Ok(moves);
        }
        self.decide(move |state| {
            let (generation, mut events, mut renewed) = (state.catalog.next_generation(), Vec::new(), None);
            for ((_, cursor, _), to) in lanes.iter().zip(targets) {
                let subscription = state.catalog.subscription(&cursor.group, &cursor.topic);
                let subscription = subscription.filter(|found| found.terms.generation == cursor.generation);
                let subscription = subscription
                    .ok_or_else(|| Error::Conflict("the group changed just now; try again".into()))?;
                if renewed.replace((&cursor.group, &cursor.topic)) != Some((&cursor.group, &cursor.topic)) {
                    events.push(Event::Subscribed(Subscribed { generation, ..subscription.terms.clone() }));
                }
                let progress = Progress::moving(
                    CursorRef { generation, ..cursor.clone() },
                    std::iter::once(Offset(0)..to),
                );
                events.push(Event::Progress(Progress { is_external: true, ..progress }));
            }
            Ok(events)
        })
        .await?;
        Ok(moves)
    }

    pub(crate) async fn skip_blocked(self: &Arc<Self>, selection: &Selection) -> Result<Vec<Move>> {
        let setbacks = self.select(selection, |lane| {
            let (offset, failing) = lane.blockage()?;
            Some(lane.setback(offset, Cause::Skipped { error: failing.error.clone() }))
        })?;
        let mut moves = Vec::new();
        for setback in setbacks {
            moves.push(moved(&setback.cursor, setback.offset, setback.offset + 1));
            self.skip(setback).await?;
        }
        Ok(moves)
    }
}

fn moved(cursor: &CursorRef, from: Offset, to: Offset) -> Move {
    Move {
        group: cursor.group.clone(),
        topic: cursor.topic.clone(),
        queue: cursor.queue,
        from_offset: from.0,
        to_offset: to.0,
    }
}
