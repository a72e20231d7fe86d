//! `mrmq store`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use mrmq_broker::DumpedRecord;
use mrmq_client::Received;
use mrmq_store::Findings;
use serde_json::json;

use super::resend::Resend;
use super::serve::default_data_dir;
use crate::output::{Output, note, with_message};

/// Check, read or repair a stopped broker's data, or resend what a broker set aside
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
        /// A set-aside file or folder. Its broker may be running
        #[arg(long, value_name = "F")]
        file: Option<PathBuf>,
    },
    /// Say what cutting the CommitLog at its first damage would drop; with --yes, copy that aside and cut it
    Repair {
        #[arg(long)]
        yes: bool,
    },
    Resend(Resend),
}

impl Store {
    pub(super) async fn run(self) -> Result<()> {
        let dir = self.data_dir.unwrap_or_else(|| default_data_dir("store"));
        let output = Output::new(self.json);
        let (is_repair, yes) = match self.action {
            Action::Dump { file } => return dump(&file.unwrap_or(dir), output),
            Action::Resend(resend) => return resend.run(output).await,
            Action::Verify => (false, false),
            Action::Repair { yes } => (true, yes),
        };
        let findings = mrmq_store::verify(&dir)?;
        let Findings {
            intact_end,
            intact_messages,
            dropped_messages,
            affected,
            ..
        } = &findings;
        let mut report = json!({
            "intact_end": intact_end.0,
            "intact_messages": intact_messages,
            "damaged": findings.damage.is_some(),
            "dropped_messages": dropped_messages,
            "affected": affected.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
            "set_aside": null,
        });
        let Some(damage) = &findings.damage else {
            return Ok(output.result(
                report,
                format!("the CommitLog is intact, with {intact_messages} messages"),
            )?);
        };
        let kept = match intact_end.0 {
            0 => "a repair keeps nothing, not even topics, groups and progress, so prefer a slave's copy or a backup. It".into(),
            _ => format!("a repair keeps {intact_messages} messages, and"),
        };
        let cost = format!(
            "{kept} drops all from position {intact_end} on: {} files, with {dropped_messages} messages that can still be read",
            affected.len()
        );
        if !yes {
            output.result(report, cost)?;
            bail!(if is_repair {
                "nothing has been changed; pass --yes to go ahead".into()
            } else {
                damage.to_string()
            });
        }
        note(cost);
        let copies = mrmq_broker::repair(&dir)?.set_aside.unwrap_or_default();
        report["set_aside"] = json!(copies.to_string_lossy());
        Ok(output.result(
            report,
            format!(
                "it is repaired; `mrmq store dump --file {0}` shows the files as they were, and \
                 `mrmq store resend {0}` sends the messages that were dropped",
                copies.display()
            ),
        )?)
    }
}

fn dump(path: &Path, output: Output) -> Result<()> {
    let mut rows = output.rows(&[
        "position", "kind", "topic", "queue", "offset", "id", "tag", "body",
    ]);
    mrmq_broker::dump(
        path,
        |DumpedRecord {
             position,
             kind,
             topic,
             queue,
             offset,
             message,
         }| {
            let message = Received::decode(message).map_err(std::io::Error::other)?;
            let object = json!({"position": position, "kind": kind, "id": message.id(), "topic": topic, "queue": queue, "offset": offset});
            rows.add(&with_message(object, &message))
        },
    )?;
    Ok(rows.finish("there are no messages")?)
}
