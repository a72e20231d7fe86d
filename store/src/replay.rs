//! Deriving state from units: the one way, for a unit just written and for one found at start-up.

use std::sync::Arc;

use crate::commitlog::SharedHead;
use crate::format::{Contents, UnitHeader};
use crate::image::{Image, Item};
use crate::{Error, Indexer, Logged, Position, Result};

/// State that is derived from the log's events and from nothing else.
///
/// It is cloned after every batch and for every checkpoint, so a clone must be cheap.
pub trait Machine: Clone + Default + Send + Sync + 'static {
    /// Applies the event at `position`. An error means that the event is not understood, and stops
    /// the store.
    fn apply(&mut self, position: Position, event: &[u8], queues: &mut Indexer) -> Result<(), String>;

    /// Emits events that turn the default state into this one. They are applied at position 0.
    fn snapshot(&self, emit: &mut dyn FnMut(&[u8]));

    /// Emits the hashes under which [`Reader::find`](crate::Reader::find) is to find a record. It may be damaged.
    fn keys(record: Logged<'_>, emit: &mut dyn FnMut(u32));
}

/// Everything that can be rebuilt from the log.
pub(crate) struct Derived<M> {
    pub state: M,
    pub indexer: Indexer,
    /// Where the last unit applied begins.
    pub last_unit: Option<Position>,
    pub head: SharedHead,
    /// The base of the first segment that there was at start-up.
    first_base: Position,
    /// The trim whose units are being applied.
    incoming: Option<Image<M>>,
}

impl<M: Machine> Derived<M> {
    pub(crate) fn new(indexer: Indexer, first_base: Position) -> Self {
        Self {
            state: M::default(),
            indexer,
            last_unit: None,
            head: Arc::default(),
            first_base,
            incoming: None,
        }
    }

    /// The log's beginning is gone, and the trim that accounts for that has yet to come. Until then, events mean
    /// nothing and there is no state.
    pub(crate) fn is_headless(&self) -> bool {
        self.head.read().start < self.first_base
    }

    /// `None` while there is nothing whole to take one of.
    pub(crate) fn image(&self) -> Option<Image<M>> {
        (!self.is_headless() && self.incoming.is_none()).then(|| Image {
            head: Arc::clone(&self.head.read()),
            last_store_time_ms: self.indexer.last_store_time_ms,
            queues: self.indexer.images(),
            state: self.state.clone(),
        })
    }

    /// Applies the intact unit that starts `bytes`.
    pub(crate) fn apply(&mut self, header: UnitHeader, position: Position, bytes: &[u8]) -> Result<()> {
        for record in header.records(position, bytes) {
            let unknown = |cause| Error::UnknownRecord { position: record.position, cause };
            let contents = record.contents().ok_or_else(|| unknown("its kind is unknown".into()))?;
            if !contents.is_within(record.position) {
                return Err(unknown("it points beyond the log".into()));
            }
            match contents {
                Contents::Message(slot, _) => self.indexer.index(slot, record)?,
                Contents::Event(event) => {
                    // Nothing comes between a trim's units, unless it was cut short.
                    self.incoming = None;
                    if !self.is_headless() {
                        self.state.apply(record.position, event, &mut self.indexer).map_err(unknown)?;
                    }
                }
                Contents::Moved(_) => {}
                Contents::Trim(item) => self.apply_trim(item).map_err(unknown)?,
            }
        }
        self.last_unit = Some(position);
        Ok(())
    }

    fn apply_trim(&mut self, item: &[u8]) -> Result<(), String> {
        let (item, is_headless) =
            (Item::decode(item).map_err(|error| error.to_string())?, self.is_headless());
        let image = self.incoming.get_or_insert_default();
        match item {
            Item::Event(event) if is_headless => image.state.apply(Position(0), event, &mut self.indexer)?,
            Item::End => self.incoming.take().into_iter().for_each(|image| self.install(image)),
            item => image.add(item),
        }
        Ok(())
    }

    fn install(&mut self, Image { head, last_store_time_ms, queues, state }: Image<M>) {
        // It is an older trim, and counts on records that a later one has removed.
        if head.start < self.first_base {
            return;
        }
        if self.is_headless() {
            self.state = state;
            self.indexer.last_store_time_ms = last_store_time_ms;
            self.indexer.remove_queues(|key| queues.binary_search_by_key(&key, |queue| queue.key).is_err());
        }
        *self.head.write() = head;
        queues.into_iter().for_each(|queue| self.indexer.trim(queue));
    }
}
