//! A broker that cannot go on says so and exits, instead of running half dead or hanging.

use std::sync::atomic::{AtomicBool, Ordering};

use mrmq_broker::{Error, SystemClock, TimeSource};

use crate::prelude::*;

/// A clock that panics once when it is told to, in whichever task reads it next.
#[derive(Debug, Default)]
struct PanickingClock {
    real: SystemClock,
    must_panic: AtomicBool,
}

impl TimeSource for PanickingClock {
    fn wall_ms(&self) -> i64 {
        assert!(
            !self.must_panic.swap(false, Ordering::SeqCst),
            "the test's clock panics on purpose"
        );
        self.real.wall_ms()
    }

    fn monotonic_ms(&self) -> i64 {
        self.real.monotonic_ms()
    }
}

#[tokio::test]
async fn a_panic_in_a_background_task_stops_the_broker_and_loses_nothing() {
    let mut cluster = TestCluster::without_brokers().await;
    let clock = Arc::new(PanickingClock::default());
    let node = cluster.add("broker-a", &[]);
    node.config.time = clock.clone();
    node.start().await;
    cluster.send_numbers("t", 0..100).await;

    clock.must_panic.store(true, Ordering::SeqCst);
    let error = cluster.nodes[0].exited().await.unwrap_err();
    assert!(matches!(error, Error::Panicked), "{error}");

    cluster.nodes[0].start().await;
    assert_eq!(cluster.drain("g", "t").await.numbers(), upto(100));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_that_a_hung_disk_holds_up_ends_at_its_deadline() {
    let (mut cluster, disk) = TestCluster::with_faulty_disk(&[]).await;
    cluster.nodes[0].config.shutdown_timeout = ms(300);
    cluster.restart().await;
    cluster.send_numbers("t", 0..1).await;

    disk.set_stalled(true);
    let outcome = cluster.nodes[0].try_stop().await;
    disk.set_stalled(false);
    assert!(
        matches!(outcome, Err(Error::ShutdownTimeout(_))),
        "{outcome:?}"
    );
}
