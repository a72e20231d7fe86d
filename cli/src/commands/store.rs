//! `mrmq store`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use mrmq_broker::DumpedRecord;
use mrmq_client::Received;
use serde_json::json;

use super::serve::default_data_dir;
use crate::output::{Output, with_message};

/// Check, read or repair a stopped broker's data
#[derive(Args)]
#[command(after_help = "Example:\n  mrmq store verify --data-dir /var/lib/mrmq")]
pub(super) struct Store {
    #[command(subcommand)]
    action: Action,
    /// The broker's data directory [default: ~/.mrmq/store]
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Check every record of the CommitLog, and change nothing
    Verify,
    /// List the messages in the CommitLog, or in a tail that was set aside
    Dump {
        /// A set-aside file. Its broker may be running
        #[arg(long, value_name = "F")]
        file: Option<PathBuf>,
    },
    /// Cut the CommitLog at its first damage. What is cut off is copied aside, and no longer served
    Repair,
}

impl Store {
    pub(super) fn run(self) -> Result<()> {
        let (dir, output) =
            (self.data_dir.unwrap_or_else(|| default_data_dir("store")), Output { json: self.json });
        let findings = match self.action {
            Action::Verify => mrmq_store::verify(&dir)?,
            Action::Dump { file } => return dump(&file.unwrap_or(dir), output),
            Action::Repair => mrmq_store::repair(&dir)?,
        };
        let (end, set_aside) = (findings.intact_end, findings.set_aside.map(|dir| dir.display().to_string()));
        let sentence = match &set_aside {
            Some(copies) => {
                format!("the CommitLog now ends at position {end}; the files as they were are in {copies}")
            }
            None => format!("the CommitLog is intact up to position {end}"),
        };
        output.result(
            json!({"intact_end": end.0, "damaged": findings.damage.is_some(), "set_aside": set_aside}),
            sentence,
        )?;
        match findings.damage.filter(|_| set_aside.is_none()) {
            Some(damage) => bail!(damage),
            None => Ok(()),
        }
    }
}

fn dump(path: &Path, output: Output) -> Result<()> {
    let mut rows = output.rows(&["position", "kind", "topic", "queue", "offset", "id", "tag", "body"]);
    mrmq_broker::dump(path, |DumpedRecord { position, kind, topic, queue, offset, message }| {
        let message = Received::decode(message).map_err(std::io::Error::other)?;
        let object = json!({"position": position, "kind": kind, "id": message.id(), "topic": topic, "queue": queue, "offset": offset});
        rows.add(&with_message(object, &message))
    })?;
    Ok(rows.finish("there are no messages")?)
}
