//! Every send ends here, once: its caller is told, its room is given back, and it is counted.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::outcome::{Resend, Stored};
use super::outgoing::Outgoing;
use super::{Receipt, SendError, Shared, Undelivered, UndeliveredMessage};
use crate::{Error, ErrorKind, Result};

/// A send that has been queued and has not ended.
pub(super) struct Pending {
    /// Shared with the frame that carries it.
    pub outgoing: Arc<Outgoing>,
    pub reply: Reply,
    pub deadline: Instant,
    /// The order in which sends were queued.
    pub serial: u64,
    pub retries_left: u32,
    /// An attempt has had no answer.
    pub may_be_stored: bool,
}

pub(super) enum Reply {
    Awaited(oneshot::Sender<Result<Receipt, SendError>>),
    Callback(Box<dyn FnOnce(Result<Receipt, SendError>) + Send>),
    Nobody,
}

impl Reply {
    /// Returns whether anyone was there to be told.
    pub(super) fn give(self, outcome: Result<Receipt, SendError>) -> bool {
        match self {
            Self::Awaited(waiter) => waiter.send(outcome).is_ok(),
            Self::Callback(callback) => catch_unwind(AssertUnwindSafe(|| callback(outcome))).is_ok(),
            Self::Nobody => false,
        }
    }
}

struct Flush {
    /// It waits for the sends with a lower serial.
    before_serial: u64,
    outstanding: usize,
    failure: Option<Error>,
    reply: oneshot::Sender<Result<()>>,
}

pub(super) struct Ledger {
    shared: Arc<Shared>,
    pub outstanding: usize,
    /// From now on, each failure is listed for the shutdown's report.
    pub is_closing: bool,
    next_serial: u64,
    flushes: Vec<Flush>,
    undelivered: Undelivered,
    /// A failure since the last flush that nobody was told of.
    untold: Option<Error>,
    /// Outcomes are told in [`Self::close_turn`], once the counts include them.
    ended: Vec<(Reply, Result<Receipt, SendError>)>,
    freed_bytes: usize,
    last_succeeded: bool,
}

impl Ledger {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (flushes, undelivered, ended) = Default::default();
        Self {
            shared,
            outstanding: 0,
            is_closing: false,
            next_serial: 0,
            flushes,
            undelivered,
            ended,
            freed_bytes: 0,
            untold: None,
            last_succeeded: true,
        }
    }

    pub(super) fn admit(&mut self, pending: &mut Pending) {
        pending.serial = self.next_serial;
        self.next_serial += 1;
        self.outstanding += 1;
    }

    pub(super) fn flush(&mut self, reply: oneshot::Sender<Result<()>>) {
        self.flushes.retain(|flush| !flush.reply.is_closed());
        self.flushes.push(Flush {
            before_serial: self.next_serial,
            outstanding: self.outstanding,
            failure: self.untold.take(),
            reply,
        });
    }

    fn end(&mut self, pending: &Pending, failure: Option<&Error>) {
        self.outstanding -= 1;
        self.freed_bytes += self.shared.buffer_bytes_of(&pending.outgoing);
        for flush in self.flushes.iter_mut().filter(|flush| pending.serial < flush.before_serial) {
            flush.outstanding -= 1;
            flush.failure = flush.failure.take().or_else(|| failure.cloned());
        }
    }

    pub(super) fn succeed(&mut self, pending: Pending, stored: Stored) {
        self.end(&pending, None);
        self.ended.push((pending.reply, Ok(Receipt { ids: pending.outgoing.ids.clone(), stored })));
    }

    pub(super) fn fail(&mut self, pending: Pending, error: Error) {
        self.fail_with_fate(pending, error, None);
    }

    /// Fails a send that is in flight. Returns where to say what became of it, for [`SendError::retry`].
    pub(super) fn abandon(&mut self, mut pending: Pending, error: Error) -> oneshot::Sender<Option<Stored>> {
        let (tell, fate) = oneshot::channel();
        pending.may_be_stored = true;
        self.fail_with_fate(pending, error, Some(fate));
        tell
    }

    fn fail_with_fate(
        &mut self,
        pending: Pending,
        error: Error,
        fate: Option<oneshot::Receiver<Option<Stored>>>,
    ) {
        let error = error.of_send(pending.may_be_stored);
        self.end(&pending, Some(&error));
        let Pending { outgoing, reply, may_be_stored, .. } = pending;
        if self.is_closing {
            let describe = |id: &_| UndeliveredMessage {
                topic: outgoing.topic.to_string(),
                id: *id,
                error: error.clone(),
            };
            self.undelivered.messages.extend(outgoing.ids.iter().map(describe));
        }
        let resend = Resend { shared: Arc::clone(&self.shared), outgoing, fate };
        self.ended.push((reply, Err(SendError::new(error, may_be_stored, resend))));
    }

    /// Tells the outcomes of this turn of the dispatcher.
    pub(super) fn close_turn(&mut self) {
        if !self.ended.is_empty() {
            let mut stats = self.shared.stats.lock();
            self.ended.iter().for_each(|(_, outcome)| match outcome {
                Ok(receipt) => stats.stored += receipt.ids.len() as u64,
                Err(error) => stats.failed += error.ids().len() as u64,
            });
            drop(stats);
            self.shared.room.add_permits(std::mem::take(&mut self.freed_bytes));
        }
        for (reply, outcome) in self.ended.drain(..) {
            let failure =
                outcome.as_ref().err().map(|failed| (failed.ids().len() as u64, failed.error.clone()));
            match (reply.give(outcome), failure) {
                (_, None) => self.last_succeeded = true,
                (true, Some(_)) => {}
                (false, Some((messages, error))) => {
                    self.undelivered.failed_unobserved += if self.is_closing { 0 } else { messages };
                    // Once for each outage, not for each message.
                    if std::mem::take(&mut self.last_succeeded) {
                        tracing::warn!("a send that nobody waits for has failed: {error}");
                    }
                    if self.flushes.iter().all(|flush| flush.failure.is_none()) {
                        self.untold.get_or_insert(error);
                    }
                }
            }
        }
        for Flush { failure, reply, .. } in self.flushes.extract_if(.., |flush| flush.outstanding == 0) {
            let incomplete = |error| {
                Err(Error::new(ErrorKind::Incomplete, format!("not every message was acknowledged: {error}")))
            };
            drop(reply.send(failure.map_or(Ok(()), incomplete)));
        }
    }

    pub(super) fn into_report(self) -> Result<()> {
        let Undelivered { messages, failed_unobserved } = &self.undelivered;
        if messages.is_empty() && *failed_unobserved == 0 { Ok(()) } else { Err(self.undelivered.into()) }
    }
}
