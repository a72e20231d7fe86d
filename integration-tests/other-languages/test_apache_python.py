"""Apache's Python SDK, unmodified."""

import os
import ssl
import subprocess
import sys
import time

import pytest
from rocketmq import (
    ClientConfiguration,
    ConsumeResult,
    Credentials,
    FilterExpression,
    Message,
    MessageListener,
    Producer,
    PushConsumer,
    SimpleConsumer,
    TransactionChecker,
    TransactionResolution,
)
from rocketmq.grpc_protocol import FilterType

from conftest import PATIENCE_S, eventually


class Listener(MessageListener):
    def __init__(self, fails):
        self.seen, self.fails = [], fails

    def consume(self, message):
        self.seen.append(message)
        return ConsumeResult.FAILURE if self.fails(message) else ConsumeResult.SUCCESS


class Checker(TransactionChecker):
    def check(self, message):
        return TransactionResolution.COMMIT if message.body == b"kept" else TransactionResolution.ROLLBACK


class Clients:
    """Started clients of the topic "t"."""

    def __init__(self):
        self.started = []

    def start(self, kind, endpoint, *arguments, key=(), namespace="", **options):
        client = kind(
            ClientConfiguration(endpoint, Credentials(*key), namespace, request_timeout=20),
            *arguments,
            **options,
        )
        client.startup()
        self.started.append(client)
        return client

    def producer(self, endpoint):
        return self.start(Producer, endpoint, ["t"], checker=Checker())

    def simple(self, endpoint, group="g", expression=(), topic="t", wait_s=1):
        return self.start(SimpleConsumer, endpoint, group, {topic: FilterExpression(*expression)}, wait_s)

    def push(self, endpoint, fails=lambda _: False):
        listener = Listener(fails)
        self.start(PushConsumer, endpoint, "g", listener, {"t": FilterExpression()})
        return listener.seen


@pytest.fixture
def clients(empty_cluster):
    clients = Clients()
    yield clients
    for client in clients.started:
        client.shutdown()


def message(body, properties=(), **fields):
    made = Message()
    made.topic, made.body = "t", body if isinstance(body, bytes) else str(body).encode()
    for name, value in fields.items():
        setattr(made, name, value)
    for name, value in dict(properties).items():
        made.add_property(name, value)
    return made


def take(consumer, count):
    """Receives and acknowledges until it has that many."""
    taken = []

    def has_all():
        for received in consumer.receive(32, 30):
            assert not received.corrupted
            consumer.ack(received)
            taken.append(received)
        return len(taken) >= count

    eventually(has_all)
    return taken


def bodies(messages):
    return [one.body.decode() for one in messages]


def summary(cluster):
    return next(group for group in cluster.mrmq("group", "list") if group["group"] == "g")


def test_the_protocols_mix(dev, clients):
    sent = message("theirs", {"region": "eu"}, tag="paid", keys="42")
    receipt = clients.producer(dev.nameserver).send(sent)
    [read] = dev.mrmq("consume", "t", "--count", "1")
    fields = (read["id"], read["tag"], read["keys"], read["properties"], read["body"])
    assert fields == (receipt.message_id, "paid", ["42"], {"region": "eu"}, "theirs")

    compressible = "ours " * 2000
    [ours] = dev.mrmq("send", "t", compressible, "--tag", "sent", "--key", "43", "-p", "region=us")
    got = next(one for one in take(clients.simple(dev.nameserver), 2) if one.message_id == ours["id"])
    assert (got.tag, got.keys, got.properties) == ("sent", {"43"}, {"region": "us"})
    assert (bodies([got]), got.delivery_attempt, summary(dev)["lag"]) == ([compressible], 1, 0)


def test_a_body_of_the_greatest_size(dev, clients):
    body = os.urandom(4 << 20)
    clients.producer(dev.nameserver).send(message(body))
    assert take(clients.simple(dev.nameserver), 1)[0].body == body


def test_a_delayed_message_is_not_early_and_can_be_recalled(dev, clients):
    producer, consumer = clients.producer(dev.nameserver), clients.simple(dev.nameserver)
    far = producer.send(message("recalled", delivery_timestamp=int(time.time()) + 30 * 86400))
    due_s = int(time.time()) + 2
    producer.send(message("due", delivery_timestamp=due_s))
    assert producer.recall_message("t", far.recall_handle) == far.message_id
    assert bodies(take(consumer, 1)) == ["due"] and time.time() >= due_s
    assert sum(queue["delayed"] for queue in dev.mrmq("topic", "describe", "t")) == 0


def test_transactions_are_ended_by_the_producer_or_by_its_checker(two_masters, clients):
    producer = clients.producer(two_masters.nameserver)
    for body, end in [("kept", "commit"), ("dropped", "rollback")] + [("kept", None), ("dropped", None)] * 2:
        transaction = producer.begin_transaction()
        producer.send(message(body), transaction)
        if end:
            getattr(transaction, end)()
    eventually(lambda: not two_masters.mrmq("transaction", "list"))
    assert sum(queue["end_offset"] for queue in two_masters.mrmq("topic", "describe", "t")) == 3
    assert bodies(take(clients.simple(two_masters.nameserver), 3)) == ["kept"] * 3


@pytest.mark.parametrize(
    ("expression", "expected"),
    [(("a || c",), ["0", "2"]), (("n > 0 AND TAGS <> 'c'", FilterType.SQL), ["1", "3"])],
)
def test_filters(dev, clients, expression, expected):
    producer = clients.producer(dev.nameserver)
    for number, tag in enumerate("abcd"):
        producer.send(message(number, {"n": str(number)}, tag=tag))
    assert sorted(bodies(take(clients.simple(dev.nameserver, expression=expression), 2))) == expected
    eventually(lambda: summary(dev)["lag"] == 0)


def test_a_simple_consumer_can_change_a_lease(dev, clients):
    clients.producer(dev.nameserver).send(message("x"))
    consumer = clients.simple(dev.nameserver)
    [first] = eventually(lambda: consumer.receive(1, 3600))
    consumer.change_invisible_duration(first, 1)
    assert take(consumer, 1)[0].delivery_attempt == 2
    with pytest.raises(Exception, match="no longer"):
        consumer.ack(first)


@pytest.mark.parametrize("ordered", [[], ["--ordered"]])
def test_a_push_consumer_retries_into_the_dead_letter_topic(dev, clients, ordered):
    dev.mrmq("group", "create", "g", "--max-retries", "2", "--backoff", "1s", *ordered)
    seen = clients.push(dev.nameserver, fails=lambda one: one.body == b"bad")
    producer, key = clients.producer(dev.nameserver), {"message_group": "k"} if ordered else {}
    bad = producer.send(message("bad", **key))
    producer.send(message("good", **key))
    [dead] = eventually(lambda: dev.mrmq("dlq", "list", "g"))
    eventually(lambda: summary(dev)["lag"] == 0)
    assert dead["id"] == bad.message_id and sorted(bodies(seen)) == ["bad"] * 3 + ["good"]
    assert not ordered or bodies(seen)[-1] == "good"
    assert bodies(take(clients.simple(dev.nameserver, "undertaker", topic="%DLQ%g"), 1)) == ["bad"]

    dev.mrmq("dlq", "resend", "g")
    eventually(lambda: bodies(seen).count("bad") > 3)


@pytest.mark.parametrize("ordered", [[], ["--ordered"]])
def test_message_groups_stay_in_order_over_two_masters_and_two_protocols(two_masters, clients, ordered):
    two_masters.mrmq("group", "create", "g", "--backoff", "1s", *ordered)
    producer, keys = clients.producer(two_masters.brokers["broker-b"]), [f"key-{n}" for n in range(6)]
    for step in range(6):
        for key in keys:
            if step == 3:
                two_masters.mrmq("send", "t", "3", "--order-key", key)
            else:
                producer.send(message(step, message_group=key))
    failed = set()

    def fails_once(one):
        is_first = one.body == b"2" and one.message_group not in failed
        failed.update([one.message_group] if is_first else [])
        return is_first

    seen = clients.push(two_masters.nameserver, fails_once)
    eventually(lambda: len(seen) >= 7 * len(keys))
    for key in keys:
        assert bodies(one for one in seen if one.message_group == key) == list("0122345")


def test_a_patient_simple_consumer_gets_what_either_master_holds(two_masters, clients):
    producer, consumer = (
        clients.producer(two_masters.nameserver),
        clients.simple(two_masters.nameserver, wait_s=30),
    )
    # If each poll of the wrong broker lasted its 30 s, these would not all come in time.
    deadline, holders = time.monotonic() + PATIENCE_S, set()
    for number in range(8):
        producer.send(message(number))
        if number % 2:
            producer.send(message("skipped by the rotation"))
        holders.update(str(one.endpoints) for one in take(consumer, 1 + number % 2))
    assert len(holders) == 2 and time.monotonic() < deadline


def test_clients_go_on_after_a_broker_is_killed(empty_cluster, clients):
    cluster = empty_cluster
    cluster.start_nameserver()
    cluster.start_broker("broker-a")
    producer, seen = clients.producer(cluster.nameserver), clients.push(cluster.nameserver)
    simple = clients.simple(cluster.nameserver, "other")
    producer.send(message("before"))
    eventually(lambda: seen)
    cluster.kill("broker-a")
    cluster.start_broker("broker-a")

    def has_sent():
        try:
            return producer.send(message("after"))
        except Exception:  # noqa: BLE001 - the SDK raises nothing narrower
            return None

    eventually(has_sent)
    eventually(lambda: "after" in bodies(seen))
    assert set(bodies(take(simple, 2))) == {"before", "after"}


KEYS = """
servers = { secret = "servers-secret", cluster = true }
shop = { secret = "the-shops-secret", topics = { t = ["send"] } }
billing = { secret = "billings-secret", topics = { t = ["consume"] }, groups = { g = ["consume"] } }
"""


def test_access_keys(empty_cluster, clients, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(KEYS)
    empty_cluster.start_nameserver("--access-file", keys)
    empty_cluster.start_broker("broker-a", f"--set=accessFile={keys}")
    endpoint, shop, billing = (
        empty_cluster.nameserver,
        ("shop", "the-shops-secret"),
        ("billing", "billings-secret"),
    )
    clients.start(Producer, endpoint, ["t"], key=shop).send(message("x"))
    consumer = clients.start(SimpleConsumer, endpoint, "g", {"t": FilterExpression()}, key=billing)
    assert bodies(take(consumer, 1)) == ["x"]
    for key in [billing, ("shop", "a guess"), ()]:
        with pytest.raises(Exception, match="lacks the right send|failed to fetch"):
            clients.start(Producer, endpoint, ["t"], key=key).send(message("y"))


def round_trip(endpoint, roots):
    command = [sys.executable, "round_trip.py", endpoint, "--tls"]
    environment = os.environ | {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(roots)}
    return int(subprocess.check_output(command, env=environment, timeout=2 * PATIENCE_S))


def test_tls_with_the_certificates_that_the_servers_make(two_masters, tmp_path):
    addresses = [two_masters.nameserver, *two_masters.brokers.values()]
    certificates = [ssl.get_server_certificate(tuple(address.split(":"))) for address in addresses]
    (roots := tmp_path / "roots.pem").write_text("".join(certificates))
    assert round_trip(two_masters.nameserver, roots) == 2


def test_tls_with_a_configured_certificate(empty_cluster, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *request, "-out", certificate, "-keyout", key], check=True)
    empty_cluster.start_nameserver("--tls-certificate", certificate, "--tls-key", key)
    empty_cluster.start_broker(
        "broker-a", f"--set=tlsCertificateFile={certificate}", f"--set=tlsKeyFile={key}"
    )
    assert round_trip(empty_cluster.nameserver, certificate) == 1


def test_namespaces_are_kept_apart(capfd, empty_cluster, clients):
    # The server starts here, and not in a fixture, so that `capfd` gets its log.
    dev = empty_cluster
    dev.start_dev()
    producers = {
        namespace: clients.start(Producer, dev.nameserver, ["t"], checker=Checker(), namespace=namespace)
        for namespace in ["staging", "live"]
    }
    for namespace, producer in producers.items():
        producer.send(message(namespace))
    # Nobody ends this transaction, so it arrives only if the check finds its way there and back.
    producers["live"].send(message("kept"), producers["live"].begin_transaction())
    for namespace, expected in [("staging", [b"staging"]), ("live", [b"kept", b"live"])]:
        subscription = {"t": FilterExpression()}
        consumer = clients.start(SimpleConsumer, dev.nameserver, "g", subscription, 1, namespace=namespace)
        taken = take(consumer, len(expected))
        assert sorted(one.body for one in taken) == expected
        assert {(one.namespace, one.topic) for one in taken} == {(namespace, "t")}

    dev.mrmq("topic", "create", "shared")
    with pytest.raises(Exception, match="failed to fetch topic:shared route"):
        producers["staging"].send(message("lost", topic="shared"))
    # The exception leaves the broker's words out, so the broker logs them.
    logged = capfd.readouterr().err
    assert "mrmq topic create staging%shared" in logged and "ignoreNamespaces=true" in logged
