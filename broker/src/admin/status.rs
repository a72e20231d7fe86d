//! How the broker and its topics stand.

use mrmq_proto::names;
use mrmq_proto::v1::{BrokerStatus, QueueStatus, TopicStatus};
use mrmq_store::{FlushMode, Offset, QueueKey};

use crate::core::Core;
use crate::error::{Error, Result};
use crate::state::GroupName;

impl Core {
    pub(crate) fn status(&self) -> BrokerStatus {
        let (state, log_end) = (self.store.state(), self.store.written_end());
        BrokerStatus {
            broker: Some(self.info()),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_ms: self.started_at.elapsed().as_millis() as u64,
            sync_flush: self.config.store.flush == FlushMode::Sync,
            log_bytes: log_end - self.store.reader().segments().first().map_or(log_end, |first| first.start),
            log_end: log_end.0,
            topics: state.catalog.live_topics as u32,
            groups: state.catalog.groups.keys().filter(|name| !GroupName(name).is_unnamed_instance()).count()
                as u32,
            timers: state.timers.len() as u64,
            transactions: state.transactions.undecided.len() as u64,
            failure: self.store.failure().unwrap_or_default(),
            problem: self.shortage.cause().or_else(|| self.problem()).unwrap_or_default(),
            sync_replication: state.lineage.pairing.sync,
            alone: state.lineage.pairing.alone,
            slaves: self.slave_statuses(),
            broker_groups: state.catalog.listed_broker_groups().collect(),
            unheard_groups: if self.is_master { self.unheard_groups() } else { Vec::new() },
            set_aside: self.set_aside_status(),
            may_be_behind: !self.is_master && (self.store.is_partial() || !self.replication.is_informed()),
        }
    }

    pub(crate) async fn describe_topic(&self, name: String) -> Result<TopicStatus> {
        names::check_topic(&name)?;
        let (state, broker) = (self.store.state(), self.config.name.clone());
        self.read(move |log| {
            let (topic, id) = state.catalog.live_topic(&name).ok_or_else(|| Error::no_topic(&name))?;
            let describe = |queue| {
                let key = QueueKey { topic: id, queue };
                let end_offset = log.end_offset(key).0;
                let last =
                    end_offset.checked_sub(1).and_then(|last| log.queue(key)?.message(Offset(last)).ok());
                let (delayed, removed) =
                    (state.timers.count_for(key), queue >= topic.layout.queues_on(&broker));
                let first_stored = log.queue(key).map_or(Offset(0), |queue| queue.first_offset());
                QueueStatus {
                    queue,
                    first_offset: first_stored.max(topic.deleted_below(queue)).0,
                    end_offset,
                    last_store_time_ms: last.map(|last| last.store_time_ms),
                    delayed,
                    removed,
                }
            };
            Ok(TopicStatus {
                layout: Some(topic.layout.clone()),
                queues: (0..topic.readable_queues).map(describe).collect(),
            })
        })
        .await
    }
}
