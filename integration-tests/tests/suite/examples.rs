//! The programs in `client/examples`.

use crate::prelude::*;

async fn output_of(example: &str) -> Vec<String> {
    let cluster = mrmq::EmbeddedCluster::start_with(&[
        ("transactionTimeOut", "200"),
        ("transactionCheckInterval", "200"),
    ])
    .await
    .unwrap();
    let mut command = std::process::Command::new(binary(&format!("examples/{example}")));
    Process::run(command.env("NAMESRV_ADDR", cluster.nameserver()))
        .await
        .succeeded()
        .lines()
        .map(str::to_owned)
        .collect()
}

#[tokio::test]
async fn order_steps() {
    let expected =
        (1..=5).map(|order| format!("order {order}: created -> paid -> packed -> shipped"));
    assert_eq!(output_of("order_steps").await, expected.collect::<Vec<_>>());
}

#[tokio::test]
async fn unpaid_order_timeout() {
    assert_eq!(
        output_of("unpaid_order_timeout").await,
        [
            "order 1 is paid",
            "order 2 was not paid in time, and is closed"
        ]
    );
}

#[tokio::test]
async fn sqlite_transaction() {
    let mut output = output_of("sqlite_transaction").await;
    output.retain(|line| line.starts_with("shipping"));
    output.sort();
    assert_eq!(output, ["shipping order 1", "shipping order 3"]);
}

#[tokio::test]
async fn warehouse_notifier() {
    let expected = [
        "receipts collected: 15",
        "email: 10 sent, 0 dead",
        "in-app: 10 sent, 0 dead",
        "sms: 9 sent, 1 dead",
        "  delivery 9: no such phone number",
    ];
    assert_eq!(output_of("warehouse_notifier").await, expected);
}
