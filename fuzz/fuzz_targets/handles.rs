//! What a client hands back: a lease's receipt, and the handle of a delayed or half message.
#![no_main]

use mrmq_broker::fuzzing::reencode_receipt;
use mrmq_proto::Handle;

const RECEIPT_BYTES: usize = 33;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // A receipt ends with a flag.
    let expected = bytes
        .first_chunk::<RECEIPT_BYTES>()
        .map(|[fields @ .., flag]| [fields, &[*flag.min(&1)][..]].concat());
    assert_eq!(reencode_receipt(bytes), expected);

    if let Ok(handle) = String::from_utf8_lossy(bytes).parse::<Handle>() {
        assert_eq!(handle.to_string().parse(), Ok(handle));
    }
});
