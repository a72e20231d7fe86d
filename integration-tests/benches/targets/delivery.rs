//! Orderly and filtered groups, and delayed messages, through `mrmq bench`.

use crate::ROUNDS;
use crate::report::Report;
use crate::servers::{LONE_MASTER, Servers, figure};

pub async fn run(report: &mut Report) -> anyhow::Result<()> {
    for _ in 0..ROUNDS {
        let servers = Servers::start(&LONE_MASTER).await;
        for (name, mode) in [("concurrent", ""), ("orderly", "--orderly"), ("filtered", "--one-in 100")] {
            report.add(
                name,
                figure(&servers.bench(&format!("consume --count 500000 {mode}")).await, "msgs_per_sec"),
            );
        }
        drop(servers);

        let servers = Servers::start(&LONE_MASTER).await;
        servers.bench("produce --count 1000000 --delay 1h --keep").await;
        let firing = servers.bench("latency --rate 5000 --duration 10s --delay 2s");
        let (fired, peak_mb) = servers.with_peak_memory(firing).await;
        report.add("memory", peak_mb);
        report.add("lateness", figure(&fired, "p99_us") / 1000.0);
    }
    report.ratio("Orderly drain, against concurrent (msg/s)", "orderly", "concurrent", 0.7..);
    report.ratio(
        "Scan for a tag that 1% have, against a full drain (msg/s)",
        "filtered",
        "concurrent",
        5.0..,
    );
    report.figure("Anonymous memory with 1,000,000 delayed messages pending (MB)", "memory", ..=100.0);
    report.figure("Lateness with 5,000 more falling due a second, 99th percentile (ms)", "lateness", ..=20.0);
    Ok(())
}
