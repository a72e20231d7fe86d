//! What the store's key index holds, and keeping it up with the log.

use std::sync::Arc;
use std::time::Duration;

use mrmq_proto::MessageView;
use mrmq_store::Logged;

use crate::core::Core;
use crate::event::{Envelope, Event};

pub(crate) fn key_hash(key: impl AsRef<[u8]>) -> u32 {
    crc32fast::hash(key.as_ref())
}

/// What the key index holds for a record.
pub(crate) fn search_keys(record: Logged<'_>, emit: &mut dyn FnMut(u32)) {
    let mut emit_keys = |message: &[u8]| {
        if let Ok(view) = MessageView::parse(message) {
            view.keys().chain(view.order_key).map(key_hash).for_each(&mut *emit);
            emit(key_hash(view.id_bytes()));
        }
    };
    match record {
        Logged::Message { payload, .. } => Envelope::message_in(payload).into_iter().for_each(emit_keys),
        Logged::Event(event) => {
            let held = Event::decode(event).ok().and_then(|event| event.into_held()?.envelope);
            held.into_iter().for_each(|envelope| emit_keys(&envelope.message));
        }
    }
}

impl Core {
    pub(crate) async fn run_key_indexing(self: Arc<Self>) {
        let mut was_failing = false;
        while self.store.failure().is_none() {
            let outcome = self.read(|log| Ok(log.index_keys()?)).await;
            if let (Err(error), false) = (&outcome, was_failing) {
                tracing::warn!("keys are not being indexed: {error}");
            }
            was_failing = outcome.is_err();
            if !matches!(outcome, Ok(true)) {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
