"""The `cluster` group."""

import re
from dataclasses import dataclass
from typing import Any, Self

from isotrain.config.options import Mark, Member, option
from isotrain.support.errors import UserError

SETUP_HELP = "Shell lines that each host runs before it starts Python, such as `module load cuda`."
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class ClusterConfig(Member):
    """Every cluster extends this class with its options, its `check` and its `start`."""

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
    min_hosts: int | None = option(
        None,
        "Go on while this many hosts are left, and take the others back when they return.",
        mark=Mark.NEITHER,
        minimum=1,
    )

    @property
    def world_size(self) -> int:
        return self.hosts * self.devices

    @property
    def on_gpus(self) -> bool:
        """Whether `plan` should assume GPUs, even if this machine has none."""
        return False

    @property
    def can_lose_hosts(self) -> bool:
        """Whether the other hosts stay, and can reach host 0 again, after one is lost."""
        return False

    def sized(self, hosts: int | None, devices: int | None) -> Self:
        """Fill in the counts that other options imply. An argument is None unless it was given."""
        return self

    def start(self, launcher: Any) -> Any:
        """Start the hosts of an `isotrain.Launcher`, and return an `isotrain.LaunchResult`."""
        raise UserError(f"cluster={self.name} cannot start hosts. Give its class a `start` method.")


def launcher_option(default: Any, help: str, **limits: Any) -> Any:
    """Declare a key that only the machine that starts the hosts reads."""
    return option(default, help, mark=Mark.NEITHER, per_host=True, **limits)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(
            f"cluster.address={address} is not HOST:PORT with a port from 1 to 65535. "
            "Write it like 10.0.0.1:29500, node1:29500 or [fd00::1]:29500."
        )
    return match[1] or match[2], int(match[3])
