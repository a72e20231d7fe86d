//! Closes an order that is not paid in time. A delayed message is the timer, and payment cancels it.
//!
//! Start `mrmq dev`, then `cargo run -p mrmq-client --example unpaid_order_timeout`.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context;
use mrmq_client::{Client, ErrorKind, Message, StartFrom};

/// A shop would allow half an hour.
const TIME_TO_PAY: Duration = Duration::from_secs(2);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mq = Client::from_env()?;
    let producer = mq.producer().build()?;
    let mut timeouts = mq
        .consumer("order-closing", StartFrom::Last)
        .subscribe("order-timeouts")
        .stream()
        .await?;

    // The handle is text, so a shop would keep it in the order's row.
    let mut unpaid = HashMap::new();
    for order in ["1", "2"] {
        let receipt = producer
            .send(Message::new("order-timeouts", order).delay(TIME_TO_PAY))
            .await?;
        unpaid.insert(
            order,
            receipt
                .handle()
                .context("a delayed message has a handle")?
                .to_owned(),
        );
    }

    let handle = unpaid.remove("1").context("order 1 was placed")?;
    match producer.cancel_delayed(&handle).await {
        // A payment can cross its timeout, so the consumer below looks at the order as well.
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => println!("order 1 is paid"),
    }

    while !unpaid.is_empty() {
        let timeout = timeouts.recv().await.context("the consumer is running")?;
        if unpaid.remove(timeout.text()?).is_some() {
            println!(
                "order {} was not paid in time, and is closed",
                timeout.text()?
            );
        }
        timeout.ack();
    }
    Ok(mq.shutdown(Duration::from_secs(10)).await?)
}
