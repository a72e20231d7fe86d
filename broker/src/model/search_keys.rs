//! What the store's key index holds.

use mrmq_proto::MessageView;
use mrmq_store::Logged;

use crate::model::event::{Envelope, Event};

pub(crate) fn key_hash(key: impl AsRef<[u8]>) -> u32 {
    crc32fast::hash(key.as_ref())
}

/// What the key index holds for a record.
pub(crate) fn search_keys(record: Logged<'_>, emit: &mut dyn FnMut(u32)) {
    let mut emit_keys = |message: &[u8]| {
        if let Ok(view) = MessageView::parse(message) {
            view.keys()
                .chain(view.order_key)
                .map(key_hash)
                .for_each(&mut *emit);
            emit(key_hash(view.id_bytes()));
        }
    };
    match record {
        Logged::Message { payload, .. } => Envelope::message_in(payload)
            .into_iter()
            .for_each(emit_keys),
        Logged::Event(event) => {
            let held = Event::decode(event)
                .ok()
                .and_then(|event| event.into_held()?.envelope);
            held.into_iter()
                .for_each(|envelope| emit_keys(&envelope.message));
        }
    }
}
