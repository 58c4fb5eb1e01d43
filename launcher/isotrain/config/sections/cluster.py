"""The `cluster` group."""

from dataclasses import dataclass

from isotrain.config.options import Mark, option


@dataclass(frozen=True)
class ClusterConfig:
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
        1800.0, "Seconds that a rank or host may stay silent.", mark=Mark.NEITHER, above=0
    )
    restarts: int = option(0, "Times to resume after a failure.", mark=Mark.NEITHER, minimum=0)

    @property
    def world_size(self) -> int:
        return self.hosts * self.devices


CLUSTERS: dict[str, type[ClusterConfig]] = {"local": ClusterConfig}
