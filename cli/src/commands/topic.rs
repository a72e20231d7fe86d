//! `mrmq topic`

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use mrmq_client::Client;
use mrmq_client::admin::TopicLayout;
use serde_json::{Value, json};

use crate::output::{Output, show_time_ms};

/// Create, list, describe, update or delete topics
#[derive(Args)]
#[command(after_help = "Examples:\n  mrmq topic create orders --queues 8\n  mrmq topic describe orders")]
pub(super) struct Topic {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Create a topic on every broker group
    Create {
        topic: String,
        /// Queues on each broker group [default: 4]
        #[arg(long, value_name = "N")]
        queues: Option<u32>,
    },
    /// List the topics
    List,
    /// Show a topic's queues
    Describe { topic: String },
    /// Change a topic's number of queues, and extend it to new broker groups
    Update {
        topic: String,
        /// Queues on each broker group. One that is removed can still be read
        #[arg(long, value_name = "N")]
        queues: Option<u32>,
        /// Go ahead even if an orderly group's backlog could be reordered
        #[arg(long)]
        force: bool,
    },
    /// Delete a topic, with its messages and all progress on it
    Delete { topic: String },
}

impl Topic {
    pub(super) async fn run(self, mq: Client, output: Output) -> Result<()> {
        let admin = mq.admin();
        let show = |layout: &TopicLayout| {
            output.result(describe(layout), format!("{} has {}", layout.topic, spread(layout)))
        };
        match self.action {
            Action::Create { topic, queues } => {
                let layout = admin.create_topic(&topic, queues).await?;
                if queues.is_some_and(|queues| layout.shards.iter().any(|shard| shard.queues != queues)) {
                    bail!(
                        "{topic} already exists, with {}; change it with `mrmq topic update`",
                        spread(&layout)
                    );
                }
                show(&layout)?;
            }
            Action::List => output.table(
                &["topic", "queues", "brokers"],
                admin.list_topics().await?.iter().map(describe),
                "there are no topics",
            )?,
            Action::Describe { topic } => {
                let brokers = admin.describe_topic(&topic).await?;
                let queues = brokers
                    .iter()
                    .flat_map(|(broker, status)| status.queues.iter().map(move |queue| (broker, queue)));
                let rows = queues.map(|(broker, queue)| {
                    json!({
                        "topic": topic, "broker": broker, "queue": queue.queue, "end_offset": queue.end_offset, "delayed": queue.delayed,
                        "last_stored": show_time_ms(queue.last_store_time_ms), "removed": queue.removed,
                    })
                });
                output.table(
                    &["broker", "queue", "end_offset", "delayed", "last_stored", "removed"],
                    rows,
                    "no broker that is up holds it",
                )?;
            }
            Action::Update { topic, queues, force } => {
                show(&admin.update_topic(&topic, queues, force).await?)?
            }
            Action::Delete { topic } => {
                admin.delete_topic(&topic).await?;
                output.result(json!({"topic": topic, "deleted": true}), format!("{topic} is deleted"))?;
            }
        }
        Ok(())
    }
}

fn describe(layout: &TopicLayout) -> Value {
    let brokers: Vec<_> = layout.shards.iter().map(|shard| &shard.broker).collect();
    json!({"topic": layout.topic, "queues": layout.queue_count(), "brokers": brokers})
}

fn spread(layout: &TopicLayout) -> String {
    layout
        .shards
        .iter()
        .map(|shard| format!("{} queues on {}", shard.queues, shard.broker))
        .collect::<Vec<_>>()
        .join(", ")
}
