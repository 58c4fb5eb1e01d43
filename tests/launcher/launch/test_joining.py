"""Started by torchrun, deepspeed or srun, Isotrain joins that job."""

import sys

import pytest

from isotrain import UserError
from isotrain.compose.compose import compose
from isotrain.launch.nodes import first_node, node_of, outer_node
from support.hosts import Launcher, free_port, survivors
from support.reference import assert_identical

pytestmark = pytest.mark.slow

TORCH = {"MASTER_ADDR": "head", "MASTER_PORT": "29500", "WORLD_SIZE": "8"}
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_processes_of_torchrun_join_one_run(job, tmp_path, unbroken):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "isotrain"]
    with Launcher(["train", *job, "run.dir=run"], cwd=tmp_path, command=command) as launcher:
        ended = launcher.wait()
    assert ended.status == 0 and ended.stdout.count("The model is in") == 1
    assert_identical(tmp_path / "run", unbroken)
    assert not survivors(tmp_path)


def test_processes_started_as_deepspeed_does_join_one_run(job, tmp_path, unbroken):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": "2", "LOCAL_SIZE": "2"}

    def process(rank):
        arguments = [f"--local_rank={rank}", "train", *job, "run.dir=run"]
        return Launcher(arguments, cwd=tmp_path, env=shared | {"RANK": rank, "LOCAL_RANK": rank})

    with process("0") as first, process("1") as second:
        assert (first.wait().status, second.wait().status) == (0, 0)
    assert_identical(tmp_path / "run", unbroken)


@pytest.mark.parametrize(
    ("variables", "head"),
    [
        (TORCH | {"RANK": "5", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, "head"),
        (TORCH | {"RANK": "5", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}, "head"),
        (SRUN, "gpu07"),
    ],
)
def test_the_outer_job_sizes_the_cluster(job, monkeypatch, variables, head):
    set_all(monkeypatch, variables)
    config = compose(job)
    node = node_of(config)
    (info,) = node.rank_infos(config, neighbours=4)
    assert (config.cluster.hosts, config.cluster.devices, node.host) == (2, 4, head)
    assert (info.rank, info.world_size, info.local_rank, info.host_rank) == (5, 8, 1, 1)
    with pytest.raises(UserError, match="Remove those keys"):
        compose([*job, "cluster.devices=2"])


def test_one_task_per_node_starts_that_nodes_devices(job, monkeypatch):
    task = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
    set_all(monkeypatch, SRUN | task | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"})
    config = compose([*job, "cluster.devices=3"])
    assert [info.rank for info in node_of(config).rank_infos(config, neighbours=1)] == [3, 4, 5]


def test_a_batch_script_or_an_interactive_shell_is_no_job_to_join():
    assert outer_node({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None
    assert outer_node(SRUN | {"SLURM_STEP_ID": "4294967290"}) is None


@pytest.mark.parametrize("change", [{"SLURM_STEP_TASKS_PER_NODE": "5,3"}, {"SLURM_LOCALID": "2"}])
def test_uneven_or_cyclic_tasks_are_refused(change):
    with pytest.raises(UserError, match="same number of processes"):
        outer_node(SRUN | change)


def test_the_first_node_of_a_list():
    lists = ["a", "a,b", "gpu[007-009,012],cpu3", "x,y[1-2]", "r[1-2]n[03,05]"]
    assert list(map(first_node, lists)) == ["a", "a", "gpu007", "x", "r1n03"]


POD = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_NPROC_PER_NODE": "8"}
POD |= {"PET_MASTER_ADDR": "job-master-0", "PET_MASTER_PORT": "23456"}
PYTORCH_JOB = {"WORLD_SIZE": "16", "RANK": "1", "MASTER_ADDR": "job-master-0", "MASTER_PORT": "1"}


@pytest.mark.parametrize("variables", [POD, POD | PYTORCH_JOB], ids=["TrainJob", "PyTorchJob"])
def test_kubeflows_pods_are_hosts(monkeypatch, variables):
    set_all(monkeypatch, variables)
    config = compose([])
    assert (config.cluster.hosts, config.cluster.devices, config.cluster.host_rank) == (2, 8, 1)
    assert (node_of(config).host, node_of(config).port) == ("job-master-0", 23456)
    assert compose(["cluster.devices=4"]).cluster.devices == 4
    monkeypatch.setenv("PET_NNODES", "1:4")
    with pytest.raises(UserError, match="elastic job"):
        compose([])
