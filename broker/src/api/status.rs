//! The broker's status, which any caller may have, and what holds its disk space.

use mrmq_proto::v1::BrokerStatus;
use mrmq_proto::v1::Usage;
use mrmq_store::FlushMode;
use mrmq_transport::access::Principal;

use super::Api;
use crate::error::Result;
use crate::model::state::GroupName;
use crate::replication::Side;
use crate::retention;

impl Api {
    pub(crate) fn status(&self) -> BrokerStatus {
        let state = self.parts.log.store.state();
        let log_end = self.parts.log.store.written_end();
        let (slaves, may_be_behind) = match &self.parts.replication.side {
            Side::Leader(leader) => (leader.slave_statuses(), false),
            Side::Follower(follower) => (
                Vec::new(),
                self.parts.log.store.is_partial() || !follower.is_informed(),
            ),
        };
        BrokerStatus {
            broker: Some(self.parts.peers.info()),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_ms: self.parts.started_at.elapsed().as_millis() as u64,
            sync_flush: self.parts.config.store.flush == FlushMode::Sync,
            log_bytes: log_end
                - self
                    .parts
                    .log
                    .store
                    .reader()
                    .segments()
                    .first()
                    .map_or(log_end, |first| first.start),
            log_end: log_end.0,
            topics: state.catalog.live_topics as u32,
            groups: state
                .catalog
                .groups
                .keys()
                .filter(|name| !GroupName(name).is_unnamed_instance())
                .count() as u32,
            timers: state.timers.len() as u64,
            transactions: state.transactions.undecided.len() as u64,
            failure: self.parts.log.store.failure().unwrap_or_default(),
            problem: self
                .parts
                .log
                .shortage
                .cause()
                .or_else(|| self.parts.replication.problem())
                .unwrap_or_default(),
            sync_replication: state.epoch_history.pairing.sync,
            alone: state.epoch_history.pairing.alone,
            slaves,
            broker_groups: state.catalog.listed_broker_groups().collect(),
            unheard_groups: if self.parts.log.is_master() {
                self.parts.spread.unheard_groups()
            } else {
                Vec::new()
            },
            set_aside: self
                .parts
                .set_aside
                .awaiting_resend(&self.parts.config.store.dir),
            may_be_behind,
        }
    }

    /// Lists only the topics and groups that the caller may see.
    pub(crate) async fn usage(&self, by: &Principal) -> Result<Usage> {
        retention::usage(&self.parts.log, &self.parts.config, &self.parts.clock, by).await
    }
}
