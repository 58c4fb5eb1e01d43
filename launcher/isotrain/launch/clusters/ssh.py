"""`cluster=ssh`: its options and checks, and its list of hosts."""

# ruff: noqa: RUF009  (`launcher_option` returns a field, as `option` does.)

import re
from dataclasses import dataclass, replace
from typing import Self

from isotrain.config.options import Mark, option
from isotrain.config.schema import Config
from isotrain.config.sections.cluster import SETUP_HELP, ClusterConfig, launcher_option
from isotrain.config.text import read_path
from isotrain.launch.clusters.ssh_sessions import run_over_ssh
from isotrain.launch.host import Launcher, LaunchResult
from isotrain.support.errors import UserError

_NODE = re.compile(r"(\w[\w.-]*@)?(\w[\w.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f:.]*:[0-9A-Fa-f.]*)", re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@dataclass(frozen=True)
class SshConfig(ClusterConfig):
    name: str = option("ssh", "How hosts start.", mark=Mark.LAYOUT, per_host=True)
    nodes: list[str] = launcher_option([], "The hosts, as ssh names them. The first is host 0.")
    hostfile: str | None = launcher_option(None, "A DeepSpeed hostfile, in place of `nodes`.")
    python: str | None = launcher_option(
        None, "Python on the hosts. Default: the path of this one."
    )
    workdir: str | None = launcher_option(
        None, "Working directory on the hosts. Default: this one."
    )
    env: list[str] = launcher_option(
        [], "Environment variables to pass to the hosts, besides `NCCL_*`."
    )
    ssh_config: str | None = launcher_option(None, "A file for `ssh -F`: ports, users, keys.")
    setup: list[str] = launcher_option([], SETUP_HELP)

    @property
    def can_lose_hosts(self) -> bool:
        return True

    def sized(self, hosts: int | None, devices: int | None) -> Self:
        try:
            nodes = self.listed()[:hosts]
        except ValueError:
            return self  # `check` reports it.
        slots = {slots for _, slots in nodes if slots}
        if devices is None and len(slots) > 1:
            raise UserError(
                f"{self.hostfile} gives its hosts different slots, and every host must run the "
                f"same number of devices. Set cluster.devices={min(slots)}."
            )
        return replace(self, hosts=hosts or len(nodes), devices=devices or min(slots, default=1))

    def check(self, config: Config) -> list[str]:
        messages = []
        for name in self.env:
            if not _VARIABLE.fullmatch(name):
                with_value = " with a value" if "=" in name else ""
                messages.append(
                    f"cluster.env has {name.partition('=')[0]!r}{with_value}. "
                    "List only names; the values come from this shell."
                )
        if re.search(r"[\x00-\x1f\\!]|^-", self.python or ""):  # Shells quote these differently.
            messages.append(f"cluster.python={self.python!r} must be the plain path of a Python.")
        if self.ssh_config and not read_path(self.ssh_config).is_file():
            messages.append(f"cluster.ssh_config={self.ssh_config} is not a file.")
        try:
            nodes = self.listed()
        except ValueError as error:
            return [*messages, str(error)]
        if self.hosts > len(nodes):
            messages.append(
                f"cluster.hosts={self.hosts}, but only {len(nodes)} are listed. "
                "Remove cluster.hosts to use them all."
            )
        messages += [
            f"cluster.devices={self.devices}, but {self.hostfile} gives {node} slots={slots}. "
            "Every host runs the same number of devices: lower cluster.devices."
            for node, slots in nodes[: self.hosts]
            if slots is not None and slots < self.devices
        ]
        return messages

    def start(self, launcher: Launcher) -> LaunchResult:
        return run_over_ssh(self, launcher)

    def listed(self) -> list[tuple[str, int | None]]:
        """Each host's name, and its slots if a hostfile gives them. Raises ValueError."""
        if bool(self.nodes) == bool(self.hostfile):
            raise ValueError(
                "cluster=ssh needs its hosts once: either cluster.nodes=[a,b] or "
                "cluster.hostfile=FILE."
            )
        if self.hostfile:
            return _read_hostfile(self.hostfile)
        for node in self.nodes:
            if not _NODE.fullmatch(node):
                raise ValueError(
                    f"cluster.nodes has {node!r}, which is not a host name or USER@HOST. "
                    "Ports and other options go in cluster.ssh_config."
                )
        return [(node, None) for node in self.nodes]


def _read_hostfile(path: str) -> list[tuple[str, int | None]]:
    try:
        lines = read_path(path).read_text(encoding="utf-8-sig").splitlines()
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
