//! What the targets that open a store share. They build their input from the records of the frozen store, and give it
//! the right checksums, or a fuzzer would never get as far as a parser.

pub mod frozen;
pub mod input;
pub mod log;
pub mod store;
