"""Adds up gradients as whole numbers, whose sum no order or grouping changes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.grid import Grid
from isotrain.models.local import LocalParameter

_HEADROOM = 10  # bits by which a row's gradient may outgrow the last step's
_FEWEST_BITS = 28  # for a parameter's largest value; with fewer, the step is taken again
_FIRST_GUESS = 2.0**-4  # of that value
_MOST_EXPONENT = 120  # fp32 must hold the scale
_BUCKET = 1 << 23  # elements in one collective


def pieces(start: int, stop: int, device: torch.device) -> Iterator[slice]:
    """Runs that stay in a CPU's cache, and that end at the same places whatever `start` is."""
    size = piece_size(device)
    for first in range(start - start % size, stop, size):
        yield slice(max(start, first), min(stop, first + size))


def piece_size(device: torch.device) -> int:
    return 1 << (17 if device.type == "cpu" else 24)


class FixedPointSums:
    """Each parameter has its own power of two, which follows its largest gradient of the last step.

    A maximum is the same on every layout, and so is the decision to take a step again.
    """

    def __init__(
        self,
        own: Sequence[LocalParameter],
        names: Sequence[str],
        rows: int,
        grid: Grid,
        device: torch.device,
    ) -> None:
        self._grid, self._names = grid, list(names)
        self._bits = 62 - (2 * rows).bit_length()  # A tied parameter has two terms in each row.
        self.exponents = dict.fromkeys(names, self._exponent_for(_FIRST_GUESS))
        sizes = [math.prod(local.shape) for local in own]
        self._flat = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self._sums = dict(zip((one.name for one in own), self._flat.split(sizes), strict=True))
        self._extremes: dict[str, list[Tensor]] = {}
        self._largest: dict[str, float] = {}

    def clear(self) -> None:
        self._flat.zero_()
        self._extremes.clear()

    def add(self, name: str, gradient: Tensor) -> None:
        total, values = self._sums[name], gradient.to_dense().reshape(-1)
        for piece in pieces(0, len(values), values.device):
            total[piece].add_(self._whole_numbers(name, values[piece]))

    def add_rows(self, name: str, gradient: Tensor, rows: Tensor) -> None:
        """For an embedding, whose other rows are zero."""
        total = self._sums[name].view(gradient.shape)
        total[rows] += self._whole_numbers(name, gradient[rows])

    def _whole_numbers(self, name: str, values: Tensor) -> Tensor:
        self._extremes.setdefault(name, []).extend(values.aminmax())
        return (values * 2.0 ** self.exponents[name]).long()

    def settle(self) -> str:
        """Agree whether the sums are "good", "not finite", or must be taken "again"."""
        largest = torch.zeros(len(self._names), device=self._flat.device)
        for number, name in enumerate(self._names):
            if extremes := self._extremes.get(name):
                largest[number] = torch.stack(extremes).abs().max()
        largest = largest.nan_to_num(math.inf, math.inf).cpu()
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._grid.control_group)
        if not largest.isfinite().all():
            return "not finite"
        pairs = zip(self._names, largest.tolist(), strict=True)
        self._largest = {name: value for name, value in pairs if value}
        if all(self._fits(name, value) for name, value in self._largest.items()):
            return "good"
        self.follow()
        return "again"

    def follow(self) -> None:
        """Fit each range to the gradients that were last seen."""
        self.exponents |= {name: self._exponent_for(value) for name, value in self._largest.items()}

    def _fits(self, name: str, largest: float) -> bool:
        bits = math.frexp(largest)[1] + self.exponents[name]
        return _FEWEST_BITS <= bits <= self._bits or self.exponents[name] == self._exponent_for(
            largest
        )

    def _exponent_for(self, largest: float) -> int:
        return min(self._bits - _HEADROOM - math.frexp(largest)[1], _MOST_EXPONENT)

    def reduce(self, shared: Sequence[str], ends: Any) -> None:
        """`ends` pairs the ranks of a pipeline's first and last stage, which share some names."""
        for name in shared:
            dist.all_reduce(self._sums[name], group=ends)
        for bucket in self._flat.split(_BUCKET) if self._grid.data_ranks > 1 else ():
            dist.all_reduce(bucket, group=self._grid.data_group)

    def gradient(self, name: str, piece: slice, factor: float = 1.0) -> Tensor:
        return self._sums[name][piece].float().mul_(factor * 2.0 ** -self.exponents[name])

    def norm(self) -> float:
        """Each parameter's square is taken whole, on every rank that has it."""
        squares = torch.zeros(len(self._names), dtype=torch.float64, device=self._flat.device)
        for number, name in enumerate(self._names):
            for piece in pieces(0, len(self._sums.get(name, ())), self._flat.device):
                values = self.gradient(name, piece)
                squares[number] += torch.dot(values, values)
        dist.all_reduce(squares := squares.cpu(), dist.ReduceOp.MAX, self._grid.control_group)
        return math.sqrt(math.fsum(squares.tolist()))

    def restore(self, exponents: Mapping[str, int]) -> None:
        self.exponents = dict(exponents)
