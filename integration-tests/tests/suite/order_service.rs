//! A small order service on the SDK, with its test on the embedded cluster.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use mrmq_client::{
    Client, Consumer, Delivery, Failure, Message, Producer, StartFrom, Subscription,
};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Step {
    Placed,
    Paid,
    Cancelled,
}

fn message(topic: &str, order: &str, step: Step) -> Result<Message> {
    Ok(Message::json(topic, &step)?
        .tag(format!("{step:?}"))
        .order_key(order))
}

fn read(delivery: &Delivery) -> Result<(String, Step), Failure> {
    let order = delivery
        .order_key()
        .ok_or_else(|| Failure::dead_letter("it names no order"))?;
    Ok((
        order.to_owned(),
        delivery.json().map_err(Failure::dead_letter)?,
    ))
}

/// Returns the handle of the order's cancellation, which is due after `time_to_pay`.
async fn place(producer: &Producer, order: &str, time_to_pay: Duration) -> Result<String> {
    producer
        .send(message("orders", order, Step::Placed)?)
        .await?;
    let receipt = producer
        .send(message("orders", order, Step::Cancelled)?.delay(time_to_pay))
        .await?;
    Ok(receipt
        .handle()
        .context("a delayed message has a handle")?
        .to_owned())
}

/// Fails if the order has been cancelled already.
async fn pay(producer: &Producer, order: &str, cancellation: &str) -> Result<()> {
    producer
        .cancel_delayed(cancellation)
        .await
        .context("it is too late to pay")?;
    producer.send(message("orders", order, Step::Paid)?).await?;
    Ok(())
}

/// Reports each order's steps in order, and passes over any that is delivered again.
async fn track(mq: &Client, steps: mpsc::UnboundedSender<(String, Step)>) -> Result<Consumer> {
    let orders = Mutex::new(HashMap::new());
    let advance = move |delivery: &Delivery| -> Result<(), Failure> {
        let (order, step) = read(delivery)?;
        let mut orders = orders.lock().unwrap();
        let comes_after = (step != Step::Placed).then_some(Step::Placed);
        if orders.get(&order).copied() == comes_after {
            orders.insert(order.clone(), step);
            steps.send((order, step))?;
        }
        Ok(())
    };
    let tracking = mq
        .consumer("tracking", StartFrom::First)
        .subscribe("orders")
        .orderly();
    Ok(tracking
        .start(move |delivery: Delivery| std::future::ready(advance(&delivery)))
        .await?)
}

/// Tells customers of cancellations, through a mail server that is always down.
async fn notify(mq: &Client, attempts: mpsc::UnboundedSender<u32>) -> Result<Consumer> {
    let mail = mq
        .consumer("mail", StartFrom::First)
        .subscribe(Subscription::new("orders").tags(["Cancelled"]))
        .max_retries(2)
        .backoff([Duration::from_millis(10)])
        .start(move |delivery: Delivery| {
            let attempts = attempts.clone();
            async move {
                attempts.send(delivery.attempt())?;
                Err(Failure::retry("the mail server is down"))
            }
        });
    Ok(mail.await?)
}

async fn soon<T>(next: impl Future<Output = Option<T>>) -> Result<T> {
    tokio::time::timeout(PATIENCE, next)
        .await?
        .context("it has ended")
}

#[tokio::test]
async fn one_order_is_paid_and_another_is_cancelled() -> Result<()> {
    let cluster = mrmq::EmbeddedCluster::start().await?;
    let mq = cluster.client();
    let producer = mq.producer().timeout(PATIENCE).build()?;
    let (step_sender, mut steps) = mpsc::unbounded_channel();
    let (attempt_sender, mut attempts) = mpsc::unbounded_channel();
    let _tracking = track(&mq, step_sender).await?;
    let _mail = notify(&mq, attempt_sender).await?;

    let cancellation = place(&producer, "42", Duration::from_secs(3600)).await?;
    pay(&producer, "42", &cancellation).await?;
    for step in [Step::Placed, Step::Paid] {
        assert_eq!(soon(steps.recv()).await?, ("42".to_owned(), step));
    }

    let cancellation = place(&producer, "43", Duration::from_millis(50)).await?;
    for step in [Step::Placed, Step::Cancelled] {
        assert_eq!(soon(steps.recv()).await?, ("43".to_owned(), step));
    }
    assert!(pay(&producer, "43", &cancellation).await.is_err());

    for attempt in 1..=3 {
        assert_eq!(soon(attempts.recv()).await?, attempt);
    }
    let mut dead = mq
        .consumer("alerts", StartFrom::First)
        .subscribe("%DLQ%mail")
        .stream()
        .await?;
    let letter = soon(dead.recv()).await?;
    assert_eq!(
        (letter.order_key(), letter.json::<Step>()?),
        (Some("43"), Step::Cancelled)
    );
    assert_eq!(
        letter.origin().map(|origin| &*origin.error),
        Some("the mail server is down")
    );
    letter.ack();

    mq.shutdown(PATIENCE).await?;
    cluster.stop().await?;
    Ok(())
}
