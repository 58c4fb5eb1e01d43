"""Hosts started by hand. Each has its own folder, as if they shared no disk."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from isotrain.runtime.runs.metrics_log import read_metrics
from support import tiny
from support.hosts import Hosts, survivors
from support.mishaps import planted
from support.reference import assert_follows, assert_identical, plain_loop

pytestmark = pytest.mark.slow
STORED_RUNS = Path(__file__).parents[2] / "stored_runs"


@pytest.fixture
def hosts(tmp_path):
    with Hosts(2) as hosts:
        yield hosts
        assert not survivors(tmp_path)


@pytest.fixture
def both(hosts, job, tmp_path):
    """Starts both hosts. `second` holds overrides for host 1 alone."""

    def both(*overrides, first=(), second=()):
        return [
            hosts.start(host, [*job, f"run.dir=host{host}", *overrides, *extra], cwd=tmp_path)
            for host, extra in enumerate((first, second))
        ]

    return both


def ends(launchers):
    return [launcher.wait() for launcher in launchers]


def test_two_hosts_of_two_devices_follow_the_plain_loop_across_a_resume(both, meaning, tmp_path):
    # Host 1 keeps its own copies of the inputs, under other names.
    model = shutil.copytree(meaning.model, tmp_path / "copy")
    data = shutil.copy(meaning.data, tmp_path / "copy.jsonl")
    copies = [f"model.name={model}", f"data.train={data}"]
    layout = ["cluster.devices=2", "parallel.zero=2", "checkpoint.every=1", "checkpoint.keep=1"]

    stopped = ends(both(*layout, *planted("SIGTERM", rank=3, step=3), second=copies))
    assert [ended.status for ended in stopped] == [75, 75]
    resumed = ends(both(*layout, second=copies))
    assert [ended.status for ended in resumed] == [0, 0]
    assert "Resuming after step 3" in resumed[0].stderr

    run = tmp_path / "host0"
    assert_follows(run, plain_loop(meaning))
    assert json.loads((run / "summary.json").read_text())
    assert len(list(run.glob("checkpoints/*"))) == 1
    assert not (tmp_path / "host1").exists()


def test_a_host_that_cannot_see_a_migrated_run_goes_on_with_its_model(hosts, tmp_path):
    stored = Path(shutil.copytree(STORED_RUNS / "format-1-adam8bit", tmp_path / "copy"))
    words = [*(stored / "command.txt").read_text().split(), "parallel.zero=1"]
    words += [f"model.name={stored / 'base'}", f"data.train={stored / 'chats.jsonl'}"]
    ended = hosts.train(words, [stored / "run", tmp_path / "host1"])
    assert [host.status for host in ended] == [0, 0], ended[0].stderr
    expected = map(json.loads, (stored / "uninterrupted.jsonl").read_text().splitlines())
    found = [line["loss"] for line in read_metrics(stored / "run")]
    assert found == pytest.approx([line["loss"] for line in expected], rel=1e-3)


def test_hosts_share_a_folder_on_loopback_and_find_it_finished(job, tmp_path, unbroken):
    with Hosts(2, isolate=False) as hosts:
        trained = hosts.train(job, [tmp_path, tmp_path])
        again = hosts.train(job, [tmp_path, tmp_path])
    assert [ended.status for ended in trained + again] == [0] * 4
    assert "share no disk" not in trained[0].stderr
    assert "This run is finished" in again[0].stdout
    assert_identical(tmp_path, unbroken)


def test_differing_configs_are_refused_by_key(both, tmp_path):
    for ended in ends(both(second=["optimizer.lr=0.5", "train.seed=3"])):
        assert ended.status == 2
        assert "optimizer.lr: 0.001 on host 0, 0.5 on host 1" in ended.stderr
        assert "train.seed: 0 on host 0, 3 on host 1" in ended.stderr
    assert not list(tmp_path.iterdir())


def test_differing_data_is_refused(both, tmp_path):
    other = tiny.save_rows(tmp_path / "other.jsonl", tiny.make_rows(23, seed=1))
    for ended in ends(both(second=[f"data.train={other}"])):
        assert ended.status == 2 and "The training data on host 1 differs" in ended.stderr


@pytest.mark.parametrize("host", ["first", "second"])
def test_one_hosts_failed_check_stops_both(both, tmp_path, host):
    rows = [{"input_ids": [5, 9999], "labels": [5, 9999]}]
    bad = tiny.save_rows(tmp_path / "bad.jsonl", rows)
    for ended in ends(both(**{host: [f"data.train={bad}"]})):
        assert ended.status == 2 and "9999" in ended.stderr.replace(",", "")


@pytest.mark.parametrize(("fault", "cause"), [("raise", "planted fault"), ("SIGKILL", "SIGKILL")])
def test_a_failure_on_host_1_reaches_both_launchers(both, tmp_path, fault, cause):
    for ended in ends(both(*planted(fault, rank=1))):
        assert ended.status == 1
        assert "Rank 1 on host 1 (step 2" in ended.stderr and ended.stderr.count(cause) == 1
    if fault == "raise":
        assert cause in (tmp_path / "host0/logs/rank-1.log").read_text()


def test_hosts_restart_together(both, tmp_path, unbroken):
    fault = planted("SIGKILL", rank=1, step=4, once=True)
    for ended in ends(both(*fault, "checkpoint.every=1", "cluster.restarts=1")):
        assert ended.status == 0 and "Restart 1 of 1" in ended.stderr
    assert_identical(tmp_path / "host0", unbroken)


def test_a_signal_to_one_host_stops_both(both, tmp_path):
    first, second = both(*planted("hold"))
    first.until((tmp_path / "struck").exists)
    os.kill(second.pid, signal.SIGTERM)
    first.until(lambda: "Stopping" in first.stderr)
    (tmp_path / "go").touch()
    assert [ended.status for ended in ends([first, second])] == [75, 75]
    assert (tmp_path / "host0/checkpoints/step-00000002").is_dir()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_launcher_ends_the_other(both, tmp_path, victim):
    launchers = both(*planted("hold"))
    launchers[0].until((tmp_path / "struck").exists)
    os.kill(launchers[victim].pid, signal.SIGKILL)
    ended = launchers[1 - victim].wait()
    assert ended.status == 1 and f"Host {victim}" in ended.stderr and "died" in ended.stderr


def test_a_hung_rank_on_host_1_is_named(both):
    for ended in ends(both(*planted("hold", at="forward", rank=1), "cluster.timeout=6")):
        assert ended.status == 1
        assert "Rank 1 on host 1 (step 2, forward and backward) hangs" in ended.stderr
        assert "Rank 0" not in ended.stderr


def test_a_vanished_host_ends_both_after_the_timeout(hosts, both, tmp_path):
    if not hosts.isolated:
        pytest.skip("needs network namespaces")
    first, second = both("train.steps=100000", "cluster.timeout=6")
    metrics = tmp_path / "host0/metrics.jsonl"
    first.until(lambda: metrics.exists() and metrics.read_text().count("\n") > 150)
    hosts.unplug(1)
    first, second = ends([first, second])
    assert (first.status, second.status) == (1, 1)
    assert "Host 1" in first.stderr and "Rank 1 on host 1 last stood at: " in first.stderr
    assert "Host 0 was silent for cluster.timeout=6" in second.stderr


def test_hosts_that_never_meet_say_where_they_waited(job, tmp_path):
    with Hosts(2, isolate=False) as hosts, Hosts(2, isolate=False) as other:
        lonely = [*job, "cluster.timeout=1"]
        first, second = ends(
            [hosts.start(0, lonely, cwd=tmp_path), other.start(1, lonely, cwd=tmp_path)]
        )
    assert first.status == 1 and "No word from host 1" in first.stderr
    assert second.status == 1 and f"Could not reach host 0 at {other.address}" in second.stderr


@pytest.mark.parametrize("host", [0, 1])
def test_ctrl_c_does_not_hide_why_a_lone_host_cannot_start(job, tmp_path, host):
    with Hosts(2, isolate=False) as hosts:
        launcher = hosts.start(host, [*job, *planted("refuse", at="preflight")], cwd=tmp_path)
        launcher.until(lambda: "cannot start" in launcher.stderr)
        os.kill(launcher.pid, signal.SIGINT)
        ended = launcher.wait()
    assert ended.status == 2 and "planted refusal" in ended.stderr


def test_a_taken_port_is_refused(job, tmp_path):
    with Hosts(2, isolate=False) as hosts:
        host, port = hosts.address.split(":")
        with socket.create_server((host, int(port))):
            ended = hosts.start(0, job, cwd=tmp_path).wait()
    assert ended.status == 2 and f"cannot listen on {hosts.address}" in ended.stderr
