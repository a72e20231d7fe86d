//! Finding messages, and saying what each group has made of them.
//!
//! A message may be in the log several times over: waiting for its time, in its queue, and as each group's retries
//! and dead letter. They all have its id, and they all say where its *home* is.

use std::collections::{BTreeMap, HashMap};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use bytes::Bytes;
use mrmq_proto::v1::{Fate, FoundMessage, FoundMessages, GroupFate, Stage};
use mrmq_proto::{MessageView, names, require};
use mrmq_store::{Found, Offset, Position, QueueKey, Reader, TopicId};
use mrmq_transport::access::{Principal, Resource, Right};

use super::Api;
use crate::clock::SteadyMs;
use crate::delivery::{LiveGroup, QueueLeases};
use crate::error::{Error, Result};
use crate::model::envelope::Queued;
use crate::model::event::{Envelope, Event};
use crate::model::search_keys::key_hash;
use crate::model::state::{Group, GroupName, State, TimerId};

const DEFAULT_FOUND: u32 = 64;
const MAX_FOUND: u32 = 1000;
const MAX_FOUND_BYTES: usize = 8 << 20;

pub(crate) enum Wanted {
    Id(String),
    /// A key, or an order key.
    Key(String),
    Place {
        queue: u32,
        offset: Offset,
    },
}

pub(crate) struct Search {
    pub wanted: Wanted,
    pub topic: Option<String>,
    pub times_ms: Range<i64>,
    pub limit: Option<u32>,
}

/// Where a message is, or will be, in its own topic.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Home {
    topic: String,
    queue: u32,
    /// While it waits, it has only a position.
    place: Result<Offset, Position>,
}

/// One of a message's appearances in the log.
struct Appearance {
    home: Home,
    queue: QueueKey,
    /// `None` while it waits to enter that queue.
    offset: Option<Offset>,
    stage: Stage,
    time_ms: i64,
    envelope: Envelope,
}

struct Finder<'a> {
    log: &'a Reader,
    state: &'a State,
    topic_names: HashMap<TopicId, &'a str>,
}

impl<'a> Finder<'a> {
    fn new(log: &'a Reader, state: &'a State) -> Self {
        let topic_names = state
            .catalog
            .topics
            .iter()
            .filter_map(|(name, topic)| Some((topic.id?, &**name)))
            .collect();
        Self {
            log,
            state,
            topic_names,
        }
    }

    /// `None` for a timer or a half message that no longer waits.
    fn appearance(&self, found: Found) -> Option<Appearance> {
        let (queue, place, stage, store_time_ms, envelope) = match found {
            Found::Message(queue, record) => {
                let Queued {
                    offset,
                    store_time_ms,
                    envelope,
                } = Queued::decode(record).ok()?;
                (
                    queue,
                    Ok(offset),
                    Stage::Queued,
                    Some(store_time_ms),
                    envelope,
                )
            }
            Found::Event(position, event) => match Event::decode(event).ok()? {
                Event::TimerSet(timer) => {
                    let queue = self.state.timers.queue_of(TimerId {
                        due_ms: timer.due_ms,
                        position,
                    })?;
                    (
                        queue,
                        Err(position),
                        Stage::Delayed,
                        None,
                        timer.held.envelope?,
                    )
                }
                Event::HalfStored(half) => {
                    let queue = self.state.transactions.undecided.get(&position)?.queue;
                    (
                        queue,
                        Err(position),
                        Stage::Undecided,
                        Some(half.store_time_ms),
                        half.held.envelope?,
                    )
                }
                _ => return None,
            },
        };
        let home = match (self.topic_names.get(&queue.topic), &envelope.origin) {
            (Some(topic), _) => Home {
                topic: (*topic).into(),
                queue: queue.queue,
                place,
            },
            (None, Some(origin)) => Home {
                topic: origin.topic.clone(),
                queue: origin.queue,
                place: Ok(Offset(origin.offset)),
            },
            (None, None) => return None,
        };
        if let (Some(topic), Ok(offset)) = (self.state.catalog.topics.get(&home.topic), place)
            && topic.id == Some(queue.topic)
            && offset < topic.deleted_below(queue.queue)
        {
            return None;
        }
        let time_ms = store_time_ms.or_else(|| Some(envelope.view().ok()?.born_time_ms))?;
        Some(Appearance {
            home,
            queue,
            offset: place.ok(),
            stage,
            time_ms,
            envelope,
        })
    }

    /// The newest matches, each with its id's hash, and whether there are more.
    fn matches(&self, search: &Search, by: &Principal) -> Result<(BTreeMap<Home, u32>, bool)> {
        let (mut homes, mut bytes, mut has_more) = (BTreeMap::new(), 0, false);
        let mut visit = |found| {
            let Some(Appearance {
                home,
                stage,
                time_ms,
                envelope,
                ..
            }) = self.appearance(found)
            else {
                return ControlFlow::Continue(());
            };
            // A half message may yet be rolled back, so it is not for the topic's consumers to see.
            if stage == Stage::Undecided && !by.may(Right::Admin, Resource::Topic(&home.topic)) {
                return ControlFlow::Continue(());
            }
            let view = envelope.view().unwrap_or_default();
            let is_wanted = match &search.wanted {
                Wanted::Id(id) => view.id() == id,
                Wanted::Key(key) => view.keys().chain(view.order_key).any(|own| own == key),
                Wanted::Place { .. } => true,
            };
            let is_in_topic = search
                .topic
                .as_ref()
                .is_none_or(|topic| *topic == home.topic)
                && by.may_read(&home.topic);
            if is_wanted
                && is_in_topic
                && search.times_ms.contains(&time_ms)
                && !homes.contains_key(&home)
            {
                has_more = homes.len() >= search.limit.unwrap_or(DEFAULT_FOUND) as usize
                    || bytes >= MAX_FOUND_BYTES;
                if has_more {
                    return ControlFlow::Break(());
                }
                bytes += envelope.size_bytes();
                homes.insert(home, key_hash(view.id()));
            }
            ControlFlow::Continue(())
        };
        match search.wanted {
            Wanted::Id(ref text) | Wanted::Key(ref text) => {
                self.log.find(&[key_hash(text)], visit)?
            }
            Wanted::Place { queue, offset } => {
                let topic = search.topic.as_deref().unwrap_or_default();
                let (id, queues) = self
                    .state
                    .catalog
                    .readable(topic)
                    .ok_or_else(|| Error::no_topic(topic))?;
                require!(
                    queue < queues,
                    "{topic} has {queues} queues here, numbered from 0, so there is no queue {queue}"
                );
                let key = QueueKey { topic: id, queue };
                if let Some(mut reader) = self
                    .log
                    .queue(key)
                    .filter(|reader| offset < reader.end_offset())
                {
                    _ = visit(Found::Message(key, reader.message(offset)?));
                }
            }
        }
        Ok((homes, has_more))
    }

    /// Every appearance of each of those.
    fn appearances(&self, homes: &BTreeMap<Home, u32>) -> Result<Vec<Vec<Appearance>>> {
        let mut all: BTreeMap<_, _> = homes.keys().map(|home| (home, Vec::new())).collect();
        self.log
            .find(&Vec::from_iter(homes.values().copied()), |found| {
                if let Some(appearance) = self.appearance(found)
                    && let Some(its) = all.get_mut(&appearance.home)
                {
                    its.push(appearance);
                }
                ControlFlow::Continue(())
            })?;
        Ok(all.into_values().filter(|its| !its.is_empty()).collect())
    }
}

impl Api {
    /// The newest messages that match, oldest first.
    pub(crate) async fn find(&self, by: &Principal, search: Search) -> Result<FoundMessages> {
        search
            .topic
            .iter()
            .try_for_each(|topic| by.require(Right::Consume, Resource::Topic(topic)))?;
        search
            .topic
            .as_deref()
            .map(names::check_topic)
            .transpose()?;
        require!(
            search.topic.is_some() || matches!(search.wanted, Wanted::Id(_)),
            "only a search by id can do without a topic"
        );
        require!(
            search
                .limit
                .is_none_or(|limit| (1..=MAX_FOUND).contains(&limit)),
            "a search can return 1 to {MAX_FOUND} messages"
        );
        let state = self.parts.log.state();
        if let Some(topic) = search
            .topic
            .as_ref()
            .filter(|topic| state.catalog.live_topic(topic).is_none())
        {
            return Err(Error::no_topic(topic));
        }
        let (searched, reader) = (Arc::clone(&state), by.clone());
        let searching = self.parts.log.read(move |log| {
            let finder = Finder::new(log, &searched);
            let (homes, has_more) = finder.matches(&search, &reader)?;
            Ok((finder.appearances(&homes)?, has_more))
        });
        let (all, has_more) = searching.await?;
        let mut messages = all
            .iter()
            .map(|appearances| describe(appearances))
            .collect::<Result<Vec<_>>>()?;

        let now = self.parts.clock.steady();
        for (name, group) in state
            .catalog
            .groups
            .iter()
            .filter(|(name, _)| !GroupName(name).is_unnamed_instance())
        {
            if by.may(Right::Consume, Resource::Group(name))
                && messages
                    .iter()
                    .any(|message| group.subscriptions.contains_key(&message.topic))
            {
                self.parts.groups.inspect_group(name, |live| {
                    for (message, appearances) in messages.iter_mut().zip(&all) {
                        let topic = state.catalog.readable(&message.topic).map(|(id, _)| id);
                        message.groups.extend(
                            topic.and_then(|topic| fate(group, live, topic, appearances, now)),
                        );
                    }
                });
            }
        }
        messages.sort_by_key(|message| message.stored.as_ref().map(|stored| stored.store_time_ms));
        Ok(FoundMessages { messages, has_more })
    }
}

/// There must be at least one appearance.
fn describe(appearances: &[Appearance]) -> Result<FoundMessage> {
    let first = appearances
        .iter()
        .find(|one| one.envelope.origin.is_none())
        .unwrap_or(&appearances[0]);
    let Home {
        topic,
        queue,
        place,
    } = first.home.clone();
    let message: Bytes = MessageView::expand(first.envelope.message.clone())?;
    let envelope = Envelope {
        message,
        origin: None,
        ..first.envelope.clone()
    };
    let born_host = String::from_utf8_lossy(&envelope.born_host).into_owned();
    let stored = Queued {
        offset: place.unwrap_or_default(),
        store_time_ms: first.time_ms,
        envelope,
    }
    .into_wire(0);
    let stage = if place.is_ok() {
        Stage::Queued
    } else {
        first.stage
    };
    Ok(FoundMessage {
        topic,
        queue,
        stage: stage.into(),
        stored: Some(mrmq_proto::v1::StoredMessage {
            born_host,
            ..stored
        }),
        groups: Vec::new(),
    })
}

/// `None` if the group does not read the topic, or the message has yet to enter it.
fn fate(
    group: &Group,
    live: &LiveGroup,
    topic: TopicId,
    appearances: &[Appearance],
    now: SteadyMs,
) -> Option<GroupFate> {
    let any = appearances.first()?;
    let (leases, offset) = (
        live.queues.get(&QueueKey {
            topic,
            queue: any.home.queue,
        })?,
        any.home.place.ok()?,
    );
    let in_queue = |leases: &QueueLeases, offset, otherwise| match leases.failing.get(&offset) {
        _ if leases.is_done(offset) => None,
        Some(failing) if failing.retry_at > now || !leases.is_leased(offset) => {
            Some((Fate::Retrying, failing.failures, failing.error.clone()))
        }
        _ => Some((
            if leases.is_leased(offset) {
                Fate::InFlight
            } else {
                otherwise
            },
            0,
            String::new(),
        )),
    };
    let passes = leases
        .config
        .passes(&any.envelope.view().ok()?, &any.envelope);
    let retries = group.retry_queue(topic);
    // Its latest copy, if it has any, is where it has got to.
    let latest = appearances
        .iter()
        .filter(|one| [retries, group.dead_letter_queue()].contains(&one.queue))
        .max_by_key(|one| {
            let is_resent = one.queue == retries && one.envelope.failures == 0;
            (
                one.offset.is_none(),
                one.time_ms,
                is_resent,
                one.envelope.failures,
            )
        });
    let of_latest = latest.and_then(|latest| {
        let fate = match latest.offset {
            Some(_) if latest.queue != retries => Fate::Dead,
            Some(offset) => in_queue(live.queues.get(&retries)?, offset, Fate::Retrying)?.0,
            None => Fate::Retrying,
        };
        Some((
            fate,
            latest.envelope.failures,
            latest.envelope.origin.as_ref()?.error.clone(),
        ))
    });
    let cursor = group
        .subscriptions
        .get(&any.home.topic)?
        .cursors
        .get(&Some(any.home.queue));
    let (unhandled, handled) =
        match cursor.is_some_and(|cursor| cursor.passed_over.contains(&offset)) {
            _ if !passes => (Fate::FilteredOut, Fate::FilteredOut),
            true => (Fate::Waiting, Fate::PassedOver),
            false => (Fate::Waiting, Fate::Done),
        };
    let (fate, failures, error) = in_queue(leases, offset, unhandled)
        .or(of_latest)
        .unwrap_or((handled, 0, String::new()));
    Some(GroupFate {
        group: live.name.clone(),
        fate: fate.into(),
        failures,
        error,
    })
}
