"""Stop signals: the run saves, exits 75, and resumes to the bit."""

import os
import signal

import pytest

from support.hosts import survivors
from support.mishaps import planted
from support.reference import assert_identical, read_metrics

pytestmark = pytest.mark.slow


def saved_steps(run):
    return sorted(int(path.name.split("-")[1]) for path in run.glob("checkpoints/step-*"))


def signal_while_held(launcher, folder, send):
    launcher.until((folder / "struck").exists)
    send()
    launcher.until(lambda: "Stopping" in launcher.stderr)
    (folder / "go").touch()
    return launcher.wait()


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGTERM, os.kill), (signal.SIGUSR1, os.kill), (signal.SIGINT, os.killpg)],
)
def test_a_signal_finishes_the_step_and_saves(start, tmp_path, number, send):
    launcher = start(*planted("hold", at="forward", step=3))
    ended = signal_while_held(launcher, tmp_path, lambda: send(launcher.pid, number))
    assert ended.status == 75
    assert "Stopped after step 3" in ended.stderr and "run the same command" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert saved_steps(tmp_path / "run") == [3]


def test_a_signal_to_one_rank_stops_all_and_the_run_resumes(start, tmp_path, unbroken):
    fault = planted("SIGTERM", rank=1, step=2)
    assert start(*fault).wait().status == 75
    assert saved_steps(tmp_path / "run") == [2]
    assert start(*fault).wait().status == 0
    assert_identical(tmp_path / "run", unbroken)


def test_a_scheduler_may_signal_every_process_twice(start, tmp_path):
    def send():
        for process in 2 * survivors(tmp_path, seconds=0):
            process.terminate()

    ended = signal_while_held(start(*planted("hold", step=2)), tmp_path, send)
    assert ended.status == 75
    assert saved_steps(tmp_path / "run") == [2]


def test_a_signal_leaves_an_evaluation(start, tmp_path, meaning):
    evaluating = [f"data.eval={meaning.data}", "eval.every=2"]
    ended = start(*evaluating, *planted("SIGUSR1", at="eval", rank=1, step=2)).wait()
    assert ended.status == 75
    assert saved_steps(tmp_path / "run") == [2]
    assert "eval_loss" not in read_metrics(tmp_path / "run")[-1]


@pytest.mark.parametrize("stage", ["preflight", "loading"])
def test_a_signal_before_training_does_not_wait(start, tmp_path, stage):
    launcher = start(*planted("hold", at=stage))
    launcher.until((tmp_path / "struck").exists)
    os.kill(launcher.pid, signal.SIGTERM)
    assert launcher.wait().status == 75
    assert (tmp_path / "run").exists() == (stage == "loading")


def test_a_second_ctrl_c_does_not_wait_for_the_step(start, tmp_path):
    launcher = start(*planted("hold", step=2))
    launcher.until((tmp_path / "struck").exists)
    os.killpg(launcher.pid, signal.SIGINT)
    launcher.until(lambda: "Stopping" in launcher.stderr)
    os.killpg(launcher.pid, signal.SIGINT)
    ended = launcher.wait()
    assert ended.status == 75 and "Stopped at once" in ended.stderr
    assert saved_steps(tmp_path / "run") == []
