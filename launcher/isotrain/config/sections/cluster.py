"""The `cluster` group."""

# ruff: noqa: RUF009  (`_starter` returns a field, as `option` does)

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.config.options import Mark, Member, option

if TYPE_CHECKING:
    from isotrain.config.schema import Config

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
_NODE = re.compile(r"(\w[\w.-]*@)?(\w[\w.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f:.]*:[0-9A-Fa-f.]*)", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_GPUS = re.compile(r"(?:[\w.-]+:)?([0-9]+)", re.ASCII)
_SBATCH_NAME = re.compile(r"[a-z][a-z_-]*")
_SBATCH_VALUE = re.compile(r"[^\x00-\x1f\x7f'\"\\]*")
_SBATCH_OWN = {
    **{"nodes": "cluster.hosts", "time": "cluster.minutes", "signal": "cluster.notice"},
    **{"partition": "cluster.partition", "account": "cluster.account"},
    **{"gpus-per-node": "cluster.gpus", "cpus-per-task": "cluster.cpus"},
    **{"ntasks": "cluster.devices", "ntasks-per-node": "cluster.devices", "array": "-m"},
    **{"output": "run.dir", "error": "run.dir", "open-mode": "run.dir", "job-name": "run.name"},
    **{"wrap": "a batch script of your own", "wait": "cluster.wait"},
}


@dataclass(frozen=True)
class ClusterConfig(Member):
    name: str = option("local", "How hosts start.", mark=Mark.LAYOUT, per_host=True)
    devices: int = option(1, "Processes per host.", mark=Mark.LAYOUT, minimum=1)
    hosts: int = option(1, "Number of hosts.", mark=Mark.LAYOUT, minimum=1)
    host_rank: int = option(0, "This host's number.", mark=Mark.LAYOUT, minimum=0, per_host=True)
    address: str | None = option(None, "`host:port` of host 0.", mark=Mark.LAYOUT, per_host=True)
    threads: int | None = option(
        None,
        "CPU threads per rank. Default: this host's cores, shared among its ranks.",
        mark=Mark.LAYOUT,
        minimum=1,
        per_host=True,
    )
    memory_gb: float | None = option(
        None, "Memory per device, in GiB. Default: measured.", mark=Mark.LAYOUT, above=0
    )
    timeout: float = option(
        1800.0,
        "Seconds that a rank or host may stay silent.",
        mark=Mark.NEITHER,
        above=0,
        maximum=1_000_000,
    )
    one_machine: bool = option(
        False,
        "Without `address`, start all the hosts on this machine's CPU, to try a layout out.",
        mark=Mark.NEITHER,
        per_host=True,
    )
    restarts: int = option(0, "Times to resume after a failure.", mark=Mark.NEITHER, minimum=0)

    @property
    def world_size(self) -> int:
        return self.hosts * self.devices


def _starter(default: Any, help: str, **limits: Any) -> Any:
    """A key that only the machine that starts the hosts reads."""
    return option(default, help, mark=Mark.NEITHER, per_host=True, **limits)


@dataclass(frozen=True)
class SshConfig(ClusterConfig):
    name: str = option("ssh", "How hosts start.", mark=Mark.LAYOUT, per_host=True)
    nodes: list[str] = _starter([], "The hosts, as ssh names them. The first is host 0.")
    hostfile: str | None = _starter(None, "A DeepSpeed hostfile, in place of `nodes`.")
    python: str | None = _starter(None, "Python on the hosts. Default: the path of this one.")
    workdir: str | None = _starter(None, "Working directory on the hosts. Default: this one.")
    env: list[str] = _starter([], "Environment variables to pass to the hosts, besides `NCCL_*`.")
    ssh_config: str | None = _starter(None, "A file for `ssh -F`: ports, users, keys.")


@dataclass(frozen=True)
class SlurmConfig(ClusterConfig):
    name: str = option("slurm", "How hosts start.", mark=Mark.LAYOUT, per_host=True)
    partition: str | None = _starter(None, "The partition. Default: the cluster's.")
    account: str | None = _starter(None, "The account to charge.")
    minutes: int = _starter(240, "Time limit. A run that needs longer is requeued.", minimum=1)
    gpus: int | str | None = _starter(
        None, "GPUs per host, such as `8` or `h100:8`. Default: `devices`; 0 for CPUs.", minimum=0
    )
    cpus: int | None = _starter(None, "CPUs per host. Default: 4 per device.", minimum=1)
    notice: int | None = _starter(
        None,
        "Seconds before the time limit at which to save. Default: 120, and more for a large model.",
        minimum=1,
        maximum=65535,
    )
    requeues: int = _starter(20, "Times to requeue after pre-emption or the limit.", minimum=0)
    sbatch: dict[str, Any] = _starter({}, "More sbatch options, such as `mem` or `qos`.")
    wait: bool = _starter(True, "Follow the job to its end. False returns once it is queued.")
    print_script: bool = _starter(False, "Print the batch script, and submit nothing.")

    @property
    def on_gpus(self) -> bool:
        """Some sites give GPUs only through `gres`."""
        return self.gpus != 0 or "gpu" in str(self.sbatch.get("gres", ""))


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(
            f"cluster.address={address} is not HOST:PORT with a port from 1 to 65535. "
            "Write it like 10.0.0.1:29500, node1:29500 or [fd00::1]:29500."
        )
    return match[1] or match[2], int(match[3])


def ssh_nodes(cluster: SshConfig) -> list[tuple[str, int | None]]:
    """Each host's name, and its slots if a hostfile gives them. Raises ValueError."""
    if bool(cluster.nodes) == bool(cluster.hostfile):
        raise ValueError(
            "cluster=ssh needs its hosts once: either cluster.nodes=[a,b] or cluster.hostfile=FILE."
        )
    if cluster.hostfile:
        return _read_hostfile(cluster.hostfile)
    for node in cluster.nodes:
        if not _NODE.fullmatch(node):
            raise ValueError(
                f"cluster.nodes has {node!r}, which is not a host name or USER@HOST. "
                "Ports and other options go in cluster.ssh_config."
            )
    return [(node, None) for node in cluster.nodes]


def _read_hostfile(path: str) -> list[tuple[str, int | None]]:
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise ValueError(f"Cannot read cluster.hostfile={path}: {cause}.") from None
    nodes: dict[str, int | None] = {}
    for number, line in enumerate(lines, 1):
        if not (words := line.partition("#")[0].split()):
            continue
        slots = re.fullmatch(r"(?:slots=([1-9][0-9]*))?", " ".join(words[1:]))
        if not slots or not _NODE.fullmatch(words[0]):
            raise ValueError(f"{path}, line {number}: expected a line like `node1 slots=8`.")
        if words[0] in nodes:
            raise ValueError(f"{path}, line {number}: {words[0]} is listed twice. Remove one.")
        nodes[words[0]] = int(slots[1]) if slots[1] else None
    if not nodes:
        raise ValueError(f"{path} lists no host. Add a line like `node1 slots=8` for each.")
    return list(nodes.items())


def check_cluster(config: "Config") -> list[str]:
    """Mistakes in `cluster.*`, once `isotrain.launch.nodes.sized` has counted the hosts."""
    cluster = config.cluster
    messages = []
    if cluster.address is not None:
        try:
            split_address(cluster.address)
        except ValueError as error:
            messages.append(str(error))
    if cluster.name != "local" and cluster.host_rank:
        messages.append(f"cluster={cluster.name} numbers the hosts. Remove cluster.host_rank.")
    elif cluster.host_rank >= cluster.hosts:
        messages.append(
            f"cluster.host_rank={cluster.host_rank} is not among cluster.hosts={cluster.hosts}. "
            "Hosts count from 0, and each needs the total in cluster.hosts."
        )
    elif cluster.address is not None and cluster.hosts == 1 and cluster.name != "slurm":
        messages.append(
            "cluster.address is set, but cluster.hosts is 1. Give the number of hosts, "
            "or remove the address."
        )
    if isinstance(cluster, SshConfig):
        messages += _check_ssh(cluster)
    if isinstance(cluster, SlurmConfig):
        messages += _check_slurm(cluster)
    return messages


def _check_ssh(cluster: SshConfig) -> list[str]:
    messages = [
        f"cluster.env has {name.partition('=')[0]!r}{' with a value' * ('=' in name)}. "
        "List only names; the values come from this shell."
        for name in cluster.env
        if not _VARIABLE.fullmatch(name)
    ]
    if re.search(r"[\x00-\x1f\\!]|^-", cluster.python or ""):  # shells quote these differently
        messages.append(f"cluster.python={cluster.python!r} must be the plain path of a Python.")
    if cluster.ssh_config and not Path(cluster.ssh_config).expanduser().is_file():
        messages.append(f"cluster.ssh_config={cluster.ssh_config} is not a file.")
    try:
        nodes = ssh_nodes(cluster)
    except ValueError as error:
        return [*messages, str(error)]
    if cluster.hosts > len(nodes):
        messages.append(
            f"cluster.hosts={cluster.hosts}, but only {len(nodes)} are listed. "
            "Remove cluster.hosts to use them all."
        )
    messages += [
        f"cluster.devices={cluster.devices}, but {cluster.hostfile} gives {node} slots={slots}. "
        "Every host runs the same number of devices: lower cluster.devices."
        for node, slots in nodes[: cluster.hosts]
        if slots is not None and slots < cluster.devices
    ]
    return messages


def _check_slurm(cluster: SlurmConfig) -> list[str]:
    messages = []
    if cluster.address is not None:
        messages.append("cluster=slurm learns host 0's address from Slurm. Remove cluster.address.")
    if cluster.notice and cluster.notice >= cluster.minutes * 60:
        messages.append(
            f"cluster.notice={cluster.notice} seconds leaves no time to train within "
            f"cluster.minutes={cluster.minutes}. Raise the limit or lower the notice."
        )
    gpus = _GPUS.fullmatch(str(cluster.gpus or 0))
    if not gpus:
        messages.append(f"cluster.gpus={cluster.gpus} is not a count, or TYPE:COUNT as in h100:8.")
    elif cluster.gpus and int(gpus[1]) < cluster.devices:
        messages.append(
            f"cluster.gpus={cluster.gpus} is too few for cluster.devices={cluster.devices}. "
            "Remove cluster.gpus to get one per device."
        )
    values: dict[str, Any] = {
        "partition": cluster.partition or "",
        "account": cluster.account or "",
    }
    for name, value in cluster.sbatch.items():
        values[f"sbatch.{name}"] = value
        if not _SBATCH_NAME.fullmatch(str(name)):
            messages.append(f"cluster.sbatch has {name!r}, which is not an sbatch option's name.")
        elif ours := _SBATCH_OWN.get(name.replace("_", "-")):
            messages.append(f"Isotrain sets cluster.sbatch.{name} itself. Use {ours}.")
    messages += [
        f"cluster.{key} must be one line of text with no quote or backslash, a number, or true."
        for key, value in values.items()
        if value is False
        or not isinstance(value, str | int | float)
        or not _SBATCH_VALUE.fullmatch(str(value))
    ]
    return messages
