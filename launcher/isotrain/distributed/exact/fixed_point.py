"""Adds up gradients as whole numbers, whose sum no order or grouping changes."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.distributed.exact.sum_storage import ShardedSums, ToIntegers, WholeSums
from isotrain.runtime.grid import Grid

_HEADROOM = 10  # bits by which a row's gradient may outgrow the last step's
_FEWEST_BITS = 28  # for a parameter's largest value; with fewer, the step is taken again
_FIRST_GUESS = 2.0**-4  # of that value
_MOST_EXPONENT = 120  # fp32 must hold the scale


class FixedPointSums:
    """Each parameter has its own power of two, which follows its largest gradient of the last step.

    A maximum is the same on every layout, and so is the decision to take a step again.
    """

    def __init__(
        self,
        storage: Callable[[ToIntegers], WholeSums | ShardedSums],
        names: Sequence[str],
        rows: int,
        grid: Grid,
        device: torch.device,
    ) -> None:
        self._grid, self._names, self._device = grid, list(names), device
        self._bits = 62 - (2 * rows).bit_length()  # A tied parameter has two terms in each row.
        self.exponents = dict.fromkeys(names, self._exponent_for(_FIRST_GUESS))
        self.storage = storage(self._whole_numbers)
        self._extremes: dict[str, list[Tensor]] = {}
        self._largest: dict[str, float] = {}

    def clear(self) -> None:
        self.storage.clear()
        self._extremes.clear()

    def _whole_numbers(self, name: str, values: Tensor) -> Tensor:
        self._extremes.setdefault(name, []).extend(values.aminmax())
        return (values * 2.0 ** self.exponents[name]).long()

    def settle(self) -> str:
        """Agree whether the sums are "good", "not finite", or must be taken "again"."""
        largest = torch.zeros(len(self._names), device=self._device)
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

    def gradient(self, name: str, piece: slice, factor: float) -> Tensor:
        """Each piece can be asked for once, after `norm`."""
        return self.storage.total(name, piece).mul_(factor * 2.0 ** -self.exponents[name])

    def norm(self) -> float:
        """Each parameter's square is taken whole, on every rank that has it."""
        squares = torch.zeros(len(self._names), dtype=torch.float64, device=self._device)
        by_name = dict(zip(self._names, squares, strict=True))
        for name, total in self.storage.totals():
            values = total.mul_(2.0 ** -self.exponents[name])
            by_name[name].add_(torch.dot(values, values))
        dist.all_reduce(squares := squares.cpu(), dist.ReduceOp.MAX, self._grid.control_group)
        return math.sqrt(math.fsum(squares.tolist()))

    def restore(self, exponents: Mapping[str, int]) -> None:
        self.exponents = dict(exponents)
