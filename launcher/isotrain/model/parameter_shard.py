"""Which part of which parameter a rank holds."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Cut:
    """A tensor-parallel slice: [start, stop) along one dimension."""

    dim: int
    start: int
    stop: int

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.narrow(self.dim, self.start, self.stop - self.start)


@dataclass(frozen=True, eq=False)
class LocalParameter:
    """A parameter that this rank computes with, before ZeRO shards it."""

    name: str  # in the whole model
    parameter: nn.Parameter
    shape: tuple[int, ...]  # of the whole parameter
    cut: Cut | None = None
    # Of the tensor and pipeline ranks with the same values, only the primary counts and saves them.
    primary: bool = True
    partial: bool = False  # each tensor rank finds only its own term of the gradient
    shared: bool = False  # the first and the last stage both hold it, and add their gradients

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return self.cut.of(whole) if self.cut else whole

    def fill(self, value: torch.Tensor, device: torch.device) -> None:
        """Give the parameter these values. It stays the same object, with its ties and flags."""
        old = self.parameter
        data = value.to(device, old.dtype, copy=self.cut is not None).contiguous()
        new = nn.Parameter(data, old.requires_grad)
        vars(new).update(vars(old))
        torch.utils.swap_tensors(old, new)


@dataclass(frozen=True, eq=False)
class Shard:
    """Elements [start, stop) of a flattened parameter, which stand at `offset` in `master`."""

    local: LocalParameter
    start: int
    stop: int
    master: torch.Tensor  # the fp32 tensor that the optimizer updates
    offset: int = 0

    def view_in(self, like_master: torch.Tensor) -> torch.Tensor:
        return like_master.detach().view(-1).narrow(0, self.offset, self.stop - self.start)


def whole_parameters(model: nn.Module) -> list[LocalParameter]:
    return [LocalParameter(name, p, tuple(p.shape)) for name, p in model.named_parameters()]
