//! Checks the speed and memory targets of `docs/performance.md`, and fails if one is missed.
//!
//! `cargo bench -p mrmq-integration-tests [-- jetstream|delivery|timers|replication|apache]`
//!
//! The machine may be noisy, so both sides of a ratio are measured in turn, in every round.

mod apache;
mod jetstream;
mod replication;
mod report;
mod servers;

use std::process::ExitCode;

use jetstream::JetStream;
use report::{Report, Samples};
use servers::{LONE_MASTER, Servers, figure};

const ROUNDS: usize = 3;
const MESSAGES: u64 = 500_000;

/// As in the servers, so that no peer that runs in this program is at a disadvantage.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    if let Some(address) = std::env::args().skip_while(|argument| argument != apache::BARE_SERVER).nth(1) {
        return apache::serve_bare(&address).await.map(|()| ExitCode::SUCCESS);
    }
    let named: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_wanted = |part: &str| named.is_empty() || named.iter().any(|name| name == part);
    let mut report = Report::default();
    if is_wanted("jetstream") {
        against_jetstream(&mut report).await?;
    }
    if is_wanted("delivery") {
        delivery_modes(&mut report).await;
    }
    if is_wanted("timers") {
        timers(&mut report).await;
    }
    if is_wanted("replication") {
        replication::pairs(&mut report).await;
        replication::failover(&mut report).await?;
    }
    if is_wanted("apache") {
        apache::sends_and_polls(&mut report).await?;
    }
    report.finish()
}

async fn against_jetstream(report: &mut Report) -> anyhow::Result<()> {
    let [mut send, mut drain, mut their_send, mut their_drain, mut memory, mut one_by_one, mut latency] =
        <[Samples; 7]>::default();
    for _ in 0..ROUNDS {
        let servers = Servers::start(&LONE_MASTER).await;
        let (sent, peak_mb) =
            servers.with_peak_memory(servers.bench(&format!("produce --count {}", 2 * MESSAGES))).await;
        let (drained, later_peak_mb) =
            servers.with_peak_memory(servers.bench(&format!("consume --count {MESSAGES}"))).await;
        send.add(figure(&sent, "msgs_per_sec"));
        drain.add(figure(&drained, "msgs_per_sec"));
        memory.add(peak_mb.max(later_peak_mb));
        one_by_one.add(figure(&servers.bench("produce --in-flight 1 --duration 2s").await, "msgs_per_sec"));
        latency.add(figure(&servers.bench("latency --rate 5000 --duration 5s").await, "p99_us") / 1000.0);
        drop(servers);

        let (best_send, best_drain) = JetStream::start().await?.best_rates(MESSAGES).await?;
        their_send.add(best_send);
        their_drain.add(best_drain);
    }
    report.ratio("Acknowledged sends, against JetStream (msg/s)", &send, &their_send, 2.0);
    report.ratio("Draining a backlog, against JetStream (msg/s)", &drain, &their_drain, 3.0);
    report.at_most("Broker's peak anonymous memory in those runs (MB)", &memory, 150.0);
    report.note("One send at a time (msg/s)", &one_by_one);
    report.note("Send to handler at 5,000 msg/s, 99th percentile (ms)", &latency);
    Ok(())
}

async fn delivery_modes(report: &mut Report) {
    let mut rates = <[Samples; 3]>::default();
    for _ in 0..ROUNDS {
        let servers = Servers::start(&LONE_MASTER).await;
        for (rates, mode) in rates.iter_mut().zip(["", "--orderly", "--one-in 100"]) {
            rates.add(figure(
                &servers.bench(&format!("consume --count {MESSAGES} {mode}")).await,
                "msgs_per_sec",
            ));
        }
    }
    let [concurrent, orderly, filtered] = rates;
    report.ratio("Orderly drain, against concurrent (msg/s)", &orderly, &concurrent, 0.7);
    report.ratio("Scan for a tag that 1% have, against a full drain (msg/s)", &filtered, &concurrent, 5.0);
}

async fn timers(report: &mut Report) {
    let [mut memory, mut lateness] = <[Samples; 2]>::default();
    for _ in 0..ROUNDS {
        let servers = Servers::start(&LONE_MASTER).await;
        servers.bench("produce --count 1000000 --delay 1h --keep").await;
        let (fired, peak_mb) =
            servers.with_peak_memory(servers.bench("latency --rate 5000 --duration 10s --delay 2s")).await;
        memory.add(peak_mb);
        lateness.add(figure(&fired, "p99_us") / 1000.0);
    }
    report.at_most("Anonymous memory with 1,000,000 delayed messages pending (MB)", &memory, 100.0);
    report.at_most("Lateness with 5,000 more falling due a second, 99th percentile (ms)", &lateness, 20.0);
}
