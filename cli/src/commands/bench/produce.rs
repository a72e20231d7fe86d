//! The sending side of every benchmark.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::future::OptionFuture;
use mrmq_client::{Client, Message, PendingSend};
use tokio::sync::Semaphore;

use super::{Bench, Measured, Work, new_histogram};
use crate::output::progress;

pub(super) const WANTED_TAG: &str = "wanted";
/// Bodies are cut from this much random data, at different places.
const NOISE_BYTES: usize = 1 << 20;

impl Bench {
    fn message(&self, noise: &Bytes, number: u64, intended: Duration) -> Message {
        let at = (number as usize).wrapping_mul(4099) % NOISE_BYTES;
        let mut body = noise.slice(at..at + self.size as usize);
        if self.work == Work::Latency {
            body = [&(intended.as_nanos() as u64).to_le_bytes()[..], &body[8..]]
                .concat()
                .into();
        }
        let mut message = Message::new(&*self.name, body);
        if let Some(delay) = self.delay {
            message = message.delay(delay);
        }
        match self.one_in {
            1 => message,
            one_in => message.tag(if number.is_multiple_of(one_in) {
                WANTED_TAG
            } else {
                "other"
            }),
        }
    }

    /// With a rate, latency counts from when each send should have been made, so that a stall is not hidden.
    pub(super) async fn produce(
        &self,
        mq: &Client,
        batch: u32,
        origin: Instant,
    ) -> Result<Measured> {
        let producer = mq.producer().build()?;
        let noise = Bytes::from_iter(
            std::iter::repeat_with(|| fastrand::u8(..)).take(NOISE_BYTES + self.size as usize),
        );
        let count = self.count.unwrap_or(u64::MAX);
        let calls_in_flight = self.in_flight.div_ceil(batch) as usize;
        let bar = progress("sending", self.count);
        let started = Instant::now();
        let pace = self
            .rate
            .map(|rate| Pace::start(started, f64::from(batch) / rate as f64));
        let mut measured = Measured {
            messages: 0,
            errors: 0,
            elapsed: Duration::ZERO,
            latencies_us: new_histogram(),
        };
        let mut window = VecDeque::<(Instant, u64, PendingSend)>::new();
        let mut sent = 0;
        let mut now = started;
        loop {
            let has_more = sent < count
                && measured.errors == 0
                && self
                    .duration
                    .is_none_or(|duration| now - started < duration);
            let may_send = has_more && window.len() < calls_in_flight;
            tokio::select! {
                biased;
                Some(outcome) = OptionFuture::from(window.front_mut().map(|(.., handle)| handle)) => {
                    now = Instant::now();
                    let Some((intended, messages, _)) = window.pop_front() else { continue };
                    measured.latencies_us.saturating_record((now - intended).as_micros() as u64);
                    match outcome {
                        Ok(_) => measured.messages += messages,
                        Err(error) if measured.messages == 0 => return Err(error.into()),
                        Err(_) => measured.errors += messages,
                    }
                    if measured.messages % 1024 < messages {
                        bar.set_position(measured.messages);
                    }
                }
                due = OptionFuture::from(pace.as_ref().map(|pace| pace.wait_for(sent / u64::from(batch)))), if may_send => {
                    now = Instant::now();
                    let intended = due.unwrap_or(now);
                    let numbers = sent..count.min(sent + u64::from(batch));
                    let message = |number| self.message(&noise, number, intended - origin);
                    let handle = match batch {
                        1 => producer.send_async(message(sent)).await?,
                        _ => producer.send_batch_async(numbers.clone().map(message).collect()).await?,
                    };
                    window.push_back((intended, numbers.end - sent, handle));
                    sent = numbers.end;
                }
                else => break,
            }
        }
        measured.elapsed = started.elapsed();
        bar.finish_and_clear();
        self.check_stored(mq, &measured).await.map(|()| measured)
    }

    async fn check_stored(&self, mq: &Client, measured: &Measured) -> Result<()> {
        let queues = mq
            .admin()
            .describe_topic(&self.name)
            .await?
            .into_values()
            .flat_map(|status| status.queues);
        let stored: u64 = queues.map(|queue| queue.end_offset + queue.delayed).sum();
        // A timer that fires while it is being counted may be counted twice.
        let agrees =
            stored == measured.messages || stored > measured.messages && self.delay.is_some();
        ensure!(
            agrees || measured.errors > 0,
            "{} messages were acknowledged, and the brokers hold {stored}",
            measured.messages
        );
        Ok(())
    }
}

/// Lets one call through at each interval. It has a thread, because async timers are only good to a millisecond.
struct Pace {
    turns: Arc<Semaphore>,
    started: Instant,
    interval_secs: f64,
}

impl Pace {
    fn start(started: Instant, interval_secs: f64) -> Self {
        let turns = Arc::new(Semaphore::new(0));
        let giving = Arc::downgrade(&turns);
        std::thread::spawn(move || {
            for call in 0u64.. {
                std::thread::sleep(
                    Duration::from_secs_f64(call as f64 * interval_secs)
                        .saturating_sub(started.elapsed()),
                );
                let Some(turns) = giving.upgrade() else {
                    return;
                };
                turns.add_permits(1);
            }
        });
        Self {
            turns,
            started,
            interval_secs,
        }
    }

    /// Returns when the call was due.
    async fn wait_for(&self, call: u64) -> Instant {
        if let Ok(turn) = self.turns.acquire().await {
            turn.forget();
        }
        self.started + Duration::from_secs_f64(call as f64 * self.interval_secs)
    }
}
