//! Deriving state from units: the one way, for a unit just written and for one found at start-up.

use crate::format::{Contents, UnitHeader};
use crate::{Error, Indexer, Position, Result};

/// State that is derived from the log's events and from nothing else.
///
/// It is cloned after every batch and for every checkpoint, so a clone must be cheap.
pub trait Machine: Clone + Default + Send + Sync + 'static {
    /// Applies the event at `position`. An error means that the event is not understood, and stops
    /// the store.
    fn apply(&mut self, position: Position, event: &[u8], queues: &mut Indexer) -> Result<(), String>;

    /// Emits events that turn the default state into this one. They are applied at position 0.
    fn snapshot(&self, emit: &mut dyn FnMut(&[u8]));
}

/// Everything that can be rebuilt from the log.
pub(crate) struct Derived<M> {
    pub state: M,
    pub indexer: Indexer,
    /// Where the last unit applied begins.
    pub last_unit: Option<Position>,
}

impl<M: Machine> Derived<M> {
    pub(crate) fn new(indexer: Indexer) -> Self {
        Self { state: M::default(), indexer, last_unit: None }
    }

    /// Applies the intact unit that starts `bytes`.
    pub(crate) fn apply(&mut self, header: UnitHeader, position: Position, bytes: &[u8]) -> Result<()> {
        for record in header.records(position, bytes) {
            let unknown = |cause| Error::UnknownRecord { position: record.position, cause };
            match record.contents().ok_or_else(|| unknown("its kind is unknown".into()))? {
                Contents::Message(slot, _) => self.indexer.index(slot, record.position)?,
                Contents::Event(event) => {
                    self.state.apply(record.position, event, &mut self.indexer).map_err(unknown)?
                }
            }
        }
        self.last_unit = Some(position);
        Ok(())
    }
}
