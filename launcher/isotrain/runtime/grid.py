"""Each rank's coordinates, and the process groups along them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from isotrain.config.schema import Config

# The device mesh has five dimensions: pipeline, data (without context), context, expert, tensor.
# The ranks of a process group differ only in the dimensions that are listed for its axis.
_AXES = {
    "pipeline": (0,),
    "data": (1, 2),
    "context": (2,),
    "expert": (3,),
    "tensor": (4,),
    "model": (0, 3, 4),
}


@dataclass(frozen=True)
class Grid:
    """Ranks vary fastest by tensor rank, then by expert, context and data rank, then by stage.

    The groups that communicate most then fall within a host. Data ranks are the ranks that hold
    the same parameters. They include context-parallel ranks, which share their rows, and exclude
    expert-parallel ranks, which do not. `by_rows` groups the ranks by their rows instead.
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
    context_ranks: int = 1
    context_group: Any = None
    expert_ranks: int = 1  # It is 1 if `tensor_ranks` is not.
    expert_group: Any = None

    @classmethod
    def of(cls, config: Config, rank: int) -> "Grid":
        parallel = config.parallel
        sizes = parallel.pipeline, config.replicas, parallel.tensor, config.cluster.devices
        return cls(rank, *sizes, context_ranks=parallel.context, expert_ranks=parallel.expert)

    @property
    def split_ranks(self) -> int:
        """How many ranks divide one copy of a stage's parameters."""
        return self.tensor_ranks * self.expert_ranks

    @property
    def split_group(self) -> Any:
        return self.expert_group if self.expert_ranks > 1 else self.tensor_group

    @property
    def stage_ranks(self) -> int:
        return self.data_ranks * self.split_ranks

    @property
    def world_size(self) -> int:
        return self.stages * self.stage_ranks

    @property
    def stage(self) -> int:
        return self.rank // self.stage_ranks

    @property
    def data_rank(self) -> int:
        return self.rank // self.split_ranks % self.data_ranks

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_ranks

    @property
    def context_rank(self) -> int:
        return self.data_rank % self.context_ranks

    @property
    def by_rows(self) -> "Grid":
        """The grid in which each data rank takes rows of its own, without its process groups."""
        if self.context_ranks * self.expert_ranks == 1:
            return self
        ranks_per_row = self.tensor_ranks * self.context_ranks
        sizes = self.stage_ranks // ranks_per_row, ranks_per_row
        return Grid(self.rank, self.stages, *sizes, self.devices, control_group=self.control_group)

    def groups(self, axis: str) -> np.ndarray:
        """The ranks of each process group along an axis such as "tensor", one group per row."""
        rows = self.data_ranks // self.context_ranks
        sizes = self.stages, rows, self.context_ranks, self.expert_ranks, self.tensor_ranks
        mesh = np.arange(self.world_size).reshape(sizes)
        varying = _AXES[axis]
        mesh = np.moveaxis(mesh, varying, range(-len(varying), 0))
        return mesh.reshape(-1, math.prod(mesh.shape[-len(varying) :]))

    @property
    def data_hosts(self) -> tuple[int, ...]:
        """The host of each data-parallel rank's first process. It is the same on every rank."""
        return tuple(i * self.split_ranks // self.devices for i in range(self.data_ranks))

    @property
    def counts_loss(self) -> bool:
        """Whether this rank's loss counts in the total. A tensor group's loss counts only once."""
        return self.stage == self.stages - 1 and self.tensor_rank == 0

    def rank_at(self, stage: int) -> int:
        """The rank that has this rank's place in another stage."""
        return self.rank + (stage - self.stage) * self.stage_ranks

    def connected(self) -> "Grid":
        """The grid with its groups. Every rank must call this."""
        on_cpu = dist.get_backend() == "gloo"
        return replace(
            self,
            data_group=self._process_group("data"),
            tensor_group=self._process_group("tensor"),
            model_group=self._process_group("model"),
            context_group=self._process_group("context") if self.context_ranks > 1 else None,
            expert_group=self._process_group("expert") if self.expert_ranks > 1 else None,
            control_group=dist.group.WORLD if on_cpu else dist.new_group(backend="gloo"),
        )

    def swap_in_context(self, outgoing: torch.Tensor) -> torch.Tensor:
        """Send `outgoing[n]` to the context group's n-th rank, and get what each sends here."""
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.context_group)
        return incoming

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
        """Each rank's value, which may be anything that pickles. Every rank must call this."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.control_group)
        return values

    def _process_group(self, axis: str) -> Any:
        members = self.groups(axis)
        if len(members) == 1:
            return dist.group.WORLD
        return dist.new_subgroups_by_enumeration(members.tolist())[0]
