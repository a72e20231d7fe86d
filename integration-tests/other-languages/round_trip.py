"""Sends, receives and acknowledges with Apache's Python SDK, and prints how many brokers that took.

Usage: round_trip.py ENDPOINT [--tls]
"""

import sys
import time
import uuid

from rocketmq import ClientConfiguration, Credentials, FilterExpression, Message, Producer, SimpleConsumer

MESSAGES = 8
PATIENCE_S = 60


def round_trip(endpoint: str, tls: bool) -> int:
    config, topic = ClientConfiguration(endpoint, Credentials()), f"trip-{uuid.uuid4().hex}"
    producer = Producer(config, [topic], tls_enable=tls)
    consumer = SimpleConsumer(config, topic, {topic: FilterExpression()}, tls_enable=tls)
    producer.startup()
    consumer.startup()
    try:
        awaited, brokers, deadline = set(), set(), time.monotonic() + PATIENCE_S
        for number in range(MESSAGES):
            message = Message()
            message.topic, message.body = topic, str(number).encode()
            awaited.add(producer.send(message).message_id)
        while awaited:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{len(awaited)} messages never came")
            for message in consumer.receive(MESSAGES, 30):
                consumer.ack(message)
                awaited.remove(message.message_id)
                brokers.add(str(message.endpoints))
        return len(brokers)
    finally:
        producer.shutdown()
        consumer.shutdown()


if __name__ == "__main__":
    print(round_trip(sys.argv[1], "--tls" in sys.argv))
