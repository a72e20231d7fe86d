//! Each recent producer's recent frames, by which a resend is recognised.

use std::collections::VecDeque;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use mrmq_proto::limits::REMEMBERED_FRAMES;
use mrmq_store::Position;

use crate::limits::REMEMBERED_PRODUCERS;
use crate::model::event::{Event, FrameStored};

pub(crate) type ProducerId = [u8; 16];

#[derive(Clone, Copy, Debug)]
pub(crate) struct FrameId {
    pub producer: ProducerId,
    pub sequence: u64,
}

/// (sequence, position of its results), oldest first.
type Frames = VecDeque<(u64, Position)>;

#[derive(Clone, Default)]
pub(crate) struct Producers {
    /// Each producer's recent frames. No list is empty.
    frames: OrdMap<ProducerId, Arc<Frames>>,
    /// Every producer once, under the position of one of its frames. That need not be its last: an
    /// entry is brought up to date only when it is about to be evicted, so a known producer's frame
    /// costs nothing here.
    by_age: OrdSet<(Position, ProducerId)>,
}

impl Producers {
    /// Whether this frame, or a later one of its producer, has been stored.
    pub(crate) fn has_passed(&self, frame: FrameId) -> bool {
        self.frames
            .get(&frame.producer)
            .and_then(|frames| frames.back())
            .is_some_and(|(last, _)| frame.sequence <= *last)
    }

    pub(crate) fn results_of(&self, frame: FrameId) -> Option<Position> {
        self.frames
            .get(&frame.producer)?
            .iter()
            .find(|(sequence, _)| *sequence == frame.sequence)
            .map(|(_, at)| *at)
    }

    pub(super) fn note_frame(
        &mut self,
        position: Position,
        frame: &FrameStored,
    ) -> Result<(), String> {
        let producer =
            ProducerId::try_from(&*frame.producer_id).map_err(|error| error.to_string())?;
        let frames = Arc::make_mut(self.frames.entry(producer).or_default());
        if frames.len() == REMEMBERED_FRAMES {
            frames.pop_front();
        }
        let position = frame.position.map_or(position, Position);
        if frames.is_empty() {
            self.by_age.insert((position, producer));
        }
        frames.push_back((frame.sequence, position));
        if self.frames.len() > REMEMBERED_PRODUCERS {
            self.forget_idlest();
        }
        Ok(())
    }

    /// Forgets the producer whose last frame is the oldest.
    fn forget_idlest(&mut self) {
        while let Some((filed_at, producer)) = self.by_age.remove_min() {
            let last_at = last_position(&self.frames[&producer]);
            if last_at == filed_at {
                self.frames.remove(&producer);
                return;
            }
            self.by_age.insert((last_at, producer));
        }
    }

    /// Forgets the frames whose results are before a position, and the producers that have no
    /// other.
    pub(super) fn forget_before(&mut self, start: Position) {
        for (id, frames) in &self.frames.clone() {
            let forgotten = frames.partition_point(|(_, at)| *at < start);
            if forgotten == frames.len() {
                self.frames.remove(id);
            } else if forgotten > 0 {
                let kept = frames.range(forgotten..).copied().collect();
                self.frames.insert(*id, Arc::new(kept));
            }
        }
        self.by_age = self
            .frames
            .iter()
            .map(|(id, frames)| (last_position(frames), *id))
            .collect();
    }

    pub(super) fn snapshot(&self) -> impl Iterator<Item = Event> {
        self.frames.iter().flat_map(|(producer, frames)| {
            frames.iter().map(|&(sequence, position)| {
                Event::FrameStored(FrameStored {
                    producer_id: producer.to_vec(),
                    sequence,
                    results: Vec::new(),
                    position: Some(position.0),
                })
            })
        })
    }
}

fn last_position(frames: &Frames) -> Position {
    frames
        .back()
        .expect("a producer with no frames is forgotten")
        .1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_producer_that_has_been_idle_longest_is_forgotten() {
        let id = |number: usize| (number as u128).to_be_bytes();
        let mut producers = Producers::default();
        // Producers 0 and 2 send again before two new ones arrive.
        let senders =
            (0..REMEMBERED_PRODUCERS).chain([0, 2, REMEMBERED_PRODUCERS, REMEMBERED_PRODUCERS + 1]);
        for (sequence, number) in (1..).zip(senders) {
            let frame = FrameStored {
                producer_id: id(number).to_vec(),
                sequence,
                ..FrameStored::default()
            };
            producers.note_frame(Position(sequence), &frame).unwrap();
        }
        let is_known = |number| {
            producers.has_passed(FrameId {
                producer: id(number),
                sequence: 1,
            })
        };
        assert_eq!(
            [0, 1, 2, 3, 4].map(is_known),
            [true, false, true, false, true]
        );
        assert_eq!(producers.by_age.len(), REMEMBERED_PRODUCERS);
    }
}
