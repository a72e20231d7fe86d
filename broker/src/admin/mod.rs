//! What operators ask of one broker.

mod dead_letters;
mod groups;
mod progress;
mod status;

pub(crate) use dead_letters::ALL_DEAD_LETTERS;
pub(crate) use progress::{ResetTo, Selection};
