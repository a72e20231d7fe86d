"""Real servers for the tests."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time

import pytest

# Importing the SDK makes a folder of logs there.
HOME = tempfile.TemporaryDirectory()
os.environ["HOME"] = HOME.name

PATIENCE_S = 60
# Below those that the kernel hands out, so that a port stays free until its server starts, or comes back.
PORTS = iter(range(12_000, 32_000))
QUICK_CHECKS = ["--set", "transactionTimeOut=300", "--set", "transactionCheckInterval=300"]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never became true"
        time.sleep(0.02)
    return outcome


def free_address():
    for port in PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise RuntimeError("no port is free")


class Cluster:
    def __init__(self, directory):
        self.directory, self.nameserver = directory, free_address()
        self.brokers, self.running = {}, {}

    def serve(self, name, *arguments):
        process = self.running[name] = subprocess.Popen(["mrmq", *arguments], stdout=subprocess.PIPE)
        assert process.stdout.readline(), f"{name} did not start"

    def start_nameserver(self, *arguments):
        self.serve("nameserver", "nameserver", "--listen", self.nameserver, *arguments)

    def start_broker(self, name, *arguments):
        address, data = self.brokers.setdefault(name, free_address()), self.directory / name
        own = ["--name", name, "--listen", address, "--data-dir", data, "-n", self.nameserver]
        self.serve(
            name, "broker", *own, "--set", "mappedFileSizeCommitLog=8388608", *QUICK_CHECKS, *arguments
        )

    def start_dev(self):
        self.serve("dev", "dev", "--listen", self.nameserver, "--data-dir", self.directory, *QUICK_CHECKS)

    def kill(self, name):
        process = self.running.pop(name)
        process.kill()
        process.communicate()

    def mrmq(self, *arguments):
        command = ["mrmq", *arguments, "--json", "-n", self.nameserver]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=PATIENCE_S).stdout
        return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def empty_cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    for name in list(cluster.running):
        cluster.kill(name)


@pytest.fixture
def dev(empty_cluster):
    empty_cluster.start_dev()
    return empty_cluster


@pytest.fixture
def two_masters(empty_cluster):
    cluster = empty_cluster
    cluster.start_nameserver()
    cluster.start_broker("broker-a")
    cluster.start_broker("broker-b")
    cluster.mrmq("topic", "create", "t")
    eventually(
        lambda: cluster.mrmq("topic", "update", "t") and len(cluster.mrmq("topic", "describe", "t")) == 8
    )
    return cluster
