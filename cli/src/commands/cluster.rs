//! `mrmq cluster`

use anyhow::Result;
use clap::{Args, Subcommand};
use mrmq_client::Client;
use mrmq_client::admin::BrokerStatus;
use serde_json::{Value, json};

use crate::output::{Output, print_line};

/// Look at the cluster
#[derive(Args)]
#[command(after_help = "Example:\n  mrmq cluster status -n 'ns1:9876;ns2:9876'")]
pub(super) struct Cluster {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show the brokers and the name servers
    Status,
}

impl Cluster {
    pub(super) async fn run(self, mq: Client, output: Output) -> Result<()> {
        let Action::Status = self.action;
        let status = mq.admin().cluster_status().await?;
        let brokers = status.brokers.into_iter().map(|(name, status)| match status {
            Ok(status) => describe(&name, status),
            Err(error) => json!({"broker": name, "state": "down", "error": error.to_string()}),
        });
        let columns = [
            "broker",
            "state",
            "address",
            "flush",
            "log_bytes",
            "topics",
            "groups",
            "timers",
            "uptime_ms",
            "version",
            "error",
        ];
        output.table(&columns, brokers, "there are no brokers")?;
        if !output.json {
            print_line("")?;
            let nameservers = status.nameservers.into_iter().map(|(address, listed)| match listed {
                Ok(brokers) => json!({"name_server": address, "state": "up", "brokers": brokers}),
                Err(error) => json!({"name_server": address, "state": "down", "error": error.to_string()}),
            });
            output.table(&["name_server", "state", "brokers", "error"], nameservers, "")?;
        }
        Ok(())
    }
}

fn describe(name: &str, status: BrokerStatus) -> Value {
    let (info, failure) =
        (status.broker.unwrap_or_default(), Some(status.failure).filter(|failure| !failure.is_empty()));
    json!({
        "broker": name, "state": if failure.is_some() { "failed" } else { "up" }, "cluster": info.cluster, "address": info.address,
        "flush": if status.sync_flush { "sync" } else { "async" }, "log_bytes": status.log_bytes, "topics": status.topics,
        "groups": status.groups, "timers": status.timers, "transactions": status.transactions, "uptime_ms": status.uptime_ms,
        "version": status.version, "error": failure,
    })
}
