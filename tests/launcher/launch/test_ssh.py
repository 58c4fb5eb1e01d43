"""cluster=ssh, against a real sshd."""

import itertools
import json
import os
import signal
import sys

import pytest

from support import daemons
from support.faults import local_plugin
from support.hosts import Launcher, survivors
from support.mishaps import planted
from support.reference import assert_identical, read_metrics

pytestmark = pytest.mark.slow

AWKWARD = "it's $(touch one) `touch two`; touch three"


@pytest.fixture(scope="module")
def ssh_config(tmp_path_factory):
    with daemons.sshd(tmp_path_factory.mktemp("sshd")) as config:
        yield config


@pytest.fixture
def over_ssh(job, ssh_config, tmp_path):
    launchers = []

    def start(*overrides, cwd=tmp_path, **options):
        passed = "cluster.env=[ISOTRAIN_CACHE,CUDA_VISIBLE_DEVICES]"
        cluster = ["cluster=ssh", f"cluster.ssh_config={ssh_config}", passed, "run.dir=run"]
        launchers.append(Launcher(["train", *job, *cluster, *overrides], cwd=cwd, **options))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.close()
    assert not survivors(tmp_path)


def test_a_hostfile_run_stops_on_ctrl_c_and_resumes(
    over_ssh, start, tmp_path, unbroken, ssh_config
):
    workdir = tmp_path / AWKWARD
    workdir.mkdir()
    (workdir / "hostfile").write_text("# two hosts\nnode-a slots=1\nnode-b slots=1\n")
    run = [f"run.dir={AWKWARD}", "cluster.hostfile=hostfile"]
    launcher = over_ssh(*run, *planted("hold", rank=1, step=3), cwd=workdir)
    launcher.until((workdir / "struck").exists)
    os.killpg(launcher.pid, signal.SIGINT)
    launcher.until(lambda: "Stopping" in launcher.stderr)
    (workdir / "go").touch()
    ended = launcher.wait()
    assert ended.status == 75 and "step 1/6" in ended.stderr
    assert "Stopped after step 3" in ended.stderr

    assert start(f"run.dir={workdir / AWKWARD}").wait().status == 0
    assert_identical(workdir / AWKWARD, unbroken)
    for place in (tmp_path, ssh_config.parent):
        assert not {"one", "two", "three"} & {path.name for path in place.rglob("*")}


def test_one_hosts_failure_stops_all_and_shows_no_secret(over_ssh, tmp_path):
    token = "hf_0123456789abcdefghij"
    overrides = ["cluster.nodes=[node-a,node-b]", "cluster.env=[HF_TOKEN,CUDA_VISIBLE_DEVICES]"]
    ended = over_ssh(*overrides, *planted("leak", rank=1), env={"HF_TOKEN": token}).wait()
    assert ended.status == 1 and "Rank 1 on host 1" in ended.stderr
    assert ended.stderr.count("bad token [secret]") == 1
    assert "my token is [secret]" in (tmp_path / "run/logs/rank-1.log").read_text()


def test_nccls_variables_reach_the_hosts_unasked(over_ssh, tmp_path):
    body = """
        @hookimpl
        def report():
            return {name: os.environ.get(name) for name in ("NCCL_DEBUG", "OTHER")}
    """
    spy, variables = local_plugin(tmp_path, "spy", body), {"NCCL_DEBUG": "WARN", "OTHER": "1"}
    assert over_ssh("cluster.nodes=[node-a,node-b]", *spy, env=variables).wait().status == 0
    seen = json.loads((tmp_path / "run/summary.json").read_text())["plugins"]["spy"]
    assert seen == {"NCCL_DEBUG": "WARN", "OTHER": None}


def test_a_host_that_is_down_is_named(over_ssh):
    ended = over_ssh("cluster.nodes=[node-a,down]", "cluster.restarts=1").wait()
    assert ended.status == 1 and "Restart 1 of 1" in ended.stderr
    assert "host 1 (down)" in ended.stderr and "Connection refused" in ended.stderr


def test_a_missing_python_says_which_key_to_set(over_ssh, tmp_path):
    ended = over_ssh("cluster.nodes=[node-a]", f"cluster.python=python; touch {tmp_path}/x").wait()
    assert ended.status == 2 and "cluster.python" in ended.stderr
    assert not list(tmp_path.iterdir())


def test_a_login_that_prints_our_mark_or_half_a_message_is_only_noise(over_ssh, tmp_path):
    python = tmp_path / "python"
    noise = """echo 'isotrain: environment loaded'; echo 'isotrain: {"type": "no'"""
    python.write_text(f'#!/bin/sh\n{noise}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    ended = over_ssh("cluster.nodes=[node-a]", f"cluster.python={python}").wait()
    assert ended.status == 0 and "Traceback" not in ended.stderr


def test_killing_the_starter_ends_the_hosts(over_ssh, tmp_path):
    launcher = over_ssh("cluster.nodes=[node-a,node-b]")

    def is_host(process):
        return (
            "ssh_host" in " ".join(process.info["cmdline"] or ()) and process.info["name"] != "ssh"
        )

    launcher.until(lambda: sum(map(is_host, survivors(tmp_path, seconds=0))) == 2)
    os.kill(launcher.pid, signal.SIGKILL)
    assert not survivors(tmp_path)
    assert not (tmp_path / "run/model").exists()


def test_setup_lines_run_first_and_a_failing_one_is_named(over_ssh, tmp_path):
    body = "@hookimpl\ndef after_step(metrics):\n    metrics['set'] = os.environ['MODULE']"
    words = ["cluster.nodes=[node-a]", *local_plugin(tmp_path, "reads", body)]
    ended = over_ssh(*words, "cluster.setup=[cat,false]").wait()
    assert ended.status == 2 and "this line failed: false" in ended.stderr
    assert over_ssh(*words, "cluster.setup=[cat,export MODULE=cuda]").wait().status == 0
    assert read_metrics(tmp_path / "run")[0]["set"] == "cuda"


def test_a_lost_host_is_started_again_while_the_run_goes_on(over_ssh, tmp_path):
    body = """
        import pathlib, time

        @hookimpl
        def after_step(metrics, run):
            metrics["ranks"] = run.world_size
            time.sleep(0.2)
            if run.rank == 1 and run.step == 3 and not pathlib.Path("struck").exists():
                pathlib.Path("struck").touch()
                os.kill(int(os.environ["LAUNCHER"]), signal.SIGKILL)
            if run.rank == 1 and run.step > 4:
                run.request_stop()
    """
    words = ["cluster.nodes=[node-a,node-b]", "cluster.min_hosts=1", "cluster.timeout=20"]
    words += ["cluster.setup=[export LAUNCHER=$$]", "train.steps=1000", "checkpoint.every=2"]
    ended = over_ssh(*words, *local_plugin(tmp_path, "dies", body)).wait()
    assert ended.status == 0, ended.stderr
    ranks = [line["ranks"] for line in read_metrics(tmp_path / "run")]
    assert [count for count, _ in itertools.groupby(ranks)] in ([2, 1, 2], [1, 2])
