//! Copying one store's log to another, byte for byte.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::format::{Contents, SEGMENT_HEADER_BYTES, UnitHeader};
use crate::tail::SEGMENT_GRAIN_BYTES;
use crate::watermark::Watermark;
use crate::{Error, Machine, Position, Reader, Result, Writer};

/// No setting makes a segment larger.
pub(crate) const MAX_SEGMENT_BYTES: u64 = 4 << 30;

/// Whole units of one segment.
#[derive(Clone, Debug, Default)]
pub struct Piece {
    pub start: Position,
    pub bytes: Bytes,
    /// If the last unit is the segment's seal: the size of the next segment.
    pub next_segment_bytes: Option<u64>,
}

impl Reader {
    /// The units from `start` on, up to `end` and to about `max_bytes`, and where the next piece starts.
    /// `end` must have been written.
    pub fn piece(&self, start: Position, end: Position, max_bytes: usize) -> Result<(Piece, Position)> {
        let segment = self.log.segment_at(start);
        if start < segment.file.header.base {
            return Err(Error::Trimmed);
        }
        let (filled, from) = (segment.map.filled(), (start - segment.file.header.base) as usize);
        let (mut len, mut next, mut next_segment_bytes) = (0, start, None);
        while next < end && len < max_bytes && next_segment_bytes.is_none() {
            let rest = filled.get(from + len..).unwrap_or(&[]);
            let header = UnitHeader::decode(self.log.salt, next, rest)
                .filter(|header| header.unit_bytes() <= rest.len());
            let header =
                header.ok_or_else(|| segment.file.damage(next, "a unit's header fails its checksum"))?;
            (len, next) = (len + header.unit_bytes(), next + header.unit_bytes() as u64);
            if header.is_seal {
                let following = self.log.segment_at(segment.file.header.end()).file.header;
                (next, next_segment_bytes) = (following.first_unit(), Some(following.len_bytes));
            }
        }
        let bytes = if len == 0 { Bytes::new() } else { filled.slice(from..from + len) };
        Ok((Piece { start, bytes, next_segment_bytes }, next))
    }

    /// The log's start is gone, and it has yet to reach the trim that accounts for that, so there is no state.
    pub fn is_headless(&self) -> bool {
        self.log.head().start < self.log.segment_at(Position(0)).file.header.base
    }
}

/// Where the first unit of a segment begins.
pub fn first_unit(base: Position) -> Position {
    base + SEGMENT_HEADER_BYTES as u64
}

pub(crate) fn check_segment_bytes(bytes: u64) -> Result<u64> {
    let is_possible = (1..=MAX_SEGMENT_BYTES).contains(&bytes) && bytes.is_multiple_of(SEGMENT_GRAIN_BYTES);
    if is_possible { Ok(bytes) } else { Err(Error::BadCopy("a segment's size is impossible")) }
}

impl<M: Machine> Writer<M> {
    /// Appends and applies a piece of a log of which this one is a prefix. All of it is checked first.
    pub fn append_copy(&mut self, piece: &Piece) -> Result<()> {
        let outcome = self.append_piece(piece);
        if outcome.as_ref().is_err_and(Error::is_disk_full) {
            crate::superseded::discard(&self.options);
        }
        outcome
    }

    fn append_piece(&mut self, piece: &Piece) -> Result<()> {
        if piece.start != self.tail.end || piece.bytes.len() as u64 > self.tail.segment_end() - self.tail.end
        {
            return Err(Error::BadCopy("it does not go on from the end of this log"));
        }
        let (mut units, mut offsets, mut at, mut is_sealed) = (Vec::new(), BTreeMap::new(), 0, false);
        while let Some(rest) = piece.bytes.get(at..).filter(|rest| !rest.is_empty() && !is_sealed) {
            let position = piece.start + at as u64;
            let header = UnitHeader::decode_whole(self.tail.log.salt, position, rest)
                .ok_or(Error::BadCopy("a unit fails its checksum"))?;
            for record in header.records(position, rest) {
                let Some(contents) = record.contents() else { continue };
                if !contents.is_within(record.position) {
                    return Err(Error::BadCopy("a record points beyond the log"));
                }
                if let Contents::Message(slot, _) = contents {
                    offsets.entry(slot.queue).or_insert(slot.offset..slot.offset).end = slot.offset + 1;
                }
            }
            units.extend((!header.is_seal).then_some((header, position, rest)));
            (at, is_sealed) = (at + header.unit_bytes(), header.is_seal);
        }
        if at != piece.bytes.len() || is_sealed != piece.next_segment_bytes.is_some() {
            return Err(Error::BadCopy("its seal is out of place"));
        }
        if offsets.values().any(|offsets| offsets.end - offsets.start > at as u64) {
            return Err(Error::BadCopy("it skips some of a queue's offsets"));
        }

        if self.tail.log.watermark.get().is_none() {
            let watermark =
                Watermark::create(&*self.options.disk, &self.options.dir, self.confirmer.flushed())?;
            self.tail.log.watermark.get_or_init(|| watermark);
        }
        offsets.into_iter().try_for_each(|(queue, offsets)| self.derived.indexer.reserve(queue, offsets))?;
        let next = piece
            .next_segment_bytes
            .map(|bytes| self.tail.make_next(check_segment_bytes(bytes)?, false))
            .transpose()?;
        let applied = units
            .into_iter()
            .try_for_each(|(header, position, bytes)| self.derived.apply(header, position, bytes));
        applied
            .and_then(|()| self.tail.append(&piece.bytes))
            .inspect_err(|error| self.confirmer.fail(error))?;
        next.into_iter().for_each(|next| self.tail.move_to(next));
        Ok(())
    }
}
