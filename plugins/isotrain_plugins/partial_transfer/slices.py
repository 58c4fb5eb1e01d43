"""Slices a tensor that all ranks of a group hold, and puts it together again.

Its size need not divide by the ranks. A tied embedding's gradient does not come through here,
since each rank already sends only its own rows of it.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from isotrain import PluginError


def slice_of(tensor: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """A rank's slice of the flattened tensor. The last slices are zero-padded to equal length."""
    length = -(-tensor.numel() // ranks)  # in integers: a float would round past 2^53
    part = tensor.reshape(-1)[rank * length : (rank + 1) * length]
    return part if len(part) == length else F.pad(part, (0, length - len(part)))


@dataclass(frozen=True)
class Slices:
    rank: int
    ranks: int
    group: Any
    check_equal: bool
    counts: Counter[str]  # bytes

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        part = slice_of(tensor, self.rank, self.ranks)
        if self.check_equal:
            self._check(tensor, part)
        self.counts["sent"] += part.nbytes
        self.counts["whole"] += tensor.nbytes
        return part

    def unpack(self, packed: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        self.counts["gathered"] += packed.nbytes * (self.ranks - 1)
        return self._gathered(packed, shape)

    def _gathered(self, part: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        flat = part.new_empty(self.ranks * len(part))
        dist.all_gather(list(flat.chunk(self.ranks)), part.contiguous(), group=self.group)
        return flat[: shape.numel()].view(shape)

    def _check(self, tensor: torch.Tensor, part: torch.Tensor) -> None:
        """Compare what the neighbouring stage will put together with what each rank holds."""
        rebuilt = self._gathered(part, tensor.shape)
        differing = (~torch.isclose(rebuilt, tensor, rtol=0, atol=0, equal_nan=True)).sum()
        dist.all_reduce(differing, dist.ReduceOp.MAX, group=self.group)
        if differing:
            raise PluginError(
                f"Plugin partial_transfer found that the tensor ranks disagree on {int(differing)} "
                f"of {tensor.numel()} values between stages, so their slices would not fit "
                "together. Look for a plugin or a model that treats those ranks differently, or "
                "set plugins.partial_transfer.enabled=false."
            )
