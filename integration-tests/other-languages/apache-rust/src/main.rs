//! Sends, ends transactions, receives and acknowledges, and fails unless just the right messages come.
//!
//! Usage: `apache-rust ENDPOINT TOPIC`

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rocketmq::conf::{ClientOption, ProducerOption, SimpleConsumerOption};
use rocketmq::model::common::{FilterExpression, FilterType};
use rocketmq::model::message::MessageBuilder;
use rocketmq::model::transaction::{Transaction, TransactionResolution};
use rocketmq::{Producer, SimpleConsumer};

const PATIENCE: Duration = Duration::from_secs(60);

/// Returns the ids that should be delivered.
async fn send(producer: &Producer, topic: &str) -> Result<BTreeSet<String>> {
    let mut ids = BTreeSet::new();
    let plain = || {
        MessageBuilder::builder()
            .set_topic(topic)
            .set_body(b"plain".into())
            .set_tag("tag")
    };
    let batch = producer
        .batch_send(vec![plain().build()?, plain().build()?])
        .await?;
    ids.extend(batch.iter().map(|receipt| receipt.message_id().to_owned()));
    ids.insert(
        producer
            .send(plain().set_message_group("key").build()?)
            .await?
            .message_id()
            .into(),
    );

    // Two of each, so that with two masters some are not at the access point.
    for body in [
        "committed",
        "committed",
        "rolled back",
        "rolled back",
        "left open",
        "left open",
    ] {
        let half = MessageBuilder::transaction_message_builder(topic, body.into()).build()?;
        let transaction = producer.send_transaction_message(half).await?;
        ids.extend((body != "rolled back").then(|| transaction.message_id().to_owned()));
        match body {
            "committed" => transaction.commit().await?,
            "rolled back" => transaction.rollback().await?,
            _ => {}
        }
    }
    Ok(ids)
}

async fn receive(
    consumer: &SimpleConsumer,
    topic: &str,
    mut awaited: BTreeSet<String>,
) -> Result<()> {
    while !awaited.is_empty() {
        for message in consumer
            .receive(topic, &FilterExpression::new(FilterType::Tag, "*"))
            .await?
        {
            ensure!(
                awaited.remove(message.message_id()),
                "{message:?} should not have come"
            );
            ensure!(
                (message.body() == b"plain") == (message.tag() == Some("tag")),
                "{message:?} has changed"
            );
            consumer.ack(&message).await?;
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (endpoint, topic) = arguments
        .next()
        .zip(arguments.next())
        .context("give an endpoint and a topic")?;
    let mut client = ClientOption::default();
    client.set_access_url(endpoint);

    let mut options = ProducerOption::default();
    options.set_topics(vec![&topic]);
    let mut producer = Producer::new_transaction_producer(
        options,
        client.clone(),
        Box::new(|_, half| match half.body() {
            b"rolled back" => TransactionResolution::ROLLBACK,
            _ => TransactionResolution::COMMIT,
        }),
    )?;
    producer.start().await?;
    let sent = send(&producer, &topic).await?;

    let mut options = SimpleConsumerOption::default();
    options.set_topics(vec![&topic]);
    options.set_consumer_group(&topic);
    let mut consumer = SimpleConsumer::new(options, client)?;
    consumer.start().await?;
    tokio::time::timeout(PATIENCE, receive(&consumer, &topic, sent))
        .await
        .context("not all came")??;
    consumer.shutdown().await?;
    Ok(producer.shutdown().await?)
}
