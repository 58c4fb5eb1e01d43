"""`cluster.min_hosts`: hosts leave and return, and an exact run ends with the same bits."""

import json
import os
import signal

import pytest

import isotrain
from isotrain.compose.compose import compose
from isotrain.preflight.plan.fewer_hosts import on_fewer_hosts
from isotrain.runtime.runs.metrics_log import read_metrics
from support.faults import local_plugin
from support.hosts import Hosts, survivors

pytestmark = pytest.mark.slow

# The run stays at a slow pace until the file `go` exists, so that a test can act at any step.
PACED = """
    import pathlib, time

    @hookimpl
    def after_step(metrics, run):
        metrics["ranks"] = run.world_size
        time.sleep(0 if pathlib.Path("go").exists() else 0.5)
"""
EXACT = ["train.exact=true", "train.steps=150", "checkpoint.every=4"]


def ranks_now(folder):
    return [line["ranks"] for line in read_metrics(folder)[-1:]]


@pytest.fixture(scope="module")
def digests(job, tmp_path_factory):
    run = isotrain.train([*job, *EXACT, f"run.dir={tmp_path_factory.mktemp('calm')}"])
    return [line["digest"] for line in run.metrics]


@pytest.mark.parametrize("how", ["unplugged", "killed and stopped"])
def test_three_hosts_lose_one_and_get_it_back(job, digests, tmp_path, how):
    words = [*job, *EXACT, *local_plugin(tmp_path, "paced", PACED), "parallel.zero=3"]
    words += ["cluster.min_hosts=2", f"cluster.timeout={15 if how == 'unplugged' else 200}"]
    with Hosts(3) as hosts:
        if how == "unplugged" and not hosts.isolated:
            pytest.skip("needs network namespaces")

        def start(host):
            return hosts.start(host, [*words, f"run.dir=host{host}"], cwd=tmp_path)

        def wait_for(ranks):
            launchers[0].until(lambda: ranks_now(tmp_path / "host0") == [ranks])

        launchers = [start(host) for host in range(3)]
        launchers[0].until(lambda: len(read_metrics(tmp_path / "host0")) > 5)
        wait_for(3)
        if how == "unplugged":
            hosts.unplug(1)
            wait_for(2)
            hosts.plug_in(1)
        else:
            os.kill(launchers[1].pid, signal.SIGKILL)
            wait_for(2)
            launchers[1] = start(1)
        wait_for(3)
        if how != "unplugged":
            os.kill(launchers[2].pid, signal.SIGTERM)
            assert launchers.pop().wait().status == 75
            wait_for(2)
        (tmp_path / "go").touch()
        ended = [launcher.wait() for launcher in launchers]
    assert [end.status for end in ended] == [0] * len(ended), ended[0].stderr
    assert "Training on 2 of 3 hosts: 0, 2." in ended[0].stderr and not survivors(tmp_path)
    assert [line["digest"] for line in read_metrics(tmp_path / "host0")] == digests
    layout = json.loads((tmp_path / "host0/summary.json").read_text())["layout"]
    assert layout["hosts"] == len(ended)


def test_a_split_shrinks_until_it_divides_the_ranks():
    words = "cluster.hosts=4 cluster.devices=2 parallel.tensor=2 parallel.pipeline=4"
    parallel = on_fewer_hosts(compose(words.split()), 3).parallel
    assert (parallel.tensor, parallel.pipeline) == (2, 3)


def test_a_run_that_does_not_fit_fewer_hosts_takes_the_plans_layout():
    words = "cluster.hosts=4 cluster.memory_gb=0.3 model.config.hidden_size=1024"
    words += " model.config.intermediate_size=2048 plugins.fused_layers.enabled=false"
    config = on_fewer_hosts(compose(words.split()), 2)
    assert config.cluster.hosts == 2 and config.parallel != compose([]).parallel
