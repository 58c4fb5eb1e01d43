"""A cluster from another package, which uses only what `isotrain` exports."""

import pytest

import isotrain
from isotrain.compose.compose import compose
from isotrain.runtime.runs.naming import default_run_dir
from support.hosts import free_port
from support.mishaps import planted
from support.plugin_packages import install, refusal
from support.reference import assert_identical

pytestmark = pytest.mark.slow

NICE = """
import subprocess
from dataclasses import replace
from isotrain import ClusterConfig

@dataclass(frozen=True)
class Nice(ClusterConfig):
    levels: list[int] = option([0], "Each host's niceness.", mark=Mark.NEITHER)

    def sized(self, hosts, devices):
        return replace(self, hosts=hosts or len(self.levels))

    def check(self, config):
        return ["Only root may use cluster.levels below 0."] if min(self.levels) < 0 else []

    def start(self, launcher):
        hosts = [
            subprocess.Popen(["nice", f"-n{level}", *launcher.command(rank, self.address)])
            for rank, level in enumerate(self.levels)
        ]
        statuses = [host.wait() for host in hosts]
        return launcher.result(statuses[0])
"""


@pytest.fixture
def nice(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    install(monkeypatch, tmp_path, "nice", NICE, member=("cluster", "Nice"))
    return ["cluster=nice", "cluster.levels=[0,1]", f"cluster.address=127.0.0.1:{free_port()}"]


def test_its_hosts_stop_and_resume_to_the_same_bits(nice, job, unbroken):
    words = [*job, *nice, *planted("SIGTERM", rank=1, step=2), "run.dir=run"]
    with pytest.raises(isotrain.RunStopped):
        isotrain.train(words)
    result = isotrain.train(words)
    assert result.summary
    assert_identical(result.dir, unbroken)


def test_it_has_its_own_options_size_and_checks(nice):
    config = compose(nice)
    assert (config.cluster.name, config.cluster.hosts, config.cluster.levels) == ("nice", 2, [0, 1])
    assert default_run_dir(config) == default_run_dir(compose([*nice, "cluster.levels=[2,3]"]))
    assert "Only root" in refusal("cluster=nice", "cluster.levels=[-1]")
    assert "numbers the hosts" in refusal(*nice, "cluster.host_rank=1")
    assert "cluster=nice" in refusal("cluster.levels=[0]")


def test_one_that_cannot_start_hosts_is_refused(monkeypatch, tmp_path):
    code = "import isotrain\n@dataclass(frozen=True)\nclass Idle(isotrain.ClusterConfig): pass"
    install(monkeypatch, tmp_path, "idle", code, member=("cluster", "Idle"))
    with pytest.raises(isotrain.UserError, match="cluster=idle cannot start hosts"):
        isotrain.train(["cluster=idle", f"run.dir={tmp_path / 'run'}"])
