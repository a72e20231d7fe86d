//! Reading `broker.conf`, and RocketMQ's keys that mean nothing here.

use std::collections::HashMap;
use std::path::Path;

use encoding_rs::UTF_8;
use java_properties::{LineContent, PropertiesIter};
use mrmq_proto::Invalid;
use mrmq_transport::server::read_text_file;

use super::Config;

/// A key that can ask for something which this broker does not do: the one value that does not, and the reason.
const GUARANTEES: [(&str, &str, &str); 8] = [
    (
        "aclEnable",
        "false",
        "access control is turned on by accessFile",
    ),
    (
        "useTLS",
        "false",
        "a broker reaches other servers over TLS if it has a tlsCaFile",
    ),
    (
        "enableDLegerCommitLog",
        "false",
        "there is no automatic failover; use a master and a slave, and `mrmq cluster promote`",
    ),
    (
        "brokerPermission",
        "6",
        "make a broker group read-only with `mrmq cluster drain`",
    ),
    (
        "rejectTransactionMessage",
        "false",
        "transactions are always taken",
    ),
    (
        "startAcceptSendRequestTimeStamp",
        "0",
        "sends are taken from the start",
    ),
    ("enableLmq", "false", "there are no light message queues"),
    ("enableMultiDispatch", "false", "a message enters one queue"),
];

/// The rest of RocketMQ 4.9's broker, store and network settings.
const IGNORED: &str = include_str!("ignored-keys.txt");

pub(super) fn foreign_keys() -> impl Iterator<Item = &'static str> {
    IGNORED
        .split_whitespace()
        .chain(GUARANTEES.iter().map(|(key, ..)| *key))
}

/// Whether `key` is RocketMQ's and can be ignored with this value. `None` if it is not RocketMQ's.
pub(super) fn check_foreign(key: &str, value: &str) -> Option<Result<(), Invalid>> {
    match GUARANTEES.iter().find(|(known, ..)| *known == key) {
        Some((_, harmless, why)) if !value.eq_ignore_ascii_case(harmless) => Some(Err(Invalid(
            format!("{why}; use {harmless}, or leave it out"),
        ))),
        _ => foreign_keys().any(|known| known == key).then_some(Ok(())),
    }
}

impl Config {
    /// Applies a file of Java properties. Of two lines with one key, the later counts.
    pub fn load(&mut self, path: &Path) -> Result<(), Invalid> {
        let shown = path.display();
        let text = read_text_file(path)?;
        // The parser would look for escapes in comments, and a comment may hold anything.
        let lines = text
            .lines()
            .flat_map(|line| line.split('\r'))
            .map(|line| line.trim());
        let text = lines
            .map(|line| {
                if line.starts_with(['#', '!']) {
                    ""
                } else {
                    line
                }
            })
            .collect::<Vec<_>>()
            .join("\n");

        let mut seen = HashMap::new();
        for line in PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8) {
            let line = line.map_err(|error| Invalid(format!("{shown}: {error}")))?;
            let (number, LineContent::KVPair(key, value)) =
                (line.line_number(), line.consume_content())
            else {
                continue;
            };
            let is_stray = |c: char| c.is_whitespace() || matches!(c, '=' | ';' | ',');
            let (key, value) = (key.trim_matches(is_stray), value.trim_matches(is_stray));
            if key.is_empty() && value.is_empty() {
                continue;
            }
            if let Some(earlier) = seen.insert(key.to_owned(), number) {
                tracing::warn!(
                    "{shown}: {key} is on lines {earlier} and {number}, and the later one counts"
                );
            }
            self.set(key, value)
                .map_err(|error| Invalid(format!("{shown}, line {number}: {error}")))?;
        }
        Ok(())
    }
}
