//! The benchmarks that consume.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use mrmq_client::{Client, Consumer, Delivery, StartFrom, Subscription};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::produce::WANTED_TAG;
use super::{Bench, Measured, new_histogram};
use crate::output::progress;

/// A run fails if nothing arrives for this long, beyond any delay.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const BACKLOG_BATCH_BYTES: u32 = 256 << 10;
/// Of a drain's handler calls, one in this many notes the time since the last that did.
const CALLS_PER_SAMPLE: u64 = 1024;

struct Tally {
    handled: AtomicU64,
    expected: AtomicU64,
    complete: Notify,
    latencies_us: Mutex<Histogram<u64>>,
}

impl Tally {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            handled: 0.into(),
            expected: u64::MAX.into(),
            complete: Notify::new(),
            latencies_us: Mutex::new(new_histogram()),
        })
    }

    /// Returns how many were handled before these.
    fn add(&self, messages: u64) -> u64 {
        let before = self.handled.fetch_add(messages, Ordering::Relaxed);
        if before + messages >= self.expected.load(Ordering::Relaxed) {
            self.complete.notify_one();
        }
        before
    }

    /// Waits for exactly `expected` messages, and for the group's progress to be stored.
    async fn finish(
        &self,
        consumer: Consumer,
        expected: u64,
        stall_timeout: Duration,
    ) -> Result<()> {
        self.expected.store(expected, Ordering::Relaxed);
        let bar = progress("consuming", Some(expected));
        let mut last_progress = Instant::now();
        while self.handled.load(Ordering::Relaxed) < expected
            && last_progress.elapsed() < stall_timeout
        {
            _ = tokio::time::timeout(Duration::from_millis(100), self.complete.notified()).await;
            if self.handled.load(Ordering::Relaxed) > bar.position() {
                last_progress = Instant::now();
            }
            bar.set_position(self.handled.load(Ordering::Relaxed));
        }
        bar.finish_and_clear();
        consumer.shutdown(STALL_TIMEOUT).await?;
        let handled = self.handled.load(Ordering::Relaxed);
        ensure!(
            handled == expected,
            "{expected} messages should have arrived, and {handled} did"
        );
        Ok(())
    }
}

impl Bench {
    async fn start_consumer(
        &self,
        mq: &Client,
        batch: usize,
        handle: impl Fn(&[Delivery]) + Send + Sync + 'static,
    ) -> Result<Consumer> {
        let subscription =
            Subscription::new(&*self.name).tags([if self.one_in == 1 { "*" } else { WANTED_TAG }]);
        let builder = mq
            .consumer(&*self.name, StartFrom::First)
            .subscribe(subscription);
        let builder = if self.orderly {
            builder.orderly()
        } else {
            builder
        };
        if batch == 1 {
            let handler = move |delivery| {
                handle(&[delivery]);
                std::future::ready(Ok(()))
            };
            return Ok(builder.start(handler).await?);
        }
        let handler = move |deliveries: Vec<_>| {
            handle(&deliveries);
            std::future::ready(Ok(()))
        };
        Ok(builder.start_batch(batch, handler).await?)
    }

    fn stall_timeout(&self) -> Duration {
        STALL_TIMEOUT.saturating_add(self.delay.unwrap_or_default())
    }

    /// The time runs from joining the group until its progress is stored. The latencies are the times that it
    /// took to handle each run of [`CALLS_PER_SAMPLE`] messages.
    pub(super) async fn drain(&self, mq: &Client) -> Result<Measured> {
        let backlog_batch = if self.delay.is_some() {
            1
        } else {
            (BACKLOG_BATCH_BYTES / self.size).clamp(1, 1024)
        };
        let backlog = self.produce(mq, backlog_batch, Instant::now()).await?;
        ensure!(
            backlog.errors == 0,
            "{} messages of the backlog were not acknowledged",
            backlog.errors
        );
        let tally = Tally::new();
        let started = Instant::now();
        let counting = Arc::clone(&tally);
        let last_sample = Mutex::new(started);
        let handle = move |deliveries: &[Delivery]| {
            let messages = deliveries.len() as u64;
            if (counting.add(messages) + messages) % CALLS_PER_SAMPLE < messages {
                let since = std::mem::replace(&mut *last_sample.lock(), Instant::now());
                counting
                    .latencies_us
                    .lock()
                    .saturating_record(since.elapsed().as_micros() as u64);
            }
        };
        let consumer = self.start_consumer(mq, self.batch as usize, handle).await?;
        tally
            .finish(
                consumer,
                backlog.messages.div_ceil(self.one_in),
                self.stall_timeout(),
            )
            .await?;
        let latencies_us = tally.latencies_us.lock().clone();
        Ok(Measured {
            elapsed: started.elapsed(),
            latencies_us,
            ..backlog
        })
    }

    pub(super) async fn latency(&self, mq: &Client) -> Result<Measured> {
        let tally = Tally::new();
        let origin = Instant::now();
        let delay = self.delay.unwrap_or_default();
        let counting = Arc::clone(&tally);
        let handle = move |deliveries: &[Delivery]| {
            for intended_ns in deliveries
                .iter()
                .filter_map(|delivery| delivery.body().first_chunk().copied())
                .map(u64::from_le_bytes)
            {
                let late = origin
                    .elapsed()
                    .saturating_sub(Duration::from_nanos(intended_ns) + delay);
                counting
                    .latencies_us
                    .lock()
                    .saturating_record(late.as_micros() as u64);
                counting.add(1);
            }
        };
        let consumer = self.start_consumer(mq, 1, handle).await?;
        let sent = self.produce(mq, self.batch, origin).await?;
        ensure!(
            sent.errors == 0,
            "{} messages were not acknowledged",
            sent.errors
        );
        tally
            .finish(
                consumer,
                sent.messages.div_ceil(self.one_in),
                self.stall_timeout(),
            )
            .await?;
        let latencies_us = tally.latencies_us.lock().clone();
        Ok(Measured {
            latencies_us,
            ..sent
        })
    }
}
