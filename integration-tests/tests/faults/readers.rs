//! The consumer groups that are stopped for most or all of a run. The runner is their only member.

use std::future::ready;

use anyhow::{Context, Result};
use mrmq_client::admin::Mode;
use mrmq_client::{Consumer, StartFrom};
use mrmq_integration_tests::PATIENCE;

use crate::clients::judge;
use crate::cluster::Cluster;
use crate::history::{Entry, now};
use crate::run::{OPERATION_TIMEOUT, insist, within};
use crate::workload::{DORMANT_TOPIC, Group, RECREATED_TOPIC, broker_group_name};

async fn join(cluster: &Cluster, group: Group, name: &str) -> mrmq_client::Result<Consumer> {
    let mut builder = cluster.mq.consumer(name, StartFrom::First);
    for subscription in group.subscriptions() {
        builder = builder.subscribe(subscription);
    }
    let history = cluster.history.clone();
    builder
        .start(move |delivery| {
            let (what, serial, place) = judge(group, &delivery);
            history.entries.lock().push(Entry {
                what,
                serial,
                place,
                time: now(),
            });
            ready(Ok(()))
        })
        .await
}

/// Whether the member has reached every master, and none has anything left for it.
async fn has_caught_up(cluster: &Cluster, name: &str) -> Result<(), String> {
    let statuses = cluster
        .mq
        .admin()
        .describe_group(name)
        .await
        .map_err(|error| error.to_string())?;
    let lists_every_group =
        (0..cluster.group_count()).all(|group| statuses.contains_key(&broker_group_name(group)));
    let is_done = statuses.values().all(|status| {
        let is_subscribed = status
            .members
            .iter()
            .any(|member| !member.topics.is_empty());
        is_subscribed && status.queues.iter().all(|queue| queue.lag == 0)
    });
    if lists_every_group && is_done {
        Ok(())
    } else {
        Err(format!("{name} has not caught up: {statuses:?}"))
    }
}

/// Runs a member until the group has had all that was acknowledged before the call.
async fn read(cluster: &Cluster, group: Group, name: &str) -> Result<()> {
    let member = insist(async || join(cluster, group, name).await).await?;
    within(OPERATION_TIMEOUT, async || {
        Ok(has_caught_up(cluster, name).await)
    })
    .await?;
    // A fault may keep the member from leaving cleanly, which costs only redeliveries.
    let _ = member.shutdown(PATIENCE).await;
    Ok(())
}

/// Comes before the first send. The operator places one group, and a member that comes and goes places the other.
pub async fn subscribe_stopped_groups(cluster: &Cluster) -> Result<()> {
    let admin = cluster.mq.admin();
    admin
        .subscribe_group(
            Group::Dormant.name(),
            DORMANT_TOPIC,
            StartFrom::First,
            Mode::Concurrent,
        )
        .await?;
    read_backlog(cluster, Group::Occasional).await
}

pub async fn read_backlog(cluster: &Cluster, group: Group) -> Result<()> {
    read(cluster, group, group.name()).await
}

/// Whether every master has the same layout of the recreated topic, and so has heard of its last deletion.
async fn masters_agree(cluster: &Cluster) -> Result<(), String> {
    let statuses = cluster
        .mq
        .admin()
        .describe_topic(RECREATED_TOPIC)
        .await
        .map_err(|error| error.to_string())?;
    let layouts: Vec<_> = statuses.values().map(|status| &status.layout).collect();
    if layouts.len() == cluster.group_count() && layouts.iter().all(|layout| *layout == layouts[0])
    {
        return Ok(());
    }
    Err(format!(
        "the masters differ on {RECREATED_TOPIC}: {statuses:?}"
    ))
}

/// Has a new group read the recreated topic from its first message. No fault may be under way.
pub async fn read_as_newcomer(cluster: &Cluster) -> Result<()> {
    within(PATIENCE, async || Ok(masters_agree(cluster).await)).await?;
    let number = cluster.history.operations.lock().newcomers.len();
    let name = format!("{}-{number}", Group::Newcomer.name());
    let start = now();
    read(cluster, Group::Newcomer, &name)
        .await
        .context("a new group could not read the recreated topic")?;
    cluster
        .history
        .operations
        .lock()
        .newcomers
        .push(start..now());
    Ok(())
}
