"""Attention for ranks that each hold a part of the positions, as in DeepSpeed's Ulysses.

An all-to-all gives each rank all the positions of some heads, and another undoes that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.model.dropout.keyed import heads_from

Swap = Callable[[Tensor], Tensor]  # `Grid.swap_in_context`


@dataclass(frozen=True)
class ContextGroup:
    rank: int
    ranks: int
    swap: Swap

    @torch.compiler.disable
    def attend(
        self, whole: Callable[..., Tensor], module: nn.Module, tensors: Any, options: dict[str, Any]
    ) -> Tensor:
        """`whole` attends over all positions, given module, query, key, value and options."""
        query, key, value = tensors
        heads, keys = query.shape[1], key.shape[1]
        # Key-value heads are repeated only as often as it takes to divide them among the ranks.
        wanted = math.lcm(keys, self.ranks)
        if heads % wanted:
            wanted = heads
        if wanted > keys:
            key, value = (tensor.repeat_interleave(wanted // keys, 1) for tensor in (key, value))
        query, key, value = map(self._by_head, (query, key, value))
        local = _LocalHeads(module, heads, self.rank, query.shape[1], heads // wanted)
        options = {name: local.share_of(option) for name, option in options.items()}
        with heads_from(self.rank * query.shape[1], heads):
            output = whole(local, query, key, value, options)
        return self._by_position(output)[:, :, :heads].contiguous()

    def _by_head(self, part: Tensor) -> Tensor:
        """In and out: [rows, heads, positions, width]. An uneven head count is zero-padded."""
        if missing := -part.shape[1] % self.ranks:
            part = F.pad(part, (0, 0, 0, 0, 0, missing))
        arrived = _Swapped.apply(part.unflatten(1, (self.ranks, -1)).permute(1, 3, 0, 2, 4), self)
        return arrived.flatten(0, 1).permute(1, 2, 0, 3)

    def _by_position(self, output: Tensor) -> Tensor:
        """In and out: [rows, positions, heads, width]."""
        arrived = _Swapped.apply(output.unflatten(1, (self.ranks, -1)).movedim(1, 0), self)
        return arrived.movedim(0, 2).flatten(2, 3)


class _Swapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outgoing: Tensor, group: ContextGroup) -> Tensor:
        ctx.swap = group.swap
        return group.swap(outgoing.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.swap(gradient.contiguous()), None


class _LocalHeads:
    """A proxy for the attention module that shows only this rank's heads."""

    def __init__(self, module: nn.Module, heads: int, rank: int, count: int, group: int) -> None:
        self._module, self._heads, self._first, self._count = module, heads, rank * count, count
        self.num_key_value_groups = group

    def __getattr__(self, name: str) -> Any:
        return self.share_of(getattr(self._module, name))

    def share_of(self, value: Any) -> Any:
        """This rank's slice of a tensor with one value per head, such as gpt-oss's sinks."""
        if isinstance(value, Tensor) and value.shape == (self._heads,):
            return F.pad(value, (0, self._first + self._count)).narrow(0, self._first, self._count)
        return value
