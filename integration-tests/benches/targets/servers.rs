//! A name server and a broker as processes of their own, with default settings and fresh data.

use std::time::Duration;

use mrmq_integration_tests::{Process, mrmq, steady_address};
use serde_json::Value;
use tempfile::TempDir;

pub struct Servers {
    address: String,
    broker: Process,
    _nameserver: Process,
    _data: TempDir,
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
    pub async fn start(broker_arguments: &[&str]) -> Self {
        let (address, data) = (steady_address(), data_dir());
        let nameserver = Process::serve(&mut mrmq("", &["nameserver", "--listen", &address])).await;
        let mut broker = mrmq(&address, &["broker", "--listen", "127.0.0.1:0", "--data-dir"]);
        Self {
            broker: Process::serve(broker.arg(data.path()).args(broker_arguments)).await,
            address,
            _nameserver: nameserver,
            _data: data,
        }
    }

    /// Runs `mrmq bench`, and returns its report.
    pub async fn bench(&self, arguments: &str) -> Value {
        let mut command = mrmq(&self.address, &["bench", "--json"]);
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
            let status = std::fs::read_to_string(format!("/proc/{}/status", self.broker.id())).unwrap();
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
