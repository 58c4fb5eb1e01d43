"""`launch` on one host, called from Python."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import isotrain
from isotrain.support import machine
from support.faults import local_plugin
from support.hosts import listening_addresses
from support.mishaps import planted
from support.reference import assert_identical

pytestmark = pytest.mark.slow


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "moved")


def test_a_finished_run_says_so_and_changes_nothing(job, copy, capfd):
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    handler = signal.getsignal(signal.SIGTERM)
    result = isotrain.train([*job, f"run.dir={copy}"])
    assert result.dir == copy and result.summary
    assert "This run is finished" in capfd.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == before
    assert signal.getsignal(signal.SIGTERM) == handler


def test_an_export_that_was_cut_short_is_done_again(job, copy, unbroken):
    (copy / ".unfinished").touch()
    (copy / "model/model.safetensors").write_bytes(b"from before the run was extended")
    isotrain.train([*job, "cluster.devices=2", f"run.dir={copy}"])
    assert_identical(copy, unbroken)
    assert not (copy / ".unfinished").exists()


def test_two_runs_at_once_do_not_clash(job, tmp_path, unbroken):
    commands = [[*job, "cluster.devices=2", f"run.dir={tmp_path / name}"] for name in "ab"]
    with ThreadPoolExecutor() as threads:
        for result in list(threads.map(isotrain.train, commands)):
            assert_identical(result.dir, unbroken)


def test_a_run_on_one_host_listens_on_loopback_only(start, tmp_path):
    start(*planted("hold")).until((tmp_path / "struck").exists)
    addresses = {address.ip for address in listening_addresses(tmp_path)}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_a_kill_by_the_kernel_is_out_of_memory(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "oom_kills", itertools.count().__next__)
    with pytest.raises(isotrain.RunFailed, match=r"(?s)ran out of memory.*train\.micro_batch"):
        isotrain.train([*job, *planted("SIGKILL"), "cluster.restarts=3"])
    assert (tmp_path / "struck").read_text().count("struck") == 1


def test_a_secret_in_the_config_is_refused(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "k0123456789abcdefghij")
    with pytest.raises(isotrain.UserError, match=r"run.name holds the value of \$WANDB_API_KEY"):
        isotrain.train([*job, "run.name=${oc.env:WANDB_API_KEY}", f"run.dir={tmp_path}/run"])
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_ranks_start_cold_where_there_is_a_gpu(job, tmp_path, monkeypatch):
    monkeypatch.setenv("SOFT_CUDA_DRIVER", "1")
    command = [sys.executable, "-m", "isotrain", "train", *job, f"run.dir={tmp_path}"]
    subprocess.run(command, check=True)
    assert json.loads((tmp_path / "summary.json").read_text())["layout"]["device"] == "cuda"


def test_every_process_group_gets_the_runs_timeout_and_shows_its_count(job, tmp_path):
    body = """
        @hookimpl
        def report(run):
            from isotrain.distributed.deepspeed.backend import collectives_started

            groups = torch.distributed.distributed_c10d._world.pg_map
            limits = [group._get_backend(run.device).options._timeout for group in groups]
            before = collectives_started()
            run.grid.add_up(0)
            started = sum(collectives_started().values()) - sum(before.values())
            return {"seconds": [limit.total_seconds() for limit in limits], "started": started}
    """
    layout = ["cluster.devices=4", "parallel.pipeline=2", "parallel.zero=1", "cluster.timeout=5000"]
    spy = local_plugin(tmp_path, "spy", body)
    seen = isotrain.train([*job, *layout, *spy, f"run.dir={tmp_path / 'run'}"]).summary["plugins"][
        "spy"
    ]
    assert len(seen["seconds"]) > 4 and set(seen["seconds"]) == {5120}
    assert seen["started"] == 1
