//! Each recent producer's recent frames, by which a resend is recognised.

use std::collections::VecDeque;
use std::sync::Arc;

use imbl::OrdMap;
use mrmq_proto::limits::REMEMBERED_FRAMES;
use mrmq_store::Position;

use crate::event::{Event, FrameStored};
use crate::limits::REMEMBERED_PRODUCERS;

pub(crate) type ProducerId = [u8; 16];

#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameId {
    pub producer: ProducerId,
    pub sequence: u64,
}

/// (sequence, position of its results), oldest first.
type Frames = VecDeque<(u64, Position)>;

#[derive(Clone, Default)]
pub(crate) struct Producers(OrdMap<ProducerId, Arc<Frames>>);

impl Producers {
    /// Whether this frame, or a later one of its producer, has been stored.
    pub(crate) fn has_passed(&self, frame: FrameId) -> bool {
        self.0
            .get(&frame.producer)
            .and_then(|frames| frames.back())
            .is_some_and(|(last, _)| frame.sequence <= *last)
    }

    pub(crate) fn results_of(&self, frame: FrameId) -> Option<Position> {
        self.0
            .get(&frame.producer)?
            .iter()
            .find(|(sequence, _)| *sequence == frame.sequence)
            .map(|(_, at)| *at)
    }

    pub(super) fn note_frame(&mut self, position: Position, frame: &FrameStored) -> Result<(), String> {
        let producer = ProducerId::try_from(&*frame.producer_id).map_err(|error| error.to_string())?;
        let frames = Arc::make_mut(self.0.entry(producer).or_default());
        if frames.len() == REMEMBERED_FRAMES {
            frames.pop_front();
        }
        frames.push_back((frame.sequence, frame.position.map_or(position, Position)));
        if self.0.len() > REMEMBERED_PRODUCERS {
            let idlest =
                self.0.iter().min_by_key(|(_, frames)| frames.back().map(|(_, at)| *at)).map(|(id, _)| *id);
            idlest.and_then(|id| self.0.remove(&id));
        }
        Ok(())
    }

    /// Forgets the frames whose results are before a position, and the producers that have no other.
    pub(super) fn forget_before(&mut self, start: Position) {
        for (id, frames) in &self.0.clone() {
            match frames.partition_point(|(_, at)| *at < start) {
                0 => {}
                old if old == frames.len() => _ = self.0.remove(id),
                old => _ = self.0.insert(*id, Arc::new(frames.range(old..).copied().collect())),
            }
        }
    }

    pub(super) fn snapshot(&self) -> impl Iterator<Item = Event> {
        self.0.iter().flat_map(|(producer, frames)| {
            frames.iter().map(|&(sequence, position)| {
                let (producer_id, position) = (producer.to_vec(), Some(position.0));
                Event::FrameStored(FrameStored { producer_id, sequence, results: Vec::new(), position })
            })
        })
    }
}
