"""Accumulates gradients as integers, whose sum does not depend on order or grouping."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.distributed.exact.sum_storage import ShardedSums, ToIntegers, WholeSums
from isotrain.runtime.grid import Grid

_HEADROOM = 10  # bits by which a row's gradient may outgrow the last step's
_FEWEST_BITS = 28  # for a parameter's largest gradient; with fewer, the step is run again
_FIRST_GUESS = 2.0**-4  # of that largest gradient, before any has been seen
_MOST_EXPONENT = 120  # fp32 must hold the scale


class FixedPointSums:
    """Scales each parameter's gradient by a power of two, fitted to its last step's maximum.

    A maximum is the same on every layout, so the scales and the decision to retry a step are too.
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
        self.storage = storage(self._to_integers)
        self._extremes: dict[str, list[Tensor]] = {}
        self._largest: dict[str, float] = {}

    def clear(self) -> None:
        self.storage.clear()
        self._extremes.clear()

    def _to_integers(self, name: str, values: Tensor) -> Tensor:
        self._extremes.setdefault(name, []).extend(values.aminmax())
        return (values * 2.0 ** self.exponents[name]).long()

    def check_ranges(self) -> Literal["good", "not finite", "retry"]:
        """Agree among the ranks whether the gradients fitted their scales. If not, refit those."""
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
        self.fit_exponents()
        return "retry"

    def fit_exponents(self) -> None:
        """Fit each parameter's scale to its largest gradient in the last step."""
        self.exponents |= {name: self._exponent_for(value) for name, value in self._largest.items()}

    def _fits(self, name: str, largest: float) -> bool:
        exponent = self.exponents[name]
        bits = math.frexp(largest)[1] + exponent
        # A capped exponent may leave too few bits, but a retry would choose it again.
        return _FEWEST_BITS <= bits <= self._bits or exponent == self._exponent_for(largest)

    def _exponent_for(self, largest: float) -> int:
        return min(self._bits - _HEADROOM - math.frexp(largest)[1], _MOST_EXPONENT)

    def gradient(self, name: str, piece: slice, factor: float) -> Tensor:
        """Each piece can be asked for once, after `norm`."""
        return self.storage.total(name, piece).mul_(factor * 2.0 ** -self.exponents[name])

    def norm(self) -> float:
        """Each rank that has a parameter computes its whole squared norm, so no sum spans ranks."""
        squares = torch.zeros(len(self._names), dtype=torch.float64, device=self._device)
        by_name = dict(zip(self._names, squares, strict=True))
        for name, total in self.storage.totals():
            values = total.mul_(2.0 ** -self.exponents[name])
            by_name[name].add_(torch.dot(values, values))
        squares = squares.cpu()
        dist.all_reduce(squares, dist.ReduceOp.MAX, self._grid.control_group)
        return math.sqrt(math.fsum(squares.tolist()))
