"""The collectives of a tensor or expert group, and a way to differentiate through them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from isotrain.model.parameter_shard import Cut
from isotrain.runtime.grid import Grid

Operation = Callable[[torch.Tensor], torch.Tensor]
SEQUENCE = 1  # the dimension of a hidden state that counts positions


def reduce_scatter(own: torch.Tensor, whole: torch.Tensor, group: Any) -> None:
    """Write this rank's part of the ranks' sum to `own`. torch 2.13 renamed this collective."""
    named = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    named(own, whole, group=group)


@dataclass(frozen=True)
class RankGroup:
    """One rank's view of its group. Nothing here is differentiable or works in place."""

    rank: int
    size: int
    group: Any = None

    @classmethod
    def of(cls, grid: Grid) -> "RankGroup":
        return cls(grid.rank % grid.split_ranks, grid.split_ranks, grid.split_group)

    def cut(self, dim: int, length: int, rank: int | None = None) -> Cut:
        """A rank's share of a dimension. Shares differ by at most one."""
        rank = self.rank if rank is None else rank
        return Cut(dim, length * rank // self.size, length * (rank + 1) // self.size)

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        return self.cut(dim, whole.shape[dim]).of(whole)

    def sum(self, term: torch.Tensor) -> torch.Tensor:
        return self._reduced(term, dist.ReduceOp.SUM)

    def max(self, term: torch.Tensor) -> torch.Tensor:
        return self._reduced(term, dist.ReduceOp.MAX)

    def all(self, local: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor. They must have one shape."""
        local = local.contiguous()
        parts = [torch.empty_like(local) for _ in range(self.size)]
        dist.all_gather(parts, local, group=self.group)
        return parts

    def all_to_all(self, rows: torch.Tensor, sent: list[int], expected: list[int]) -> torch.Tensor:
        """All-to-all: send `sent[n]` rows to rank n, and receive `expected[n]` rows from it."""
        incoming = rows.new_empty(sum(expected), *rows.shape[1:])
        dist.all_to_all_single(incoming, rows.contiguous(), expected, sent, group=self.group)
        return incoming

    def join_features(self, share: torch.Tensor, length: int) -> torch.Tensor:
        """All-gather the ranks' shares of the last dimension, whose whole size is `length`."""
        cuts = [self.cut(-1, length, rank) for rank in range(self.size)]
        missing = max(cut.stop - cut.start for cut in cuts) - share.shape[-1]
        parts = self.all(F.pad(share, (0, missing)) if missing else share)
        return torch.cat(
            [part[..., : cut.stop - cut.start] for part, cut in zip(parts, cuts, strict=True)], -1
        )

    def join_positions(self, share: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.all(share), SEQUENCE)

    def own_positions(self, whole: torch.Tensor) -> torch.Tensor:
        if whole.shape[SEQUENCE] % self.size:
            raise ValueError(
                f"With parallel.sequence=true the model takes lengths that are multiples of "
                f"{self.size}, not {whole.shape[SEQUENCE]}. Pad rows with run.collate."
            )
        # A view would keep the whole tensor's memory alive.
        return self.own(whole, SEQUENCE).clone(memory_format=torch.contiguous_format)

    def reduce_scatter_positions(self, term: torch.Tensor) -> torch.Tensor:
        """This rank's positions of the ranks' sum, for half the traffic of `sum`."""
        outgoing = torch.stack(term.chunk(self.size, SEQUENCE))
        if term.is_cuda:
            total = torch.empty_like(outgoing[0])
            reduce_scatter(total, outgoing, self.group)
            return total
        # gloo implements reduce-scatter as a full all-reduce.
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        return incoming.sum(0)

    def _reduced(self, term: torch.Tensor, operation: Any) -> torch.Tensor:
        result = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, operation, group=self.group)
        return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, on_forward: Operation | None, on_backward: Operation | None
    ) -> torch.Tensor:
        ctx.on_backward = on_backward
        return on_forward(tensor) if on_forward else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.on_backward(gradient) if ctx.on_backward else gradient, None, None


@torch.compiler.disable
def exchange(
    tensor: torch.Tensor, *, forward: Operation | None = None, backward: Operation | None = None
) -> torch.Tensor:
    """Apply one operation to a tensor and another to its gradient. None leaves it as it is."""
    return _Exchange.apply(tensor, forward, backward)
