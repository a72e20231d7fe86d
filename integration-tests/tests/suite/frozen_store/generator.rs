//! Writes the frozen store. Once that is released it is never written again: a new format gets a new store.

use mrmq_client::Decision;
use mrmq_client::admin::{GroupSettings, Mode, ResetOptions, ResetTo};

use super::*;

/// Leaves one of each thing that outlives a trim, and has the log trimmed.
async fn write_survivors(cluster: &TestCluster) {
    let producer = cluster.patient().group("shop").build().unwrap();
    let unread = Message::new("orders", "unread, and long".repeat(1000));
    let unread = unread
        .tag("paid")
        .key("order-42")
        .order_key("customer-7")
        .property("region", "eu")
        .flag(5);
    cluster
        .send_all(["done", "dead", "retried"].map(|body| Message::new("orders", body)))
        .await;
    cluster
        .patient()
        .compress_from_bytes(1000)
        .build()
        .unwrap()
        .send(unread)
        .await
        .unwrap();
    let mut billing = cluster
        .consumer("billing", "orders")
        .stream()
        .await
        .unwrap();
    soon(billing.recv()).await.unwrap().ack();
    soon(billing.recv())
        .await
        .unwrap()
        .fail(Failure::dead_letter("never"));
    soon(billing.recv())
        .await
        .unwrap()
        .fail(Failure::retry_after(DAY * 30, "later"));
    billing.shutdown(PATIENCE).await.unwrap();
    producer
        .send(Message::new("orders", "delayed").delay(DAY * 35))
        .await
        .unwrap();
    producer
        .send(Message::new("orders", "scheduled").deliver_at(day(39)))
        .await
        .unwrap();
    drop(
        producer
            .begin(Message::new("orders", "undecided"))
            .await
            .unwrap(),
    );

    send_large(cluster, "expired", 3).await;
    cluster.clock.advance(DAY * 4);
    let admin = cluster.mq.admin();
    eventually!(
        admin.describe_topic("expired").await.unwrap()["broker-a"].queues[0].first_offset == 3
            && cluster.nodes[MASTER].segments() == 1
    );
}

/// No two fit in one segment.
async fn send_large(cluster: &TestCluster, topic: &str, count: usize) {
    let producer = cluster
        .patient()
        .compress_from_bytes(usize::MAX)
        .build()
        .unwrap();
    for _ in 0..count {
        producer
            .send(Message::new(topic, vec![b'x'; 40_000]))
            .await
            .unwrap();
    }
}

async fn write_payments(cluster: &TestCluster) {
    let check = async |_| Decision::Unknown;
    let producer = cluster
        .patient()
        .group("shop")
        .transaction_checker(check)
        .build()
        .unwrap();
    let payment = |body: &'static str| Message::new("payments", body);
    cluster.send_all(["purged", "blocked"].map(payment)).await;
    producer
        .begin(payment("committed"))
        .await
        .unwrap()
        .commit()
        .await
        .unwrap();
    let undone = producer.begin(payment("rolled back")).await.unwrap();
    producer
        .send(Message::new("handles", undone.handle().to_owned()).key("rolled-back"))
        .await
        .unwrap();
    undone.rollback().await.unwrap();
    let cancelled = producer
        .send(payment("cancelled").delay(DAY))
        .await
        .unwrap();
    producer
        .cancel_delayed(cancelled.handle().unwrap())
        .await
        .unwrap();
    producer
        .send(payment("fired").delay(ms(100)))
        .await
        .unwrap();
    eventually!(
        cluster.stored_and_delayed("payments").await == (4, 0)
            && undecided(cluster).await[0].half.checks == 1
    );
}

async fn write_groups(cluster: &TestCluster) {
    let admin = cluster.mq.admin();
    let mut audit = cluster
        .consumer("audit", "payments")
        .stream()
        .await
        .unwrap();
    soon(audit.recv())
        .await
        .unwrap()
        .fail(Failure::dead_letter("never"));
    let passed_over = soon(audit.recv()).await.unwrap();
    soon(audit.recv()).await.unwrap().ack();
    admin.pause_group("audit").await.unwrap();
    passed_over.release();
    audit.shutdown(PATIENCE).await.unwrap();
    eventually!(cluster.summary("audit").await.dead == 1);
    admin
        .purge_dead_letters("audit", Letters::All)
        .await
        .unwrap();

    let terms = Subscription::new("payments")
        .sql("TAGS IS NULL")
        .revision(2);
    let mut ledger = cluster
        .mq
        .consumer("ledger", StartFrom::First)
        .subscribe(terms)
        .orderly()
        .stream()
        .await
        .unwrap();
    soon(ledger.recv()).await.unwrap().ack();
    soon(ledger.recv())
        .await
        .unwrap()
        .fail(Failure::retry_after(DAY * 30, "declined"));
    ledger.shutdown(PATIENCE).await.unwrap();

    let cache = cluster
        .consumer("cache", "payments")
        .broadcast_as("host-1")
        .stream()
        .await
        .unwrap();
    cache.shutdown(PATIENCE).await.unwrap();
    admin
        .create_group("deleted", GroupSettings::default())
        .await
        .unwrap();
    admin.delete_group("deleted").await.unwrap();
    admin.create_topic("deleted", None).await.unwrap();
    admin.delete_topic("deleted").await.unwrap();
}

/// Since format 2.
async fn write_placed_group(cluster: &TestCluster) {
    let admin = cluster.mq.admin();
    for topic in ["handles", "payments"] {
        admin
            .subscribe_group("placed", topic, StartFrom::First, Mode::Concurrent)
            .await
            .unwrap();
    }
    admin
        .unsubscribe_group("placed", "payments", Safety::Forced)
        .await
        .unwrap();
    let mut placed = cluster
        .consumer("placed", "handles")
        .stream()
        .await
        .unwrap();
    soon(placed.recv())
        .await
        .unwrap()
        .fail(Failure::retry_after(DAY * 30, "later"));
    placed.shutdown(PATIENCE).await.unwrap();
    let options = ResetOptions {
        drop_retries: true,
        ..Default::default()
    };
    let end = ResetTo::Position(StartFrom::Last);
    assert_eq!(
        admin
            .reset_group_with("placed", Default::default(), end, options)
            .await
            .unwrap()
            .retries,
        1
    );
}

#[tokio::test]
#[ignore = "it writes into the source tree"]
async fn write_the_frozen_store() {
    let store = frozen(FORMAT_VERSION);
    assert!(!store.exists(), "{} is frozen", store.display());
    let mut cluster = pair_on(day(0)).await;
    cluster.nodes[MASTER]
        .config
        .set("brokerRole", "ASYNC_MASTER")
        .unwrap();
    cluster.nodes[MASTER].start().await;
    write_survivors(&cluster).await;
    // These seal a segment, and make another trim too dear, so all that follows stays in the log as it was written.
    send_large(&cluster, "ballast", 2).await;

    cluster.nodes[MASTER].stop().await;
    cluster.nodes[MASTER]
        .config
        .set("brokerRole", "SYNC_MASTER")
        .unwrap();
    start_pair(&mut cluster).await;
    cluster.clock.step_ms(HOUR.as_millis() as i64);
    write_payments(&cluster).await;
    write_groups(&cluster).await;
    write_placed_group(&cluster).await;
    // Nothing shows when retention has noted that the broadcast instance is away.
    tokio::time::sleep(Duration::from_secs(10)).await;
    cluster.nodes[MASTER].stop().await;

    copy_dir(&cluster.nodes[MASTER].config.store.dir, &store);
    fs::remove_file(store.join("commitlog/spare.tmp")).unwrap();
}
