//! The ways in which a fuzzer makes up bytes.

use arbitrary::Arbitrary;

#[derive(Arbitrary, Debug)]
pub enum Edit {
    Set {
        at: u16,
        byte: u8,
    },
    /// The largest numbers are the likeliest to overflow, and a byte at a time seldom gets there.
    Saturate {
        at: u16,
    },
    /// Puts a number in place of a byte, as protobuf encodes it.
    Varint {
        at: u16,
        number: u64,
    },
    Truncate {
        at: u16,
    },
}

pub fn edit(bytes: &mut Vec<u8>, edits: &[Edit]) {
    for edit in edits {
        let (Edit::Set { at, .. }
        | Edit::Saturate { at }
        | Edit::Varint { at, .. }
        | Edit::Truncate { at }) = edit;
        let Some(at) = usize::from(*at).checked_rem(bytes.len()) else {
            return;
        };
        match edit {
            Edit::Set { byte, .. } => bytes[at] = *byte,
            Edit::Saturate { .. } => bytes[at..]
                .iter_mut()
                .take(8)
                .for_each(|byte| *byte = u8::MAX),
            Edit::Varint { number, .. } => {
                let groups = (0..9).map(|group| (number >> (7 * group)) as u8 | 0x80);
                bytes.splice(at..=at, groups.chain([(number >> 63) as u8]));
            }
            Edit::Truncate { .. } => bytes.truncate(at),
        }
    }
}

/// Some records, or some items of a checkpoint.
#[derive(Arbitrary, Debug)]
pub enum Parts {
    Raw(Vec<u8>),
    Edited {
        index: u8,
        edits: Vec<Edit>,
    },
    /// Neighbours, which make sense together.
    Run {
        start: u8,
        len: u8,
    },
}

impl Parts {
    pub fn resolve(&self, frozen: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let from = |index: &u8| &frozen[usize::from(*index) % frozen.len()..];
        match self {
            Self::Raw(bytes) => vec![bytes.clone()],
            Self::Edited { index, edits } => {
                let mut bytes = from(index)[0].clone();
                edit(&mut bytes, edits);
                vec![bytes]
            }
            Self::Run { start, len } => from(start)
                .iter()
                .take(usize::from(*len))
                .cloned()
                .collect(),
        }
    }
}
