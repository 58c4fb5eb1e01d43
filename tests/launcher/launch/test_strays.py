"""Callers that are not the run's hosts stop nothing and learn no config value."""

import contextlib
import json
import socket

import pytest

from isotrain.compose.compose import compose
from isotrain.launch import handshake
from isotrain.launch.network import GREETING
from support.hosts import PATIENCE, Hosts, listening_addresses
from support.mishaps import planted

pytestmark = pytest.mark.slow

PRIVATE = "optimizer.lr=0.00123456"
HTTP = b"GET / HTTP/1.1\r\n\r\n"


@pytest.fixture
def hosts():
    with Hosts(2, isolate=False) as hosts:
        yield hosts


@pytest.fixture
def start_host(hosts, job, tmp_path):
    return lambda host, *extra: hosts.start(host, [*job, PRIVATE, *extra], cwd=tmp_path)


def waiting(launcher):
    launcher.until(lambda: "Waiting at" in launcher.stderr)
    return launcher


def connect(hosts, data):
    host, port = hosts.address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=PATIENCE)
    connection.sendall(data)
    return connection


def heard(connection):
    """All that host 0 sends before it hangs up."""
    text = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while more := connection.recv(1 << 16):
            text += more
    return text.decode()


def is_only_a_challenge(text):
    return json.loads(text.removeprefix(GREETING.decode())).keys() == {"type", "challenge"}


def said(*events):
    return GREETING + b"".join(json.dumps(event).encode() + b"\n" for event in events)


def test_strays_at_the_rendezvous(hosts, start_host, job):
    first = waiting(start_host(0))
    hello = {"type": "hello", **handshake.introduction(compose([*job, "cluster.hosts=2"]))}
    failed = {"type": "failed", "failure": {"message": "Stop."}}
    strays = [
        HTTP,
        GREETING + b"not JSON\n",
        said([1]),
        said(hello | {"node_rank": 99}, failed),
        said(hello | {"node_rank": -1}),
        said(hello | {"node_rank": 0}),
        said(hello | {"node_rank": [1]}),
        said(hello | {"node_rank": 1, "config": {"cluster.hosts": "2"}}, failed),
        said(hello | {"node_rank": 1, "config": None}),
        said({"type": "hello", "node_rank": 1}),
    ]
    answers = [heard(connect(hosts, stray)) for stray in strays]
    silent = connect(hosts, said(failed))  # It stays for the whole run, with no introduction.

    other = start_host(1, "cluster.hosts=100", "cluster.host_rank=99", "optimizer.lr=0.5").wait()
    assert other.status == 2 and "is not a host of the run" in other.stderr

    second = start_host(1)
    assert (first.wait().status, second.wait().status) == (0, 0)
    assert "Turned away a caller from 127.0.0.1" in first.stderr
    assert "Traceback" not in first.stderr
    assert not [text for text in (*answers, other.stderr) if "0.00123456" in text]
    assert is_only_a_challenge(heard(silent))


def test_a_stray_does_not_hear_how_the_hosts_configs_differ(hosts, start_host):
    first = waiting(start_host(0))
    silent = connect(hosts, GREETING)
    second = start_host(1, "optimizer.lr=0.5")
    for ended in (first.wait(), second.wait()):
        assert ended.status == 2 and "optimizer.lr: 0.00123456 on host 0" in ended.stderr
    assert is_only_a_challenge(heard(silent))


def test_a_second_host_1_is_turned_away_and_the_first_stays(job, tmp_path):
    with Hosts(3, isolate=False) as hosts:
        first = waiting(hosts.start(0, job, cwd=tmp_path))
        twins = [hosts.start(1, job, cwd=tmp_path) for _ in range(2)]
        first.until(lambda: "Turned away" in first.stderr)
        others = [first, hosts.start(2, job, cwd=tmp_path)]
        admitted, refused = sorted((twin.wait() for twin in twins), key=lambda ended: ended.status)
        assert [admitted.status, *(launcher.wait().status for launcher in others)] == [0, 0, 0]
    assert refused.status == 2 and "Two launchers say that they are host 1" in refused.stderr


def test_a_health_check_on_the_ranks_ports_does_not_stop_the_training(start, tmp_path):
    launcher = start(*planted("hold"))
    launcher.until((tmp_path / "struck").exists)
    addresses = listening_addresses(tmp_path)
    assert addresses
    for address in addresses:
        with socket.create_connection(address) as connection:
            connection.sendall(HTTP)
    (tmp_path / "go").touch()
    assert launcher.wait().status == 0


def test_a_caller_that_knows_the_config_needs_the_token_too(hosts, start_host, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_TOKEN", "ours")
    first = waiting(start_host(0))
    for token in ("", "theirs"):
        monkeypatch.setenv("ISOTRAIN_TOKEN", token)
        other = start_host(1).wait()
        assert other.status == 2 and "does not have the ISOTRAIN_TOKEN" in other.stderr
    monkeypatch.setenv("ISOTRAIN_TOKEN", "ours")
    second = start_host(1)
    assert (first.wait().status, second.wait().status) == (0, 0)
