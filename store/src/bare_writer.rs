//! For tests: a writer with no threads and no state, through which anything can be put in a log.

use std::sync::Arc;

use crate::error::Result;
use crate::format::Logged;
use crate::ids::Position;
use crate::index::indexer::Indexer;
use crate::options::Options;
use crate::recovery::recover;
use crate::snapshot::replay::StateMachine;
use crate::write::confirm::Confirmer;
use crate::write::writer::Writer;

#[derive(Clone, Default)]
pub(crate) struct Stateless;

impl StateMachine for Stateless {
    fn apply(&mut self, _: Position, _: &[u8], _: &mut Indexer) -> Result<(), String> {
        Ok(())
    }

    fn snapshot(&self, _: &mut dyn FnMut(&[u8])) {}

    fn keys(_: Logged<'_>, _: &mut dyn FnMut(u32)) {}
}

pub(crate) fn open(dir: &tempfile::TempDir) -> Result<Writer<Stateless>> {
    let options = Options {
        segment_bytes: 64 << 10,
        ..Options::new(dir.path())
    };
    let (tail, derived) = recover(&options)?;
    let confirmer = Confirmer::new(options.flush, tail.end, Stateless, Box::new(|_, _| ()));
    Ok(Writer::new(options, tail, derived, Arc::new(confirmer)))
}
