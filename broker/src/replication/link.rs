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

        let (sent, mut held) = (AtomicU64::new(theirs.end), theirs.end);
        // One piece at a time is timed: where it ends, and when it was sent.
        let timed = Mutex::new(None::<(u64, Instant)>);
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
                if let Some((_, sent_at)) = timed.lock().take_if(|(end, _)| *end <= held) {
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

    async fn send_pieces(
        &self,
        sent: &AtomicU64,
        timed: &Mutex<Option<(u64, Instant)>>,
        pieces: &mpsc::Sender<LogPiece>,
    ) -> Result<()> {
        let mut next = Position(sent.load(Ordering::Relaxed));
        while let Ok(slot) = pieces.reserve().await {
            if self.log.is_master() {
                drop(
                    timeout(
                        self.config.slave_timeout / 4,
                        self.log.store.copyable_beyond(next),
                    )
                    .await,
                );
            }
            let end = self.log.store.copyable_end();
            if !self.log.is_master() && next >= end {
                break;
            }
            let piece;
            (piece, next) = match end - next < RECENT_BYTES {
                true => self.log.store.reader().log_chunk(next, end, PAGE_BYTES)?,
                // The copy makes this thread, rather than the connection's, wait for the disk.
                false => {
                    let read = self.log.read(move |log| {
                        let (piece, next) = log.log_chunk(next, end, PAGE_BYTES)?;
                        Ok((
                            LogChunk {
                                bytes: Bytes::copy_from_slice(&piece.bytes),
                                ..piece
                            },
                            next,
                        ))
                    });
                    read.await?
                }
            };
            if sent.swap(next.0, Ordering::Relaxed) < next.0 {
                timed.lock().get_or_insert_with(|| (next.0, Instant::now()));
            }
            slot.send(LogPiece {
                start: piece.start.0,
                bytes: piece.bytes,
                next_segment_bytes: piece.next_segment_bytes,
            });
        }
        Ok(())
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
        let (silence_limit, broken) = (self.config.slave_timeout, |status| {
            Error::TryAgain(describe(&status))
        });
        let may_lack_acknowledged = mine.end
            < if source.is_master() {
                source.confirmed
            } else {
                source.end
            };
        let mut is_partial = mine.partial || may_lack_acknowledged;
        self.set_partial(is_partial).await?;
        source.epochs.clone_into(&mut self.source_epochs.lock());
        let (requests, outbound) = mpsc::channel(PIECES_IN_FLIGHT);
        drop(requests.try_send(FollowRequest {
            held: mine.end,
            follower: Some(mine),
        }));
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
                drop(queued.send(job.await?).await);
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
                self.has_followed
                    .fetch_or(source.is_master(), Ordering::Relaxed);
                self.status.set_problem(None);
                // If the stream has broken, its other half will say why.
                drop(
                    requests
                        .send(FollowRequest {
                            follower: None,
                            held,
                        })
                        .await,
                );
            }
            Ok(())
        };
        tokio::try_join!(copying, acknowledging).map(drop)
    }
}
