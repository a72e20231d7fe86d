//! Keeps each order's steps in order, by sending them with the order's id as their order key.
//!
//! Start `mrmq dev`, then `cargo run -p mrmq-client --example order_steps`.

use std::collections::BTreeMap;
use std::time::Duration;

use mrmq_client::{Client, Delivery, Message, StartFrom};
use serde::{Deserialize, Serialize};

const ORDERS: u32 = 5;
const STEPS: [&str; 4] = ["created", "paid", "packed", "shipped"];

#[derive(Serialize, Deserialize)]
struct Step {
    order: u32,
    name: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mq = Client::from_env()?;
    let (handled, mut steps) = tokio::sync::mpsc::channel(16);
    let _tracking = mq
        .consumer("order-tracking", StartFrom::Last)
        .subscribe("order-steps")
        .orderly()
        .backoff([Duration::from_millis(100)])
        .start(move |delivery: Delivery| {
            let handled = handled.clone();
            async move {
                let step: Step = delivery.json()?;
                if step.name == "paid" && delivery.attempt() == 1 {
                    // The steps behind this one wait until its retry has succeeded.
                    return Err("the payment service is busy".into());
                }
                Ok(handled.send(step).await?)
            }
        })
        .await?;

    let producer = mq.producer().build()?;
    for name in STEPS {
        for order in 1..=ORDERS {
            let step = Step {
                order,
                name: name.into(),
            };
            producer
                .send(Message::json("order-steps", &step)?.order_key(order.to_string()))
                .await?;
        }
    }

    let mut histories = BTreeMap::<u32, Vec<String>>::new();
    for _ in 0..ORDERS as usize * STEPS.len() {
        let step = steps.recv().await.expect("the consumer is running");
        histories.entry(step.order).or_default().push(step.name);
    }
    for (order, history) in histories {
        println!("order {order}: {}", history.join(" -> "));
    }
    Ok(mq.shutdown(Duration::from_secs(10)).await?)
}
