"""cluster=slurm and joining under srun, against a real Slurm of one node."""

import json
import os
import re
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import isotrain
from support import daemons
from support.hosts import ISOTRAIN
from support.mishaps import planted
from support.planning import LLAMA_8B, config_only
from support.reference import assert_identical

pytestmark = pytest.mark.slow

SLURM = ["cluster=slurm", "cluster.gpus=0", "cluster.cpus=4"]


@pytest.fixture(scope="module")
def slurm():
    # pytest's own folders are too deep for the path of a Unix socket.
    with tempfile.TemporaryDirectory() as folder, daemons.slurm(Path(folder)) as cluster:
        yield cluster


def job_of(launcher):
    launcher.until(lambda: "Submitted Slurm job" in launcher.stderr)
    return launcher.stderr.split("Submitted Slurm job ")[1].partition(".")[0]


def test_a_job_saves_and_requeues_at_the_notice_of_its_limit(slurm, start, tmp_path, unbroken):
    launcher = start(*SLURM, *planted("hold", step=3), env=slurm.env)
    job = job_of(launcher)
    launcher.until((tmp_path / "struck").exists)
    slurm(f"scancel --signal=USR2 {job}")
    launcher.until(lambda: "Stopping" in launcher.stderr)
    (tmp_path / "go").touch()
    ended = launcher.wait()
    assert ended.status == 0 and "The model is in run/model" in ended.stdout
    assert "Resuming after step 3" in ended.stderr
    assert "Restarts=1" in slurm(f"scontrol show job {job}")
    assert_identical(tmp_path / "run", unbroken)


def test_setup_lines_run_in_the_job_before_python(slurm, start, tmp_path):
    ended = start(*SLURM, "cluster.setup=[touch loaded,false]", env=slurm.env).wait()
    assert ended.status and "this line failed: false" in ended.stderr
    assert (tmp_path / "loaded").exists() and not (tmp_path / "run/metrics.jsonl").exists()


def test_a_job_that_cannot_save_in_time_still_requeues(slurm, start, tmp_path, unbroken):
    stuck = [*planted("hold", step=3, once="true"), "checkpoint.every=2", "cluster.notice=4"]
    launcher = start(*SLURM, *stuck, env=slurm.env)
    job = job_of(launcher)
    launcher.until((tmp_path / "struck").exists)
    slurm(f"scancel --signal=USR2 {job}")
    launcher.until(lambda: "The time limit is near" in launcher.stderr)
    launcher.until(lambda: "Restarts=1" in slurm(f"scontrol show job {job}"))
    (tmp_path / "go").touch()
    assert launcher.wait().status == 0
    assert_identical(tmp_path / "run", unbroken)


def test_a_job_that_has_saved_nothing_by_its_limit_is_not_requeued(slurm, start, tmp_path):
    launcher = start(*SLURM, *planted("hold", step=3), "cluster.notice=2", env=slurm.env)
    job = job_of(launcher)
    launcher.until((tmp_path / "struck").exists)
    slurm(f"scancel --signal=USR2 {job}")
    launcher.until(lambda: "has saved nothing within its time limit" in launcher.stderr)
    assert "Restarts=0" in slurm(f"scontrol show job {job}")
    slurm(f"scancel {job}")
    (tmp_path / "go").touch()
    assert launcher.wait().status != 0


def test_a_large_job_asks_for_the_memory_and_the_notice_of_its_saves(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)  # no sinfo limits the request
    words = ["recipe=llama3-8b", *config_only(tmp_path / "model", **LLAMA_8B), "cluster=slurm"]
    isotrain.train(
        [*words, "cluster.print_script=true", "cluster.gpus=h100:8", f"run.dir={tmp_path / 'run'}"]
    )
    options = dict(re.findall(r"#SBATCH --([\w-]+)=(\S+)", capfd.readouterr().out))
    saved = 12 * 8.03e9
    assert 1.25 * saved < int(options["mem"].removesuffix("M")) * 2**20 < 3 * saved
    assert 600 < int(options["signal"].removeprefix("USR2@")) < 1200
    assert options["gpus-per-node"] == "h100:8"


def test_a_preempted_job_saves_and_waits_in_the_queue(slurm, start, tmp_path):
    launcher = start(*SLURM, *planted("hold", step=3), env=slurm.env)
    job = job_of(launcher)
    launcher.until((tmp_path / "struck").exists)
    urgent = slurm("sbatch --parsable -p urgent -c 4 -o /dev/null --chdir=/ --wrap 'sleep 600'")
    try:
        launcher.until(lambda: "Stopping" in launcher.stderr)
        (tmp_path / "go").touch()
        launcher.until(lambda: slurm(f"squeue -h -j {job} -o %T") == "PENDING")
        assert (tmp_path / "run/checkpoints/step-00000003").is_dir()

        second = start(*SLURM, env=slurm.env).wait()
        assert second.status == 2 and f"job {job} for run is still PENDING" in second.stderr

        os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.wait().status == 75
        assert not slurm(f"squeue -h -j {job}")
    finally:
        slurm(f"scancel {urgent}")


def test_a_refused_job_leaves_no_folder(slurm, start, tmp_path):
    ended = start(*SLURM, "cluster.partition=nowhere", env=slurm.env).wait()
    assert ended.status == 2 and "nvalid partition" in ended.stderr
    assert not list(tmp_path.iterdir())


def test_tasks_of_srun_join_one_run(slurm, start, tmp_path, unbroken):
    ended = start(command=["srun", "--ntasks=2", *ISOTRAIN], env=slurm.env).wait()
    assert ended.status == 0 and ended.stdout.count("The model is in") == 1
    assert_identical(tmp_path / "run", unbroken)


def test_the_printed_script_holds_values_as_text(job, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abcdefghij")
    name = "it's $(touch one)\n`touch two`; touch three"
    options = ["cluster.hosts=3", "cluster.devices=2", "cluster.sbatch.comment=a $(b); c"]
    run = [f"run.name={name}", f"run.dir={tmp_path}/a $(b)"]
    isotrain.train([*job, "cluster=slurm", "cluster.print_script=true", *options, *run])
    script = capfd.readouterr().out
    for option in ("nodes=3", "gpus-per-node=2", "requeue", "comment='a $(b); c'"):
        assert f"#SBATCH --{option}\n" in script
    export, command = (line for line in script.splitlines() if line and not line.startswith("#"))
    words = shlex.split(command)
    assert export == "export SUBMITIT_EXECUTOR=slurm" and shlex.join(words) == command
    assert sys.executable in words and json.loads(words[-1])["config"]["run"]["name"] == name
    assert os.environ["HF_TOKEN"] not in script and not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", ["a\ntouch b", "100%j", "it's"])
def test_a_folder_that_sbatch_would_misread_is_refused(job, tmp_path, folder):
    with pytest.raises(isotrain.UserError, match="Slurm cannot log to"):
        isotrain.train([*job, *SLURM, "cluster.print_script=true", f"run.dir={tmp_path / folder}"])
