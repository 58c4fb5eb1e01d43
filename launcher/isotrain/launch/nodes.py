"""Find a launcher's node rank. There is one launcher per host, or per task under srun."""

import dataclasses
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from isotrain.config.schema import Config
from isotrain.config.sections.cluster import ClusterConfig, split_address
from isotrain.runtime.job import RankInfo
from isotrain.support import machine
from isotrain.support.errors import UserError

_SLURM_LAST_STEP = 0xFFFFFFF0  # Higher numbers are the batch script and the interactive shell.


@dataclass(frozen=True)
class Node:
    """A launcher's place among `count` launchers. Node rank 0 holds the folder and decides."""

    rank: int = 0
    count: int = 1
    per_host: int = 1  # Each host runs this many launchers.
    host: str = "127.0.0.1"  # Host 0 listens at this host and port.
    port: int = 0
    port_in_store: bool = False  # `port` is that of torchrun's store, where host 0 posts its own.
    outer: str | None = None  # The outer launcher that started this process, such as torchrun.
    devices: int | None = None  # The ranks per host that the outer launcher asks for.

    def title(self, node_rank: int) -> str:
        if self.per_host == 1:
            return f"host {node_rank}"
        return f"task {node_rank} on host {node_rank // self.per_host}"

    def rank_infos(self, config: Config, neighbours: int) -> tuple[RankInfo, ...]:
        """This launcher's ranks. `neighbours` counts the launchers on these cores, itself too."""
        cluster = config.cluster
        ranks = cluster.devices // self.per_host
        threads = cluster.threads or max(1, machine.usable_cores() // (ranks * neighbours))
        return tuple(
            RankInfo(
                rank, cluster.world_size, rank % cluster.devices, rank // cluster.devices, threads
            )
            for rank in range(self.rank * ranks, (self.rank + 1) * ranks)
        )


def sized(config: Config, *, hosts_given: bool = False, devices_given: bool = False) -> Config:
    """Fill in the hosts and devices that a host list or an outer launcher implies.

    A count above 1 always counts as given. Calling this twice changes nothing.
    """
    cluster = config.cluster
    hosts = cluster.hosts if hosts_given or cluster.hosts > 1 else None
    devices = cluster.devices if devices_given or cluster.devices > 1 else None
    return dataclasses.replace(config, cluster=cluster.sized(hosts, devices))


def node_of(config: Config) -> Node:
    cluster = config.cluster
    if node := joined_node(cluster):
        return node
    if cluster.hosts == 1 or (cluster.one_machine and cluster.address is None):
        return Node()
    if cluster.address is None:
        raise UserError(
            f"cluster.hosts={cluster.hosts} needs cluster.address=HOST:PORT, where host 0 listens, "
            "and each host's own cluster.host_rank. Or let cluster=ssh or cluster=slurm start "
            "them, or try them all here with cluster.one_machine=true."
        )
    host, port = split_address(cluster.address)
    return Node(cluster.host_rank, cluster.hosts, host=host, port=port)


def joined_node(cluster: ClusterConfig) -> Node | None:
    return outer_node(os.environ) if cluster.address is None else None


def outer_node(environment: Mapping[str, str]) -> Node | None:
    """The node that torchrun, deepspeed or srun gave this process, if it started several."""
    try:
        return _kubeflow_node(environment) or _torch_node(environment) or slurm_node(environment)
    except (KeyError, ValueError) as error:
        raise UserError(
            "This process seems to run under torchrun, deepspeed or srun, but their variables are "
            f"incomplete ({error}). Unset WORLD_SIZE and SLURM_STEP_ID to run on its own."
        ) from None


def _kubeflow_node(environment: Mapping[str, str]) -> Node | None:
    """Kubeflow gives each pod torchrun's settings. Its WORLD_SIZE counts ranks, and not pods."""
    if "PET_NNODES" not in environment or "LOCAL_RANK" in environment:
        return None
    counts = environment["PET_NNODES"].split(":")
    if len(set(counts)) > 1:
        raise UserError(
            f"PET_NNODES={environment['PET_NNODES']} asks for an elastic job. Give it one number "
            "of replicas, or start Isotrain under torchrun."
        )

    ranks = environment.get("PET_NPROC_PER_NODE", "auto")
    node = Node(outer="Kubeflow", devices=int(ranks) if ranks.isdigit() else None)
    if (count := int(counts[0])) == 1:
        return node
    host = environment.get("PET_MASTER_ADDR") or environment["MASTER_ADDR"]
    port = int(environment.get("PET_MASTER_PORT") or environment["MASTER_PORT"])
    rank = int(environment.get("PET_NODE_RANK") or environment["RANK"])
    return dataclasses.replace(node, rank=rank, count=count, host=host, port=port)


def _torch_node(environment: Mapping[str, str]) -> Node | None:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= environment.keys():
        return None
    node_rank, count = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    if count == 1:
        return None
    if stated := environment.get("LOCAL_WORLD_SIZE") or environment.get("LOCAL_SIZE"):
        per_host = int(stated)
    elif "LOCAL_RANK" not in environment:
        per_host = 1  # A cluster's operator, for example, starts one process per machine.
    elif environment["MASTER_ADDR"] in ("localhost", "127.0.0.1", "::1"):
        per_host = count
    else:
        raise KeyError("LOCAL_WORLD_SIZE")
    outer = "torchrun" if "TORCHELASTIC_RUN_ID" in environment else "The outer launcher"
    _check_even(outer, node_rank, count, per_host, int(environment.get("LOCAL_RANK", 0)))
    in_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = "127.0.0.1" if per_host == count else environment["MASTER_ADDR"]
    return Node(node_rank, count, per_host, host, int(environment["MASTER_PORT"]), in_store, outer)


def slurm_node(environment: Mapping[str, str]) -> Node | None:
    step = int(environment.get("SLURM_STEP_ID", -1))
    count = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if not 0 <= step < _SLURM_LAST_STEP or count == 1:
        return None
    node_rank, hosts = int(environment["SLURM_PROCID"]), int(environment["SLURM_STEP_NUM_NODES"])
    if "," in environment.get("SLURM_STEP_TASKS_PER_NODE", "") or count % hosts:
        raise _uneven("srun")
    _check_even("srun", node_rank, count, count // hosts, int(environment["SLURM_LOCALID"]))
    first = "127.0.0.1" if hosts == 1 else first_node(environment["SLURM_STEP_NODELIST"])
    # The port is below Linux's ephemeral range, and differs between jobs that share a node.
    port = 20000 + zlib.crc32(f"{environment['SLURM_JOB_ID']}.{step}".encode()) % 12000
    return Node(
        node_rank,
        count,
        count // hosts,
        host=environment.get("MASTER_ADDR", first),
        port=int(environment.get("MASTER_PORT", port)),
        outer="srun",
    )


def first_node(nodes: str) -> str:
    """`gpu[07-09,12],cpu3` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _check_even(outer: str, node_rank: int, count: int, per_host: int, local: int) -> None:
    if (
        per_host < 1
        or not 0 <= node_rank < count
        or count % per_host
        or node_rank % per_host != local
    ):
        raise _uneven(outer)


def _uneven(outer: str) -> UserError:
    return UserError(
        f"{outer} must start the same number of processes on every host, numbered host by host. "
        "Give it a count per host."
    )
