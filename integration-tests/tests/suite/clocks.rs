//! A wall clock that is set, rightly or wrongly.

use std::time::SystemTime;

use mrmq_broker::{TimeSource, Uptime};

use crate::prelude::*;

const YEAR_MS: i64 = 365 * 24 * 3_600_000;

async fn numbers_from(cluster: &TestCluster, group: &str, time: SystemTime) -> Vec<u64> {
    let starter = cluster
        .mq
        .consumer(group, StartFrom::Time(time))
        .subscribe("t")
        .stream()
        .await
        .unwrap();
    starter.shutdown(PATIENCE).await.unwrap();
    cluster.drain(group, "t").await.numbers()
}

#[tokio::test]
async fn times_are_true_again_once_the_clock_is() {
    for step_ms in [YEAR_MS, -YEAR_MS] {
        let mut cluster =
            TestCluster::with(&[SMALL_SEGMENTS, ("defaultTopicQueueNums", "1")]).await;
        let first = cluster.clock.now();
        cluster.send_numbers("t", 0..5).await;
        cluster.clock.step_ms(step_ms);
        cluster.send_numbers("t", 5..50).await;
        cluster.clock.step_ms(-step_ms);
        cluster.restart().await;
        cluster.clock.advance(HOUR);
        let corrected = cluster.clock.now();
        cluster.send_bulk("t", 50..600).await;

        let last = cluster
            .drain("g", "t")
            .await
            .all()
            .into_iter()
            .max_by_key(Delivery::offset)
            .unwrap();
        assert!((corrected..=cluster.clock.now()).contains(&last.store_time()));
        assert_eq!(
            numbers_from(&cluster, "recent", corrected).await,
            Vec::from_iter(50..600)
        );
        assert_eq!(numbers_from(&cluster, "all", first).await, upto(600));
        cluster.clock.advance(DAY * 4);
        eventually!(cluster.stored("t").await == 0);
    }
}

#[tokio::test]
async fn a_clock_that_is_corrected_while_the_broker_is_stopped_gives_true_times() {
    let mut cluster = TestCluster::start().await;
    cluster.clock.step_ms(YEAR_MS);
    cluster
        .send_all([Message::new("t", "0"), Message::new("t", "2").delay(HOUR)])
        .await;
    cluster.nodes[0].stop().await;
    cluster.clock.step_ms(-YEAR_MS);
    cluster.nodes[0].start().await;
    let receipt = cluster
        .producer()
        .send(Message::new("t", "1"))
        .await
        .unwrap();
    let found = cluster
        .mq
        .admin()
        .find(mrmq_client::admin::Search::id(receipt.id().as_str()))
        .await
        .unwrap();
    assert!(found.messages[0].store_time <= cluster.clock.now());
    cluster.clock.advance(HOUR * 2);
    eventually!(cluster.stored_and_delayed("t").await == (3, 0));
}

/// A [`TestClock`] on a machine that is never restarted.
#[derive(Debug)]
struct WithUptime(Arc<TestClock>);

impl TimeSource for WithUptime {
    fn wall_ms(&self) -> i64 {
        self.0.wall_ms()
    }

    fn monotonic_ms(&self) -> i64 {
        self.0.monotonic_ms()
    }

    fn uptime(&self) -> Option<Uptime> {
        Some(Uptime {
            boot_id: "one boot".into(),
            ms: self.0.monotonic_ms(),
        })
    }
}

#[tokio::test]
async fn a_step_forward_expires_nothing_early_whether_or_not_the_broker_is_running() {
    for is_running in [true, false] {
        let mut cluster = TestCluster::without_brokers().await;
        let clock = Arc::new(WithUptime(Arc::clone(&cluster.clock)));
        cluster
            .add("broker-a", &[SMALL_SEGMENTS, ("maxMessageAge", "100")])
            .config
            .time = clock;
        cluster.nodes[0].start().await;
        cluster.send_bulk("junk", 0..600).await;
        cluster.send_bulk("t", 0..600).await;
        cluster
            .send_all([Message::new("t", "600").delay(DAY)])
            .await;
        if is_running {
            cluster.clock.step_ms(YEAR_MS);
        } else {
            cluster.nodes[0].stop().await;
            cluster.clock.step_ms(YEAR_MS);
            cluster.nodes[0].start().await;
            cluster.reconnected().await;
        }
        delete_and_wait_for_a_trim(&cluster, "junk").await;
        assert_eq!(cluster.drain("g", "t").await.numbers(), upto(600));
        assert_eq!(cluster.stored_and_delayed("t").await, (600, 1));
    }
}
