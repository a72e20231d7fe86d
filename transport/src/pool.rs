//! One shared connection to each peer.

use std::collections::HashMap;
use std::sync::Arc;

use mrmq_proto::Invalid;
use mrmq_proto::limits::MAX_BROKERS;
use parking_lot::Mutex;

use crate::{Connection, Dialer};

/// There is room for every broker that a name server can list.
const MAX_CONNECTIONS: usize = MAX_BROKERS;

/// Keeps one [`Connection`] for each address. Clones share the connections.
///
/// A full pool forgets the connection that was asked for longest ago. Forgetting a connection breaks no call:
/// the connection closes when its last user drops it.
#[derive(Clone)]
pub struct Pool {
    dialer: Dialer,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    by_address: HashMap<String, Entry>,
    /// Counts the calls of [`Pool::connection`], and so orders the entries by their last use.
    uses: u64,
}

struct Entry {
    connection: Connection,
    last_use: u64,
}

impl Pool {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            cache: Arc::default(),
        }
    }

    /// The shared connection to `address`, which dials on its first call and again after it breaks. This must
    /// be called inside a Tokio runtime.
    pub fn connection(&self, address: &str) -> Result<Connection, Invalid> {
        let mut cache = self.cache.lock();
        cache.uses += 1;
        let last_use = cache.uses;
        if let Some(entry) = cache.by_address.get_mut(address) {
            entry.last_use = last_use;
            return Ok(entry.connection.clone());
        }
        let connection = self.dialer.connect(address)?;
        if cache.by_address.len() >= MAX_CONNECTIONS {
            cache.forget_least_recently_used();
        }
        cache.by_address.insert(
            address.to_owned(),
            Entry {
                connection: connection.clone(),
                last_use,
            },
        );
        Ok(connection)
    }

    /// Makes connections that are not shared. A stream that lasts should have one, since a server allows only
    /// so many streams on a connection.
    pub fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    /// Forgets the connections to the addresses that are no longer wanted.
    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        self.cache
            .lock()
            .by_address
            .retain(|address, _| is_wanted(address));
    }
}

impl Cache {
    fn forget_least_recently_used(&mut self) {
        let oldest_use = self.by_address.values().map(|entry| entry.last_use).min();
        self.by_address
            .retain(|_, entry| Some(entry.last_use) != oldest_use);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No call is made, so none of these addresses is dialled.
    #[tokio::test]
    async fn a_full_pool_forgets_the_connection_that_was_used_longest_ago() {
        let address = |port: usize| format!("127.0.0.1:{port}");
        let pool = Pool::new(Dialer::default());
        let has = |port| pool.cache.lock().by_address.contains_key(&address(port));
        for port in 1..=MAX_CONNECTIONS {
            pool.clone().connection(&address(port)).unwrap();
        }
        pool.connection(&address(1)).unwrap();
        assert!(pool.connection("no port").is_err());
        assert!(has(2));

        pool.connection(&address(MAX_CONNECTIONS + 1)).unwrap();
        assert_eq!(pool.cache.lock().by_address.len(), MAX_CONNECTIONS);
        assert!(has(1) && !has(2));

        pool.retain(|kept| kept == address(3));
        assert!(has(3) && !has(1));
    }
}
