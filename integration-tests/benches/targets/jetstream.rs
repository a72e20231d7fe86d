//! The same work on NATS JetStream, with file storage. It acknowledges without flushing.

use std::collections::VecDeque;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::{self, stream};
use bytes::Bytes;
use futures_util::StreamExt;
use mrmq_integration_tests::{Process, eventually, noise, steady_address};
use tempfile::TempDir;

use crate::servers::data_dir;

const BODY_BYTES: usize = 1024;
const SUBJECT: &str = "bench";
/// Each is tried, and the best result counts: sends in flight, then how to acknowledge and how many to fetch at once.
const SETTINGS: [(usize, AckPolicy, usize); 3] =
    [(256, AckPolicy::Explicit, 2000), (1024, AckPolicy::All, 1000), (4096, AckPolicy::All, 8000)];
/// With [`AckPolicy::All`], one acknowledgement covers this many messages.
const MESSAGES_PER_ACK: u64 = 500;

pub struct JetStream {
    context: jetstream::Context,
    _server: Process,
    _data: TempDir,
}

impl JetStream {
    pub async fn start() -> Result<Self> {
        let (address, data) = (steady_address(), data_dir());
        let (host, port) = address.split_once(':').context("an address has a port")?;
        // Debian installs it outside an ordinary user's PATH.
        let path = format!("{}:/usr/sbin", std::env::var("PATH")?);
        Command::new("nats-server")
            .env("PATH", &path)
            .arg("--version")
            .output()
            .context("install nats-server to compare with it")?;
        let mut command = Command::new("nats-server");
        let server = Process::spawn(
            command
                .env("PATH", path)
                .args(["--jetstream", "--addr", host, "--port", port, "--store_dir"])
                .arg(data.path()),
        );
        eventually!(server.stderr().contains("Server is ready"));
        Ok(Self {
            context: jetstream::new(async_nats::connect(address).await?),
            _server: server,
            _data: data,
        })
    }

    /// Messages a second, sent and drained.
    pub async fn best_rates(&self, messages: u64) -> Result<(f64, f64)> {
        let (mut best_send, mut best_drain) = (0.0, 0.0);
        for (in_flight, ack_policy, batch) in SETTINGS {
            let config = stream::Config {
                name: SUBJECT.into(),
                storage: stream::StorageType::File,
                ..Default::default()
            };
            let mut stream = self.context.create_stream(config).await?;
            let send = tokio::spawn(send(self.context.clone(), messages, in_flight)).await??;
            ensure!(
                stream.info().await?.state.messages == messages,
                "JetStream does not hold what it acknowledged"
            );
            let drain = tokio::spawn(drain(stream, messages, ack_policy, batch)).await??;
            eprintln!(
                "JetStream: sent {send:.0}/s with {in_flight} in flight; drained {drain:.0}/s with {ack_policy:?} and {batch} a fetch"
            );
            (best_send, best_drain) = (send.max(best_send), drain.max(best_drain));
            self.context.delete_stream(SUBJECT).await?;
        }
        Ok((best_send, best_drain))
    }
}

async fn send(context: jetstream::Context, messages: u64, in_flight: usize) -> Result<f64> {
    let (noise, mut window, started) = (Bytes::from(noise(1 << 20)), VecDeque::new(), Instant::now());
    for number in 0..messages as usize {
        let at = number * 4099 % (noise.len() - BODY_BYTES);
        window.push_back(context.publish(SUBJECT, noise.slice(at..at + BODY_BYTES)).await?);
        if window.len() == in_flight {
            window.pop_front().context("the window is full")?.await?;
        }
    }
    for acknowledgement in window {
        acknowledgement.await?;
    }
    Ok(messages as f64 / started.elapsed().as_secs_f64())
}

async fn drain(stream: stream::Stream, messages: u64, ack_policy: AckPolicy, batch: usize) -> Result<f64> {
    let started = Instant::now();
    let config = pull::Config {
        durable_name: Some(SUBJECT.into()),
        ack_policy,
        max_ack_pending: -1,
        ..Default::default()
    };
    let consumer = stream.create_consumer(config).await?;
    let mut deliveries = consumer.stream().max_messages_per_batch(batch).messages().await?;
    for number in 1..=messages {
        let message = deliveries.next().await.context("the consumer has ended")??;
        ensure!(message.payload.len() == BODY_BYTES, "a body has changed");
        if number == messages {
            message.double_ack().await.map_err(anyhow::Error::from_boxed)?;
        } else if ack_policy == AckPolicy::Explicit || number.is_multiple_of(MESSAGES_PER_ACK) {
            message.ack().await.map_err(anyhow::Error::from_boxed)?;
        }
    }
    Ok(messages as f64 / started.elapsed().as_secs_f64())
}
