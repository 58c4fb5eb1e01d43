"""The memory and the notice that a Slurm job asks for, where the config leaves them open."""

import math
import shutil
import subprocess
from dataclasses import replace

from isotrain.config.schema import Config
from isotrain.launch import worker_calls, workers
from isotrain.launch.clusters.slurm import SlurmConfig
from isotrain.launch.progress import Display
from isotrain.runtime.job import HostNeeds
from isotrain.support.errors import IsotrainError

_LEAST_NOTICE_SECONDS = 120
_WRITE_RATE = 250e6  # A host can write this many bytes a second to a busy shared disk.
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
_ALL = 0  # Slurm reads this amount as all of a node's memory.


def with_needs(config: Config, cluster: SlurmConfig, display: Display) -> SlurmConfig:
    has_memory = bool(_MEMORY_OPTIONS & {name.replace("_", "-") for name in cluster.sbatch})
    if has_memory and cluster.notice:
        return cluster
    try:
        needs = workers.call(worker_calls.host_needs, config, stdout=2)
    except IsotrainError as error:
        display.note(
            f"The job could not be planned here ({str(error).splitlines()[-1]}). Unless they are "
            "set, cluster.sbatch.mem is all of each node's memory, and cluster.notice is 120."
        )
        needs = HostNeeds(_ALL, 0)
    # An earlier save may still be under way when the notice comes.
    seconds = _LEAST_NOTICE_SECONDS + round(2 * needs.checkpoint_bytes / _WRITE_RATE)
    notice = cluster.notice or min(seconds, cluster.minutes * 30)
    memory = {} if has_memory else {"mem": _memory(needs, cluster, display)}
    return replace(cluster, notice=notice, sbatch=cluster.sbatch | memory)


def _memory(needs: HostNeeds, cluster: SlurmConfig, display: Display) -> str:
    wanted = math.ceil(needs.memory_bytes / 2**20)
    # Slurm refuses more than a node has, and a site that does not count memory reports 1 MiB.
    most = _largest_node(cluster)
    if wanted > most:
        display.note(
            f"The job could use {wanted:,} MiB a host, and asks for all {most:,} of a node."
        )
        return str(_ALL)
    return f"{wanted}M" if wanted else str(_ALL)


def _largest_node(cluster: SlurmConfig) -> float:
    """Return the memory of the partition's largest node, in MiB."""
    if not shutil.which("sinfo"):
        return math.inf
    partition = [f"--partition={cluster.partition}"] if cluster.partition else []
    command = ["sinfo", "--noheader", "--Node", "--format=%P %m", *partition]
    lines = subprocess.run(command, capture_output=True, text=True, process_group=0).stdout
    nodes = [line.split() for line in lines.splitlines()]
    # The default partition's name ends in a star.
    sizes = [int(size) for name, size in nodes if partition or name.endswith("*")]
    return max(sizes, default=math.inf)
