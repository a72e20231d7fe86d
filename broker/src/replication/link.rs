//! The stream of log from one broker to another. Pieces flow without waiting for their acknowledgements.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use mrmq_proto::v1::{FollowRequest, LogPiece, LogSummary};
use mrmq_proto::{Invalid, require};
use mrmq_store::{LogChunk, Position};
use mrmq_transport::describe;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use super::history::{History, Plan};
use super::{Follower, Replication, Side};
use crate::error::{Error, Result};
use crate::limits::PAGE_BYTES;

/// Log that was written this recently is taken to be in memory.
const RECENT_BYTES: u64 = 64 << 20;
/// Pieces that a follower has queued for its writer. The store's queue bounds their bytes.
const PIECES_IN_FLIGHT: usize = 256;

/// The one piece at a time whose round trip is measured.
struct TimedPiece {
    end: u64,
    sent_at: Instant,
}

fn silent(who: &str, limit: Duration) -> Error {
    Error::TryAgain(format!("the {who} has been silent for {limit:?}"))
}

impl Replication {
    /// The source's end: checks the follower's log against this one, and streams the rest.
    pub(crate) async fn feed_follower(
        self: Arc<Self>,
        mut requests: impl Stream<Item = Result<FollowRequest>> + Unpin,
        pieces: mpsc::Sender<LogPiece>,
    ) -> Result<()> {
        let silence_limit = self.config.slave_timeout;
        let first = timeout(silence_limit, requests.next())
            .await
            .ok()
            .flatten()
            .transpose()?;
        let theirs = first
            .and_then(|first| first.follower)
            .ok_or_else(|| Invalid("the first request must describe the follower".into()))?;
        let mine = self.log_summary().await?;
        let is_peer = theirs
            .broker
            .as_ref()
            .is_some_and(|broker| broker.name == self.config.name)
            && theirs.id() != mine.id();
        require!(
            is_peer,
            "only another broker of {} can follow this one",
            self.config.name
        );
        match (theirs.plan(&mine), mine.plan(&theirs)) {
            (Plan::Copy, _) => {}
            (_, Plan::Copy | Plan::SetAside(_) | Plan::Adopt) => {
                self.step_down(&format!(
                    "broker {} has log that this one lacks",
                    theirs.id()
                ));
                return Err(Error::TryAgain(
                    "this broker will copy from that one first".into(),
                ));
            }
            _ => {
                return Err(Error::Conflict(
                    "the follower's log is not a prefix of this one".into(),
                ));
            }
        }

        let sent = AtomicU64::new(theirs.end);
        let mut held = theirs.end;
        let timed = Mutex::new(None::<TimedPiece>);
        let slave = match &self.side {
            Side::Leader(leader) => Some(leader.admit_slave(&theirs)?),
            Side::Follower(_) => None,
        };
        let acknowledging = async {
            loop {
                if let Some(slave) = &slave {
                    slave.holds(Position(held))?;
                }
                let Some(request) = timeout(silence_limit, requests.next())
                    .await
                    .map_err(|_| silent("slave", silence_limit))?
                else {
                    return Ok(());
                };
                let claimed = request?.held;
                require!(
                    (held..=sent.load(Ordering::Relaxed)).contains(&claimed),
                    "the follower cannot hold the log up to {claimed}"
                );
                held = claimed;
                let acknowledged = timed.lock().take_if(|piece| piece.end <= held);
                if let Some(TimedPiece { sent_at, .. }) = acknowledged {
                    self.metrics
                        .replication_seconds
                        .observe(sent_at.elapsed().as_secs_f64());
                }
            }
        };
        tokio::select! {
            outcome = acknowledging => outcome,
            outcome = self.send_pieces(&sent, &timed, &pieces) => outcome,
            () = self.lifecycle.closed.cancelled() => Err(Error::stopping()),
        }
    }

    /// Sends the log from `sent` on, and advances `sent`. A master waits for more, and sends an empty piece as a
    /// heartbeat if none comes. A follower stops at the end of its log.
    async fn send_pieces(
        &self,
        sent: &AtomicU64,
        timed: &Mutex<Option<TimedPiece>>,
        pieces: &mpsc::Sender<LogPiece>,
    ) -> Result<()> {
        let mut next = Position(sent.load(Ordering::Relaxed));
        while let Ok(slot) = pieces.reserve().await {
            if self.log.is_master() {
                let heartbeat_interval = self.config.slave_timeout / 4;
                _ = timeout(heartbeat_interval, self.log.store.copyable_beyond(next)).await;
            }
            let end = self.log.store.copyable_end();
            if !self.log.is_master() && next >= end {
                break;
            }
            let (piece, piece_end) = self.read_piece(next, end).await?;
            next = piece_end;
            let sent_before = sent.swap(next.0, Ordering::Relaxed);
            if sent_before < next.0 {
                timed.lock().get_or_insert_with(|| TimedPiece {
                    end: next.0,
                    sent_at: Instant::now(),
                });
            }
            slot.send(LogPiece {
                start: piece.start.0,
                bytes: piece.bytes,
                next_segment_bytes: piece.next_segment_bytes,
            });
        }
        Ok(())
    }

    /// Reads one piece of the log between `start` and `end`. Also returns where the next piece starts.
    async fn read_piece(&self, start: Position, end: Position) -> Result<(LogChunk, Position)> {
        if end - start < RECENT_BYTES {
            return Ok(self.log.store.reader().log_chunk(start, end, PAGE_BYTES)?);
        }
        self.log
            .read(move |log| {
                let (piece, next) = log.log_chunk(start, end, PAGE_BYTES)?;
                // Copying the mapped bytes makes this thread, rather than the connection's, wait for the disk.
                let bytes = Bytes::copy_from_slice(&piece.bytes);
                Ok((LogChunk { bytes, ..piece }, next))
            })
            .await
    }
}

impl Follower {
    pub(super) async fn set_partial(&self, is_partial: bool) -> Result<()> {
        Ok(self
            .log
            .store
            .submit(0, move |writer| writer.set_partial(is_partial))
            .await?
            .wait()
            .await??)
    }

    /// The follower's end: copies until the source has no more, or the link breaks.
    pub(super) async fn follow(&self, source: &LogSummary, mine: LogSummary) -> Result<()> {
        let silence_limit = self.config.slave_timeout;
        let broken = |status| Error::TryAgain(describe(&status));
        let acknowledged_end = if source.is_master() {
            source.confirmed
        } else {
            source.end
        };
        let may_lack_acknowledged = mine.end < acknowledged_end;
        let mut is_partial = mine.partial || may_lack_acknowledged;
        self.set_partial(is_partial).await?;
        source.epochs.clone_into(&mut self.source_epochs.lock());
        let (requests, outbound) = mpsc::channel(PIECES_IN_FLIGHT);
        _ = requests.try_send(FollowRequest {
            held: mine.end,
            follower: Some(mine),
        });
        let mut client = self.peers.dialer().connect(source.address())?.replica();
        let opened = timeout(silence_limit, client.follow(ReceiverStream::new(outbound))).await;
        let mut pieces = opened
            .map_err(|_| silent("master", silence_limit))?
            .map_err(broken)?
            .into_inner();

        let (queued, mut in_order) = mpsc::channel(PIECES_IN_FLIGHT);
        let copying = async move {
            while let Some(piece) = timeout(silence_limit, pieces.message())
                .await
                .map_err(|_| silent("master", silence_limit))?
                .map_err(broken)?
            {
                let piece = LogChunk {
                    start: Position(piece.start),
                    bytes: piece.bytes,
                    next_segment_bytes: piece.next_segment_bytes,
                };
                let job = self.log.store.submit(piece.bytes.len(), move |writer| {
                    writer.append_copy(&piece).map(|()| writer.end())
                });
                _ = queued.send(job.await?).await;
            }
            Ok::<_, Error>(())
        };
        let acknowledging = async {
            while let Some(copied) = in_order.recv().await {
                let held = copied.wait().await??.0;
                if is_partial && held >= source.end && !source.partial {
                    self.set_partial(false).await?;
                    is_partial = false;
                }
                if source.is_master() {
                    self.has_followed.store(true, Ordering::Relaxed);
                }
                self.status.set_problem(None);
                // If the stream has broken, `copying` reports why.
                _ = requests
                    .send(FollowRequest {
                        follower: None,
                        held,
                    })
                    .await;
            }
            Ok(())
        };
        tokio::try_join!(copying, acknowledging)?;
        Ok(())
    }
}
