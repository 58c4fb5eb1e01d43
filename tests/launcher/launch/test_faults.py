"""A rank or the launcher fails, on one host."""

import os
import signal

import pytest

from support.faults import local_plugin
from support.hosts import ISOTRAIN, survivors
from support.mishaps import planted
from support.reference import assert_identical

pytestmark = pytest.mark.slow


def test_an_error_is_shown_once_and_secrets_are_not(start, tmp_path):
    token = "hf_0123456789abcdefghij"
    ended = start(*planted("leak", rank=1), env={"HF_TOKEN": token}).wait()
    assert ended.status == 1
    assert ended.stderr.count("bad token [secret]") == 1
    assert "Rank 1 (step 2, after the step)" in ended.stderr
    assert "run/logs/rank-1.log" in ended.stderr
    assert "Rank 0" not in ended.stderr
    log = (tmp_path / "run/logs/rank-1.log").read_text()
    assert "my token is [secret]" in log and "Traceback" in log
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(token.encode() in path.read_bytes() for path in files)


def test_a_user_error_keeps_its_status_and_is_not_restarted(start, tmp_path):
    ended = start(*planted("refuse", at="forward", rank=1), "cluster.restarts=2").wait()
    assert ended.status == 2
    assert ended.stderr.count("planted refusal") == 1 and "Traceback" not in ended.stderr
    assert (tmp_path / "struck").read_text().count("struck") == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("SIGKILL", "killed by SIGKILL"), ("segfault", "killed by SIGSEGV"), ("exit", "status 0")],
)
def test_a_dead_rank_is_named_and_its_peer_is_not(start, fault, cause):
    ended = start(*planted(fault, at="forward", rank=1)).wait()
    assert ended.status == 1
    assert "Rank 1 (step 2, forward and backward)" in ended.stderr and cause in ended.stderr
    assert "Rank 0" not in ended.stderr and "Traceback" not in ended.stderr


def test_out_of_memory_names_settings_and_is_not_restarted(start):
    ended = start(*planted("allocate"), "cluster.restarts=2").wait()
    assert ended.status == 1
    assert "ran out of memory" in ended.stderr and "train.micro_batch" in ended.stderr
    assert "Restart" not in ended.stderr and "Traceback" not in ended.stderr


def test_a_rank_killed_in_mid_save_restarts_by_itself(start, tmp_path, unbroken):
    fault = planted("SIGKILL", at="save", rank=1, step=4, once=True)
    ended = start(*fault, "checkpoint.every=2", "cluster.restarts=1").wait()
    assert ended.status == 0
    assert "Restart 1 of 1" in ended.stderr and "Resuming after step 2" in ended.stderr
    assert_identical(tmp_path / "run", unbroken)


def test_an_error_that_repeats_ends_the_restarts(start, tmp_path):
    ended = start(*planted("raise", at="forward"), "cluster.restarts=5").wait()
    assert ended.status == 1
    assert (tmp_path / "struck").read_text().count("struck") == 2


def test_a_launcher_killed_in_mid_save_leaves_no_orphan_and_resumes(start, tmp_path, unbroken):
    # Executed afresh, so that the server that clears up is the one that users get.
    fault = planted("spawn", at="save", step=4, once=True)
    launcher = start(*fault, "checkpoint.every=2", command=ISOTRAIN)
    launcher.until(lambda: any(p.info["name"] == "sleep" for p in survivors(tmp_path, seconds=0)))
    second = start().wait()
    assert second.status == 2 and "Another launch is running" in second.stderr
    os.killpg(launcher.pid, signal.SIGKILL)
    assert launcher.wait().status == -signal.SIGKILL
    assert not survivors(tmp_path)
    ended = start().wait()
    assert ended.status == 0 and "Resuming after step 2" in ended.stderr
    assert_identical(tmp_path / "run", unbroken)


def test_a_killed_launcher_takes_a_stopped_rank_with_it(start, tmp_path):
    launcher = start(*planted("SIGSTOP", at="forward", rank=1))
    launcher.until((tmp_path / "struck").exists)
    launcher.until(
        lambda: any(p.info["status"] == "stopped" for p in survivors(tmp_path, seconds=0))
    )
    os.kill(launcher.pid, signal.SIGKILL)
    assert not survivors(tmp_path)


@pytest.mark.parametrize(("fault", "state"), [("hold", "hangs at"), ("SIGSTOP", "is stopped")])
def test_a_hung_rank_is_named_and_its_waiting_peer_is_not(start, fault, state):
    ended = start(*planted(fault, at="forward", rank=1), "cluster.timeout=6").wait()
    assert ended.status == 1
    assert f"Rank 1 (step 2, forward and backward) {state}" in ended.stderr
    assert "Rank 0" not in ended.stderr and "cluster.timeout=6" in ended.stderr


def test_a_hang_is_blamed_on_the_rank_that_is_behind_in_its_collectives(start, tmp_path):
    # Only ranks on GPUs count their collectives, so the plugin stands in for that.
    body = """
        @hookimpl
        def after_step(run):
            import time

            run.phase.__self__.watch(lambda: {"data": 5 - run.rank})
            time.sleep(600)
    """
    ended = start(*local_plugin(tmp_path, "counts", body), "cluster.timeout=6").wait()
    assert "Rank 1 (step 1, after the step) hangs" in ended.stderr and "Rank 0" not in ended.stderr
