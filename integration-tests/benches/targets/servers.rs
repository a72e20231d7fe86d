//! Name servers and brokers as processes of their own, with default settings and fresh data.

use std::time::Duration;

use mrmq_integration_tests::{Deployment, mrmq};
use serde_json::Value;
use tempfile::TempDir;

pub const LONE_MASTER: [(&str, &str); 1] = [("a0", "async-master")];

pub struct Servers {
    pub cluster: Deployment,
    first_broker: u32,
}

/// Under `target`, because the usual temporary directory may be in memory, where a flush costs nothing.
pub fn data_dir() -> TempDir {
    // What the last run left for the disk to do must not be charged to the next.
    rustix::fs::sync();
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn figure(report: &Value, name: &str) -> f64 {
    report[name].as_f64().unwrap()
}

impl Servers {
    pub async fn start(brokers: &[(&str, &str)]) -> Self {
        let mut cluster = Deployment::start_in(data_dir(), brokers, &[]).await;
        Self { first_broker: cluster.server("a0").process().id(), cluster }
    }

    /// Runs `mrmq bench`, and returns its report.
    pub async fn bench(&self, arguments: &str) -> Value {
        let mut command = mrmq(&self.cluster.nameservers, &["bench", "--json"]);
        command.args(arguments.split_whitespace());
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        eprint!("{}", String::from_utf8_lossy(&output.stdout));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Also returns the most anonymous memory, in MB, that the broker was seen to have meanwhile. Linux only.
    pub async fn with_peak_memory<T>(&self, work: impl Future<Output = T>) -> (T, f64) {
        let (mut work, mut peak_mb) = (std::pin::pin!(work), 0.0);
        loop {
            let status = std::fs::read_to_string(format!("/proc/{}/status", self.first_broker)).unwrap();
            let kib = status.lines().find_map(|line| {
                line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok()
            });
            peak_mb = (kib.unwrap() * 1024.0 / 1e6).max(peak_mb);
            if let Ok(output) = tokio::time::timeout(Duration::from_millis(50), &mut work).await {
                return (output, peak_mb);
            }
        }
    }
}
