//! The task that owns all of a producer's sends, from being queued to their end.
//!
//! A send is *parked* until its topic has a route, then *unsent* on a link, then in flight. Whenever a
//! route or a link's health changes, all that is not in flight is placed again, in the order it was queued.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use mrmq_proto::v1::{Interruption, SendReply};
use mrmq_transport::is_plaintext_refusal;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior};
use tokio_stream::StreamMap;

use super::Shared;
use super::ledger::{Ledger, Pending};
use super::link::{Link, LinkEvent, Placed};
use super::routing::TopicRoute;
use crate::lifecycle::FOREVER;
use crate::{Error, ErrorKind, Result};

/// How often deadlines are looked at, while there are any.
const TICK: Duration = Duration::from_millis(10);
const COMMANDS_PER_TURN: usize = 1024;
/// The pause before a topic's route is asked for again.
const LOOKUP_PAUSE: Duration = Duration::from_millis(50);

pub(super) enum Command {
    Send(Pending),
    Flush(oneshot::Sender<Result<()>>),
}

#[derive(Default)]
struct Parked {
    sends: VecDeque<Pending>,
    is_being_looked_up: bool,
    last_failure: Option<Error>,
}

pub(super) struct Dispatcher {
    shared: Arc<Shared>,
    ledger: Ledger,
    routes: BTreeMap<String, TopicRoute>,
    parked: BTreeMap<String, Parked>,
    lookups: FuturesUnordered<BoxFuture<'static, (String, Result<()>)>>,
    links: Vec<Link>,
    /// By link.
    events: StreamMap<usize, BoxStream<'static, LinkEvent>>,
    /// Sends to place again, with all the unsent ones, at the end of this turn.
    again: Vec<Pending>,
    must_replace: bool,
}

impl Dispatcher {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (routes, parked, lookups, links, events, again) = Default::default();
        Self {
            ledger: Ledger::new(Arc::clone(&shared)),
            shared,
            routes,
            parked,
            lookups,
            links,
            events,
            again,
            must_replace: false,
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let mut table = shared.cluster.table.subscribe();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let stop_asked = shared.lifecycle.stop_asked();
        tokio::pin!(stop_asked);
        let (mut commands, mut is_open) = (Vec::new(), true);
        while is_open || self.ledger.outstanding > 0 {
            let is_restless = self.ledger.outstanding > 0 || self.links.iter().any(Link::is_restless);
            tokio::select! {
                count = inbox.recv_many(&mut commands, COMMANDS_PER_TURN), if is_open => {
                    is_open = count > 0;
                    commands.drain(..).for_each(|command| self.on_command(command));
                }
                Some((link, event)) = self.events.next() => self.on_link_event(link, event),
                Some((topic, outcome)) = self.lookups.next() => self.on_lookup(&topic, outcome),
                _ = table.changed() => self.follow_routes(),
                _ = ticks.tick(), if is_restless => self.on_tick(),
                () = &mut stop_asked, if !self.ledger.is_closing => {
                    self.ledger.is_closing = true;
                    shared.room.close();
                    inbox.close();
                }
            }
            while let Some(Some((link, event))) = self.events.next().now_or_never() {
                self.on_link_event(link, event);
            }
            self.close_turn();
        }
        self.ledger.into_report()
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Flush(reply) => self.ledger.flush(reply),
            Command::Send(mut pending) => {
                self.ledger.admit(&mut pending);
                self.place(pending);
            }
        }
    }

    fn place(&mut self, pending: Pending) {
        let Some(route) = self.routes.get_mut(&*pending.outgoing.topic) else {
            return self
                .parked
                .entry(pending.outgoing.topic.to_string())
                .or_default()
                .sends
                .push_back(pending);
        };
        let target = match route.choose(pending.outgoing.route.as_ref(), self.ledger.outstanding, |link| {
            self.links[link].trouble.is_none()
        }) {
            Ok(target) => target,
            Err(error) => return self.ledger.fail(pending, error),
        };
        let (link, bytes) = (&mut self.links[target.link], pending.outgoing.capped_bytes);
        match link
            .broker
            .as_ref()
            .map(|broker| broker.info.max_body_bytes)
            .filter(|max_bytes| bytes > *max_bytes as usize)
        {
            Some(max_bytes) => {
                let text = format!(
                    "the send is {bytes} bytes, over the limit of {max_bytes} on {}; split it, or raise maxMessageSize",
                    link.name
                );
                self.ledger.fail(pending, Error::invalid(text));
            }
            None => link.push(Placed { pending, queue: target.queue, layout: route.layout.version }),
        }
    }

    fn on_link_event(&mut self, index: usize, event: LinkEvent) {
        let (link, now) = (&mut self.links[index], Instant::now());
        let was_healthy = link.trouble.is_none();
        link.is_barred = matches!(&event, LinkEvent::Broken(status) if is_plaintext_refusal(status));
        match event {
            LinkEvent::Opened => link.on_opened(now),
            LinkEvent::Reply(SendReply { results, interruption: None, .. }) => {
                link.on_results(&results, &mut self.ledger, &mut self.again)
            }
            LinkEvent::Reply(SendReply { interruption: Some(Interruption { refusal, layout }), .. }) => {
                link.on_interrupted(
                    Error::from_refusal(&link.name, refusal.unwrap_or_default()),
                    now,
                    &mut self.again,
                );
                self.events.remove(&index);
                layout.into_iter().for_each(|layout| self.shared.cluster.adopt(layout));
            }
            LinkEvent::Broken(status) => {
                match Error::from_status(&link.name, &status) {
                    // The stream was refused before any of it was read.
                    denial if denial.kind() == ErrorKind::Denied => {
                        link.on_interrupted(denial, now, &mut self.again)
                    }
                    cause => link.on_broken(cause, now, &mut self.ledger),
                }
                self.events.remove(&index);
            }
        }
        self.must_replace |= was_healthy != self.links[index].trouble.is_none();
    }

    fn follow_routes(&mut self) {
        let table = self.shared.cluster.table.borrow();
        let known = self.routes.len();
        self.routes.retain(|topic, route| {
            table.layout(topic).is_some_and(|layout| layout.version == route.layout.version)
        });
        self.must_replace |= self.routes.len() != known;
        for (index, link) in self.links.iter_mut().enumerate() {
            let Some(broker) = table.master(&link.name) else { continue };
            if link
                .broker
                .replace(Arc::clone(broker))
                .is_some_and(|old| old.info.address != broker.info.address)
            {
                link.on_broken(
                    Error::unavailable(format!("{} has moved", link.name)),
                    Instant::now(),
                    &mut self.ledger,
                );
                link.is_barred = false;
                self.events.remove(&index);
                self.must_replace = true;
            }
        }
    }

    fn on_lookup(&mut self, topic: &str, outcome: Result<()>) {
        let Some(parked) = self.parked.get_mut(topic) else { return };
        parked.is_being_looked_up = false;
        match outcome {
            Err(error) if error.kind() != ErrorKind::Unavailable => {
                parked.sends.drain(..).for_each(|send| self.ledger.fail(send, error.clone()))
            }
            outcome => parked.last_failure = outcome.err(),
        }
    }

    fn on_tick(&mut self) {
        let (now, settings) = (Instant::now(), &self.shared.settings);
        let is_stopping = self.ledger.is_closing && self.shared.lifecycle.is_time_up();
        let time = if is_stopping { now + FOREVER } else { now };
        let late = |cause: &dyn std::fmt::Display| match is_stopping {
            true => Error::new(ErrorKind::Closed, format!("the producer was shut down first; {cause}")),
            false => Error::unavailable(format!("timed out after {:?}; {cause}", settings.timeout)),
        };
        for link in &mut self.links {
            link.expire(time, &mut self.ledger, |link| match &link.trouble {
                Some(trouble) if matches!(trouble.kind(), ErrorKind::Exhausted | ErrorKind::Denied) => {
                    trouble.clone()
                }
                Some(trouble) => late(trouble),
                None => late(&format!("{} has not answered", link.name)),
            });
            // A silent broker gets only its share of the time, so that the rest can be spent on another.
            let patience = settings.timeout / settings.retries.saturating_add(1);
            if link.trouble.is_none() && link.silent_since().is_some_and(|since| now - since >= patience) {
                link.trouble = Some(Error::unavailable(format!("{} has not answered", link.name)));
                self.must_replace = true;
            }
        }
        for (topic, parked) in &mut self.parked {
            while let Some(pending) = parked.sends.pop_front_if(|pending| pending.deadline <= time) {
                let table = self.shared.cluster.table.borrow();
                let cause = if table.groups.is_empty() {
                    Some(table.why_empty())
                } else {
                    parked.last_failure.clone()
                };
                self.ledger
                    .fail(pending, cause.unwrap_or_else(|| late(&format!("{topic} has no route yet"))));
            }
        }
    }

    fn close_turn(&mut self) {
        if std::mem::take(&mut self.must_replace) || !self.again.is_empty() {
            self.replace_all();
        }
        if !self.parked.is_empty() {
            self.unpark();
        }
        let now = Instant::now();
        for (index, link) in self.links.iter_mut().enumerate() {
            link.fail_unsent_if_barred(&mut self.ledger);
            if let Some(events) = link.connect(now) {
                self.events.insert(index, events);
            }
            link.send_frames(now, self.shared.settings.group.as_deref().unwrap_or_default());
        }
        self.ledger.close_turn();
    }

    fn replace_all(&mut self) {
        let healthy: Vec<_> = self.links.iter().map(|link| link.trouble.is_none()).collect();
        let can_move = |pending: &Pending| {
            let has_healthy_link = |route: &TopicRoute| route.has_link(|link| healthy[link]);
            // A handle names one copy, so a second could be neither cancelled nor rolled back.
            pending.outgoing.route.is_none()
                && !pending.outgoing.is_held()
                && self.routes.get(&*pending.outgoing.topic).is_some_and(has_healthy_link)
        };
        let mut sends = std::mem::take(&mut self.again);
        for link in &mut self.links {
            if link.trouble.is_some() {
                link.hand_over(can_move, &mut sends);
            }
            sends.extend(link.take_unsent());
        }
        sends.extend(self.parked.values_mut().flat_map(|parked| parked.sends.drain(..)));
        sends.sort_unstable_by_key(|pending| pending.serial);
        sends.into_iter().for_each(|pending| self.place(pending));
    }

    fn unpark(&mut self) {
        for (topic, mut parked) in std::mem::take(&mut self.parked) {
            let table = self.shared.cluster.table.borrow();
            match table.layout(&topic).cloned() {
                // A send in flight under an older layout may come back, and must then go first.
                Some(layout) if !self.links.iter().any(|link| link.carries_routed(&topic)) => {
                    let route = TopicRoute::new(layout, |name| {
                        self.links.iter().position(|link| link.name == *name).unwrap_or_else(|| {
                            self.links.push(Link::new(Arc::clone(name), table.master(name).cloned()));
                            self.links.len() - 1
                        })
                    });
                    drop(table);
                    self.routes.insert(topic, route);
                    parked.sends.into_iter().for_each(|pending| self.place(pending));
                    continue;
                }
                None if !parked.is_being_looked_up && !parked.sends.is_empty() => {
                    parked.is_being_looked_up = true;
                    self.lookups.push(look_up(Arc::clone(&self.shared), topic.clone()).boxed());
                }
                _ => {}
            }
            if parked.is_being_looked_up || !parked.sends.is_empty() {
                self.parked.insert(topic, parked);
            }
        }
    }
}

async fn look_up(shared: Arc<Shared>, topic: String) -> (String, Result<()>) {
    let outcome = shared.cluster.layout_for_sending(&topic, shared.deadline()).await.map(drop);
    let is_final = outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unavailable);
    if !is_final && shared.cluster.table.borrow().layout(&topic).is_none() {
        tokio::time::sleep(LOOKUP_PAUSE).await;
    }
    (topic, outcome)
}
