"""`cluster=local`: this process is a host, started by hand or by a launcher such as torchrun."""

import time
from dataclasses import dataclass, replace
from typing import Self

from isotrain.config.sections.cluster import ClusterConfig
from isotrain.launch.attempts import run_host
from isotrain.launch.failures import Failure
from isotrain.launch.host import Launcher, LaunchResult
from isotrain.launch.nodes import joined_node, node_of
from isotrain.launch.one_machine import run_all_hosts
from isotrain.launch.progress import Display
from isotrain.support.errors import UserError
from isotrain.support.machine import environment_variable


@dataclass(frozen=True)
class LocalConfig(ClusterConfig):
    @property
    def can_lose_hosts(self) -> bool:
        return self.address is not None

    def sized(self, hosts: int | None, devices: int | None) -> Self:
        node = joined_node(self)
        if node is None:
            return self
        found, per_host = node.count // node.per_host, node.per_host
        if hosts not in (None, found) or (per_host > 1 and devices not in (None, per_host)):
            raise UserError(
                f"{node.outer} started {per_host} process(es) on each of {found} host(s), but "
                f"the config has cluster.hosts={self.hosts} cluster.devices={self.devices}. "
                "Remove those keys, or make them agree."
            )
        host_rank = node.rank // per_host
        devices = devices or node.devices or per_host
        return replace(self, hosts=found, devices=devices, host_rank=host_rank)

    def start(self, launcher: Launcher) -> LaunchResult:
        node = node_of(launcher.config)
        if node.count < self.hosts:
            # Hosts on one machine would all take the same GPUs.
            with environment_variable("CUDA_VISIBLE_DEVICES", ""):
                return run_all_hosts(launcher)
        launcher = replace(launcher, node=node)
        if node.outer is None or node.rank == 0:
            return run_host(launcher, self.restarts)
        # An outer launcher's tasks share one terminal, so only task 0 reports.
        try:
            result = run_host(replace(launcher, display=Display(quiet=True)), self.restarts)
        except Failure as failure:
            if not failure.relayed:
                raise
            time.sleep(1)  # At the first exit, torchrun kills the task that has the explanation.
            message = f"{node.title(node.rank).capitalize()} ends too. Task 0 says why."
            raise replace(failure, message=message) from None
        return replace(result, report="")
