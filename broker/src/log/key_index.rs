//! Keeping the store's key index up with the log.

use std::sync::Arc;
use std::time::Duration;

use super::Log;

impl Log {
    pub(crate) async fn run_key_indexing(self: Arc<Self>) {
        let mut was_failing = false;
        while self.store.failure().is_none() {
            let outcome = self.read(|log| Ok(log.index_keys()?)).await;
            if let Err(error) = &outcome
                && !was_failing
            {
                tracing::warn!("keys are not being indexed: {error}");
            }
            was_failing = outcome.is_err();
            if !matches!(outcome, Ok(true)) {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
