//! Whether this broker group can leave the cluster without loss.

use mrmq_proto::v1::Standing;
use mrmq_transport::access::Principal;

use crate::core::Core;
use crate::error::{Error, Result};
use crate::spread::{describe_losses, unread_of};
use crate::state::EntryName;

impl Core {
    /// The error says what is in the way, and what to do about it.
    pub(crate) async fn check_retirement(&self, by: &Principal) -> Result<()> {
        self.require_master()?;
        self.catch_up().await;
        self.save_progress().await?;
        let name = &self.config.name;
        let state = self.store.state();
        let refuse = |why: &str| {
            Err(Error::Conflict(format!("{name} {why}, or pass --force to give up what it holds")))
        };

        let is_in_a_layout = state.catalog.topics.values().any(|topic| topic.layout.queues_on(name) > 0);
        if is_in_a_layout || state.catalog.standing_of(name) == Standing::Active {
            return refuse("still takes sends; run `mrmq cluster drain` first");
        }
        let unheard = self.unheard_groups();
        if !unheard.is_empty() {
            let unheard = unheard.join(" and ");
            return refuse(&format!(
                "has not heard from {unheard} which groups read its topics; bring {unheard} back"
            ));
        }
        let unread = unread_of(&state, self.store.reader(), &EntryName::BrokerGroup(name.clone()));
        match describe_losses(&unread, by) {
            Some(losses) => refuse(&format!("holds {losses}; let them be consumed")),
            None => Ok(()),
        }
    }
}
