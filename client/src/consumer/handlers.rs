//! The tasks that call an application's handler.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::{FutureExt, poll};
use mrmq_proto::v1::StoredMessage;
use tokio::task::coop::consume_budget;

use super::delivery::Failed;
use super::inbox::{Inbox, Source, Taken, Verdict};
use super::{BatchFailure, Delivery, Failure};

pub(super) async fn handle_each<F>(inbox: Arc<Inbox>, handler: Arc<impl Fn(Delivery) -> F>)
where
    F: Future<Output = Result<(), Failure>>,
{
    while let Some(Taken { source, mut messages }) = inbox.take(1).await {
        if let Some((offset, delivery)) = messages.pop().and_then(|stored| decode(&inbox, &source, stored)) {
            let outcome = guard(&source, async { handler(delivery).await }).await;
            inbox.settle(&source, [(offset, outcome.map_or_else(Verdict::Failed, |()| Verdict::Handled))]);
        }
        // A handler that never waits must not keep the connection's tasks from running.
        consume_budget().await;
    }
}

pub(super) async fn handle_batches<F>(
    inbox: Arc<Inbox>,
    max_messages: usize,
    handler: Arc<impl Fn(Vec<Delivery>) -> F>,
) where
    F: Future<Output = Result<(), BatchFailure>>,
{
    while let Some(Taken { source, messages }) = inbox.take(max_messages).await {
        let mut decoded = (Vec::with_capacity(messages.len()), Vec::with_capacity(messages.len()));
        decoded.extend(messages.into_iter().filter_map(|stored| decode(&inbox, &source, stored)));
        let (offsets, batch) = decoded;
        if batch.is_empty() {
            continue;
        }
        let mut failed =
            guard(&source, async { handler(batch).await }).await.err().map(|BatchFailure(failed)| failed);
        if let Some(Failed::Only(failures)) = &failed
            && let Some((index, _)) = failures.range(offsets.len()..).next()
        {
            // Which message was meant cannot be known, so none may count as handled.
            failed = Some(Failed::All(Failure::retry(format!(
                "the handler failed index {index} of a batch of {}",
                offsets.len()
            ))));
        }
        let verdict = |index| match &mut failed {
            None => Verdict::Handled,
            Some(Failed::All(failure)) => Verdict::Failed(failure.clone()),
            Some(Failed::Only(failures)) => failures.remove(&index).map_or(Verdict::Handled, Verdict::Failed),
        };
        inbox.settle(&source, offsets.iter().copied().zip((0..).map(verdict)));
        tokio::task::yield_now().await;
    }
}

/// A message with the offset that reports name it by. One that cannot be decoded fails here.
#[inline]
pub(super) fn decode(inbox: &Inbox, source: &Arc<Source>, stored: StoredMessage) -> Option<(u64, Delivery)> {
    let offset = stored.offset;
    let fail = |error: crate::Error| inbox.settle(source, [(offset, Verdict::Failed(error.into()))]);
    Some((offset, Delivery::decode(source, stored).map_err(fail).ok()?))
}

/// Turns a handler's panic, or its taking too long, into a failure.
async fn guard<E: From<Failure>>(
    source: &Source,
    handling: impl Future<Output = Result<(), E>>,
) -> Result<(), E> {
    let mut handling = pin!(AssertUnwindSafe(handling).catch_unwind());
    // A timer is worth setting only for a handler that waits.
    let caught = match poll!(&mut handling) {
        Poll::Ready(caught) => caught,
        Poll::Pending => tokio::time::timeout(source.consume_timeout, handling)
            .await
            .map_err(|_| Failure::retry("the consume timeout expired"))?,
    };
    caught.map_err(|panic| Failure::retry(format!("the handler panicked: {}", panic_text(&*panic))))?
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("with no message")
}
