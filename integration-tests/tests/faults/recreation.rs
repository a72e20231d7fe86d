//! Deleting a topic and creating it again, while one broker group is away and the producers go on sending.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use futures_util::future::join_all;
use mrmq_client::ErrorKind;
use mrmq_client::admin::{Retention, Safety};
use mrmq_integration_tests::Flow;
use tokio::time::sleep;

use crate::cluster::{Broker, Cluster};
use crate::history::{Deletion, Time, now};
use crate::plan::Fault;
use crate::run::{OPERATION_TIMEOUT, insist, within};
use crate::workload::{QUEUES, RECREATED_TOPIC, Sort};

/// Longer than any run, since the topic has no group to hold its messages.
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// Under `ASYNC_FLUSH`, the new topic must be on disk before the round's next fault.
const FLUSHED_WITHIN: Duration = Duration::from_secs(1);

/// How a broker group comes to miss the deletion.
#[derive(Clone, Copy)]
enum Absence {
    /// It is killed, and returns to the others.
    Killed,
    /// It is killed, and returns while the others are down in turn. So it takes sends for the old topic.
    KilledAndBackFirst,
    /// Only clients can reach it, so it takes sends all through the deletion.
    CutOff,
}

pub async fn keep_messages(cluster: &Cluster) -> Result<()> {
    let retention = Retention {
        keep_ms: Some(KEPT_FOR.as_millis() as u64),
        max_age_ms: None,
    };
    insist(async || {
        cluster
            .mq
            .admin()
            .set_retention(RECREATED_TOPIC, retention)
            .await
    })
    .await?;
    Ok(())
}

/// Returns the time within which the deletion took effect. A producer's send may be what creates the topic.
async fn delete_and_create(cluster: &Cluster) -> Result<Range<Time>> {
    let admin = cluster.mq.admin();
    let start = now();
    let delete = async || match admin
        .delete_topic_with(RECREATED_TOPIC, Safety::Forced)
        .await
    {
        // An earlier attempt has succeeded after all.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    };
    insist(delete).await.context("the topic was not deleted")?;
    let call = start..now();
    insist(async || admin.create_topic(RECREATED_TOPIC, Some(QUEUES)).await)
        .await
        .context("the topic was not created again")?;
    keep_messages(cluster).await?;
    Ok(call)
}

fn kill_all(brokers: &[&Broker]) {
    for broker in brokers {
        broker.child.kill();
    }
}

fn start_all(brokers: &[&Broker]) {
    for broker in brokers {
        broker.start(&[]);
    }
}

fn set_server_links(brokers: &[&Broker], flow: Flow) {
    for broker in brokers {
        for link in broker.to_nameservers.iter().chain([&broker.from_brokers]) {
            link.set(flow, flow);
        }
    }
}

/// Runs one group alone until it has acknowledged a send to the topic, and returns when that was.
async fn run_alone(cluster: &Cluster, fault: &Fault, away: &[&Broker]) -> Result<Range<Time>> {
    let others: Vec<_> = (0..cluster.group_count())
        .filter(|group| *group != fault.group)
        .flat_map(|group| cluster.group(group))
        .collect();
    kill_all(&others);
    let start = now();
    start_all(away);
    sleep(fault.lasts).await;
    cluster
        .history
        .await_acknowledgement(Sort::Scratch, fault.group, start)
        .await?;
    let end = now();
    start_all(&others);
    Ok(start..end)
}

pub async fn recreate_topic(cluster: &Cluster, fault: &Fault) -> Result<()> {
    // Other faults stop brokers before this one or after it, so that it is known who missed the deletion.
    let _turns = join_all(cluster.brokers().map(|broker| broker.child.turn.lock())).await;
    within(OPERATION_TIMEOUT, async || Ok(cluster.masters().await)).await?;
    let mut away = Vec::new();
    if cluster.group_count() > 1 {
        away.extend(cluster.group(fault.group));
    }
    let is_first = cluster.history.operations.lock().deletions.is_empty();
    let absence = match Rng::with_seed(fault.seed).u8(..3) {
        _ if away.is_empty() => Absence::Killed,
        // A short run has only one deletion, so that one is of the hardest kind.
        _ if is_first => Absence::KilledAndBackFirst,
        0 => Absence::Killed,
        1 => Absence::CutOff,
        _ => Absence::KilledAndBackFirst,
    };

    match absence {
        Absence::Killed | Absence::KilledAndBackFirst => kill_all(&away),
        Absence::CutOff => set_server_links(&away, Flow::Held),
    }
    let call = delete_and_create(cluster).await?;
    sleep(FLUSHED_WITHIN).await;
    let mut unknown_during = None;
    match absence {
        Absence::Killed => start_all(&away),
        Absence::KilledAndBackFirst => {
            unknown_during = Some(run_alone(cluster, fault, &away).await?)
        }
        Absence::CutOff => set_server_links(&away, Flow::Open),
    }
    cluster.history.operations.lock().deletions.push(Deletion {
        call,
        unknown_during,
    });
    Ok(())
}
