use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use mrmq_proto::limits::{DEFAULT_MAX_BODY_BYTES, MAX_BODY_BYTES};
use mrmq_proto::{names, require};

use super::transaction::Checker;
use super::{Decision, HalfMessage, Producer};
use crate::client::require_runtime;
use crate::lifecycle::FOREVER;
use crate::{Client, Result};

const MAX_BUFFER_BYTES: usize = 1 << 30;

/// What a send does when the producer's buffer is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// It waits for room, up to its timeout.
    #[default]
    Wait,
    /// It fails at once, with [`ErrorKind::BufferFull`](crate::ErrorKind::BufferFull).
    Fail,
    /// The message is dropped and counted in [`ProducerStats::dropped`](crate::ProducerStats::dropped). The
    /// call that queues it succeeds; whoever asks for its receipt gets `BufferFull`.
    Drop,
}

pub(super) struct Settings {
    pub timeout: Duration,
    pub retries: u32,
    pub max_body_bytes: usize,
    pub compress_from_bytes: usize,
    pub buffer_bytes: usize,
    pub when_full: WhenFull,
    pub group: Option<String>,
}

/// A [`Producer`]'s settings.
///
/// ```no_run
/// use std::time::Duration;
/// use mrmq_client::WhenFull;
///
/// # fn example(mq: mrmq_client::Client) -> mrmq_client::Result<()> {
/// let metrics = mq.producer().timeout(Duration::from_secs(10)).buffer_bytes(1 << 20).when_full(WhenFull::Drop).build()?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    settings: Settings,
    checker: Option<Checker>,
}

impl ProducerBuilder {
    pub(crate) fn new(client: Client) -> Self {
        let settings = Settings {
            timeout: Duration::from_secs(3),
            retries: 2,
            max_body_bytes: DEFAULT_MAX_BODY_BYTES,
            compress_from_bytes: 4 << 10,
            buffer_bytes: 32 << 20,
            when_full: WhenFull::Wait,
            group: None,
        };
        Self {
            client,
            settings,
            checker: None,
        }
    }

    /// How long a send may take, with its wait for room and all its retries. The default is 3 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout.min(FOREVER);
        self
    }

    /// How many times a send is made again after its broker broke off or fell silent. The default is 2.
    ///
    /// A retry prefers another broker, which can store a duplicate; on the same broker it cannot. A send with a
    /// chosen queue, an order key, a delay or a transaction stays with its broker.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.settings.retries = retries;
        self
    }

    /// The cap on a body and on a batch. The default is 4 MiB; a broker's `maxMessageSize` applies too.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_body_bytes = bytes;
        self
    }

    /// Bodies of this size and up are compressed, where that pays. The default is 4 KiB; `usize::MAX` is never.
    pub fn compress_from_bytes(mut self, bytes: usize) -> Self {
        self.settings.compress_from_bytes = bytes;
        self
    }

    /// How much may be queued or in flight, up to 1 GiB. The default is 32 MiB. A larger send goes alone.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.settings.buffer_bytes = bytes;
        self
    }

    /// What a send does when the buffer is full. The default is to wait.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.settings.when_full = when_full;
        self
    }

    /// The producer group, which transactions need. Any of its producers may be asked about any of them.
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.settings.group = Some(group.into());
        self
    }

    /// Answers the brokers' questions about the group's transactions that have no decision, such as those
    /// of a producer that crashed. See [`Transaction`](crate::Transaction). A check that panics, or takes over 30 s,
    /// counts as [`Decision::Unknown`].
    pub fn transaction_checker<F>(
        mut self,
        check: impl Fn(HalfMessage) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Decision> + Send + 'static,
    {
        self.checker = Some(Arc::new(move |half| check(half).boxed()));
        self
    }

    /// Starts the producer. It does not wait for a connection.
    pub fn build(self) -> Result<Producer> {
        let Self {
            client,
            settings,
            checker,
        } = self;
        require!(
            !settings.timeout.is_zero(),
            "the timeout is zero; give sends some time"
        );
        require!(
            (1..=MAX_BODY_BYTES).contains(&settings.max_body_bytes),
            "the cap on a body must be from 1 to {MAX_BODY_BYTES} bytes"
        );
        require!(
            (1..=MAX_BUFFER_BYTES).contains(&settings.buffer_bytes),
            "the buffer must be from 1 byte to 1 GiB"
        );
        require!(
            checker.is_none() || settings.group.is_some(),
            "a transaction checker needs a producer group; set `group`"
        );
        settings
            .group
            .as_deref()
            .map(names::check_group)
            .transpose()?;
        require_runtime()?;
        Ok(Producer::start(&client, settings, checker))
    }
}
