//! A broker that stops and starts inside a program that has other work.

use tokio_util::sync::CancellationToken;

use crate::prelude::*;

/// From its fork to its exec, a child has a copy of each descriptor: the listeners, and the lock on the store.
#[tokio::test]
async fn a_stopped_broker_leaves_its_store_unlocked_even_while_other_programs_are_being_started() {
    let mut cluster = TestCluster::with(&[("metricsAddress", &steady_address())]).await;
    let restarting = CancellationToken::new().drop_guard();
    for _ in 0..2 {
        let over = restarting.token().clone();
        tokio::task::spawn_blocking(move || {
            while !over.is_cancelled() {
                std::process::Command::new("true").status().unwrap();
            }
        });
    }
    for number in 0..40 {
        cluster.send_numbers("t", number..number + 1).await;
        cluster.nodes[0].stop().await;
        assert!(
            mrmq_store::verify(&cluster.nodes[0].config.store.dir)
                .unwrap()
                .damage
                .is_none()
        );
        cluster.nodes[0].start().await;
        cluster.reconnected().await;
    }
    assert_eq!(cluster.stored_and_delayed("t").await, (40, 0));
}
