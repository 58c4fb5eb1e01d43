"""Each rank's coordinates, and the process groups along them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from isotrain.config.schema import Config


@dataclass(frozen=True)
class Grid:
    """Ranks vary fastest by tensor rank and slowest by stage.

    Tensor groups, which talk most, then fall within a host, and stages across hosts.
    """

    rank: int = 0
    stages: int = 1
    data_ranks: int = 1
    tensor_ranks: int = 1
    devices: int = 1  # ranks per host
    data_group: Any = None
    tensor_group: Any = None
    model_group: Any = None  # the ranks that share one copy of the model
    control_group: Any = None  # all ranks, on the CPU

    @classmethod
    def of(cls, config: Config, rank: int) -> "Grid":
        parallel = config.parallel
        return cls(
            rank, parallel.pipeline, config.data_parallel, parallel.tensor, config.cluster.devices
        )

    @property
    def world_size(self) -> int:
        return self.stages * self.data_ranks * self.tensor_ranks

    @property
    def stage(self) -> int:
        return self.rank // (self.data_ranks * self.tensor_ranks)

    @property
    def data_rank(self) -> int:
        return self.rank // self.tensor_ranks % self.data_ranks

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_ranks

    @property
    def data_hosts(self) -> tuple[int, ...]:
        """The host of each data-parallel rank's first process. It is the same on every rank."""
        return tuple(i * self.tensor_ranks // self.devices for i in range(self.data_ranks))

    @property
    def counts_loss(self) -> bool:
        """Whether this is the one rank of its copy of the model whose loss is added up."""
        return self.stage == self.stages - 1 and self.tensor_rank == 0

    def rank_at(self, stage: int) -> int:
        """The rank that has this rank's place in another stage."""
        return self.rank + (stage - self.stage) * self.data_ranks * self.tensor_ranks

    def connected(self) -> "Grid":
        """The grid with its groups. Every rank must call this."""
        ranks = np.arange(self.world_size).reshape(self.stages, self.data_ranks, self.tensor_ranks)
        on_cpu = dist.get_backend() == "gloo"
        return replace(
            self,
            data_group=self._own_group(ranks.transpose(0, 2, 1).reshape(-1, self.data_ranks)),
            tensor_group=self._own_group(ranks.reshape(-1, self.tensor_ranks)),
            model_group=self._own_group(ranks.transpose(1, 0, 2).reshape(self.data_ranks, -1)),
            control_group=dist.group.WORLD if on_cpu else dist.new_group(backend="gloo"),
        )

    def add_up(self, *values: float) -> list[float]:
        """Each value summed over all ranks. Every rank must call this."""
        if self.world_size == 1:
            return [float(value) for value in values]
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.control_group)
        return total.tolist()

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has it set. Every rank must call this."""
        return [count > 0 for count in self.add_up(*flags)]

    def gather(self, value: float) -> list[float]:
        """Each rank's value. Every rank must call this."""
        values = [0.0] * self.world_size
        values[self.rank] = value
        return self.add_up(*values)

    def gather_objects(self, value: Any) -> list[Any]:
        """The same for anything that pickles."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def _own_group(self, members: np.ndarray) -> Any:
        if len(members) == 1:
            return dist.group.WORLD
        return dist.new_subgroups_by_enumeration(members.tolist())[0]
