//! Consuming as a stream, with explicit acknowledgement.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream};

use super::handlers::decode;
use super::inbox::{Inbox, Source, Taken, Verdict};
use super::{Consumer, Delivery, Failure};

/// A consumer whose messages are asked for, one by one or in batches. It is a [`Stream`], which ends when the
/// consumer is shut down, and it has the methods of [`Consumer`].
///
/// In an orderly group, a queue's next message comes only after those before it are settled.
///
/// ```no_run
/// use mrmq_client::StartFrom;
///
/// # async fn example(mq: mrmq_client::Client) -> mrmq_client::Result<()> {
/// let mut orders = mq.consumer("audit", StartFrom::First).subscribe("orders").stream().await?;
/// while let Some(delivery) = orders.recv().await {
///     println!("{}", delivery.id());
///     delivery.ack();
/// }
/// # Ok(()) }
/// ```
pub struct Deliveries {
    consumer: Consumer,
    taking: Option<BoxFuture<'static, Option<Taken>>>,
}

/// A [`Delivery`] that must be acknowledged, failed or released. Dropping it fails it.
#[must_use = "dropping a delivery fails it; call `ack`"]
pub struct Unsettled {
    delivery: Delivery,
    inbox: Arc<Inbox>,
    source: Arc<Source>,
    offset: u64,
    verdict: Option<Verdict>,
}

impl Deliveries {
    pub(super) fn new(consumer: Consumer) -> Self {
        Self { consumer, taking: None }
    }

    /// Waits for the next message. `None` once the consumer has been shut down. It is safe to cancel.
    pub async fn recv(&mut self) -> Option<Unsettled> {
        self.recv_many(1).await.pop()
    }

    /// Waits for a message, and returns up to `max` that are ready. Each queue's are in order. It is empty once
    /// the consumer has been shut down. It is safe to cancel.
    pub async fn recv_many(&mut self, max: usize) -> Vec<Unsettled> {
        self.taking = None;
        let (inbox, mut batch) = (&self.consumer.shared.inbox, Vec::new());
        while batch.len() < max.max(1) {
            let taken = if batch.is_empty() {
                inbox.take(max.max(1)).await
            } else {
                inbox.try_take(max - batch.len()).flatten()
            };
            let Some(taken) = taken else { break };
            batch.extend(unsettled(inbox, taken));
        }
        batch
    }
}

fn unsettled(inbox: &Arc<Inbox>, Taken { source, messages }: Taken) -> VecDeque<Unsettled> {
    let wrap = |(offset, delivery)| Unsettled {
        delivery,
        inbox: Arc::clone(inbox),
        source: Arc::clone(&source),
        offset,
        verdict: None,
    };
    messages.into_iter().filter_map(|stored| decode(inbox, &source, stored)).map(wrap).collect()
}

impl Stream for Deliveries {
    type Item = Unsettled;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Unsettled>> {
        let Self { consumer, taking } = &mut *self;
        loop {
            let inbox = Arc::clone(&consumer.shared.inbox);
            let taken = ready!(
                taking.get_or_insert_with(|| async move { inbox.take(1).await }.boxed()).poll_unpin(context)
            );
            *taking = None;
            let Some(taken) = taken else { return Poll::Ready(None) };
            if let Some(next) = unsettled(&consumer.shared.inbox, taken).pop_front() {
                return Poll::Ready(Some(next));
            }
        }
    }
}

impl Deref for Deliveries {
    type Target = Consumer;

    fn deref(&self) -> &Consumer {
        &self.consumer
    }
}

impl Unsettled {
    /// How long it may stay unsettled, from when it was taken, before the broker fails it.
    pub fn consume_timeout(&self) -> std::time::Duration {
        self.source.consume_timeout
    }

    /// Marks it as handled. The broker is told in the background, and at the latest by the consumer's shutdown.
    pub fn ack(mut self) {
        self.verdict = Some(Verdict::Handled);
    }

    /// Has it retried, or dead-lettered, as `failure` says.
    pub fn fail(mut self, failure: impl Into<Failure>) {
        self.verdict = Some(Verdict::Failed(failure.into()));
    }

    /// Gives it back untried, at no cost of an attempt.
    pub fn release(mut self) {
        self.verdict = Some(Verdict::Released);
    }
}

impl Drop for Unsettled {
    fn drop(&mut self) {
        let verdict = self
            .verdict
            .take()
            .unwrap_or_else(|| Verdict::Failed(Failure::retry("it was dropped without being acknowledged")));
        self.inbox.settle(&self.source, [(self.offset, verdict)]);
    }
}

impl Deref for Unsettled {
    type Target = Delivery;

    fn deref(&self) -> &Delivery {
        &self.delivery
    }
}

impl fmt::Debug for Unsettled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.delivery.fmt(f)
    }
}

impl fmt::Debug for Deliveries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.consumer.fmt(f)
    }
}
