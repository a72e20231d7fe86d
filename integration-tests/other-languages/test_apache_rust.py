"""Apache's Rust SDK, unmodified. The program checks what it receives."""

import subprocess

import pytest

from conftest import PATIENCE_S


def run(cluster, endpoint):
    subprocess.run(["apache-rust", endpoint, "t"], check=True, timeout=2 * PATIENCE_S)
    assert [group["lag"] for group in cluster.mrmq("group", "list")] == [0]
    assert cluster.mrmq("transaction", "list") == []


def test_against_dev(dev):
    run(dev, dev.nameserver)


@pytest.mark.parametrize("access_point", [None, "broker-b"])
def test_against_two_masters(two_masters, access_point):
    run(two_masters, two_masters.brokers.get(access_point, two_masters.nameserver))
