"""A process group with no other ranks in it, which counts what it is asked to send."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Done(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class CountingGroup(dist.ProcessGroup):
    """Counts the bytes of ring algorithms. gloo's reduce-scatter is an all-reduce of a copy."""

    is_planned = True

    def __init__(self, ranks: int, gloo: bool) -> None:
        super().__init__(0, ranks)  # type: ignore[call-arg]
        self.count: Callable[[int], None] = lambda size: None
        self._ranks, self.is_gloo = ranks, gloo

    def allreduce(self, tensors: list[Tensor], *options: Any) -> dist.Work:  # type: ignore[override]
        return self._send(2 * sum(tensor.nbytes for tensor in tensors))

    def all_gather_single(self, output: Tensor, local: Tensor, *options: Any) -> dist.Work:
        output.zero_()
        if self.is_gloo:
            torch.empty_like(output)  # The recorder counts this as gloo's working copy.
        return self._send(output.nbytes)

    def allgather(self, outputs: list[list[Tensor]], *rest: Any) -> dist.Work:  # type: ignore[override]
        return self._send(sum(output.zero_().nbytes for output in outputs[0]))

    def reduce_scatter_single(self, local: Tensor, whole: Tensor, *options: Any) -> dist.Work:
        local.zero_()
        if self.is_gloo:
            torch.empty_like(whole)
        return self._send(whole.nbytes * (2 if self.is_gloo else 1))

    def all_to_all_single(self, output: Tensor, local: Tensor, *options: Any) -> dist.Work:
        output.zero_()
        return self._send(local.nbytes)

    # The names of these methods before torch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def _send(self, size: int) -> dist.Work:
        self.count(size * (self._ranks - 1) // self._ranks)
        return _Done()
