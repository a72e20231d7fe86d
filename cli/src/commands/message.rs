//! `mrmq message`

use anyhow::Result;
use clap::{Args, Subcommand};
use mrmq_client::Client;
use serde_json::json;

use crate::output::Output;

/// Act on single messages
#[derive(Args)]
#[command(after_help = "Example:\n  mrmq message cancel broker-a:1767225600000:4096")]
pub(super) struct Message {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Withdraw a delayed message
    Cancel {
        /// As `mrmq send` printed it
        handle: String,
    },
}

impl Message {
    pub(super) async fn run(self, mq: Client, output: Output) -> Result<()> {
        let Action::Cancel { handle } = self.action;
        mq.producer().build()?.cancel_delayed(handle.trim()).await?;
        Ok(output.result(json!({"handle": handle, "cancelled": true}), "it is cancelled")?)
    }
}
