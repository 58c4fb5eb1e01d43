"""cluster.one_machine: every host of a run, here."""

from dataclasses import replace

import pytest

from isotrain.compose.compose import compose
from isotrain.flow import attempt
from isotrain.launch.failures import Failure
from isotrain.launch.host import Launcher
from isotrain.launch.one_machine import run_all_hosts
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals
from support.mishaps import planted
from support.reference import assert_identical

pytestmark = pytest.mark.slow


def test_its_hosts_restart_together(start, tmp_path, unbroken):
    hosts = [
        "cluster.hosts=2",
        "cluster.devices=1",
        "cluster.one_machine=true",
        "cluster.restarts=1",
    ]
    ended = start(*hosts, *planted("SIGKILL", rank=1, step=3, once="true")).wait()
    assert ended.status == 0 and "Rank 1 on host 1" in ended.stderr
    assert_identical(tmp_path / "run", unbroken)


def test_hosts_that_would_train_on_different_devices_are_refused(job, tmp_path):
    class Mixed(Launcher):
        def prepare(self, prepare, config):
            found = super().prepare(prepare, config)
            device = "cuda" if config.cluster.host_rank else "cpu"
            return replace(found, facts=replace(found.facts, device=device))

    config = compose([*job, "cluster.hosts=2"])
    launcher = Mixed(config, tmp_path, attempt, StopSignals(), Display(True))
    with pytest.raises(Failure, match="Host 0 would train on cpu, and host 1 on cuda"):
        run_all_hosts(launcher)
