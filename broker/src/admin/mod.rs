//! What operators ask of one broker.

mod dead_letters;
mod find;
mod groups;
mod progress;
mod retirement;
mod status;
mod usage;

pub(crate) use find::{Search, Wanted};
pub(crate) use progress::{Reset, ResetTo, Selection};
