"""Where a rank's elements of a parameter lie among the whole parameter's blocks."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BLOCK = 256


@dataclass(frozen=True)
class Blocks:
    """Positions count from the start of the shard."""

    # The blocks that lie wholly in this shard: their elements if they follow each other, and
    # otherwise where each one starts.
    whole: slice | Tensor
    whole_numbers: Tensor  # those blocks' indices in the parameter
    rest: Tensor  # the positions of the other elements
    rest_numbers: Tensor  # the index of each such element's block

    @classmethod
    def of(cls, shard: Any) -> "Blocks":
        shape, cut, count = shard.local.shape, shard.local.cut, shard.stop - shard.start
        # The rank's slice is `width` elements in every `period`, from `skipped` on.
        period = width = total = math.prod(shape)
        skipped = 0
        if cut:
            inner = math.prod(shape[cut.dim + 1 :])
            period, width = shape[cut.dim] * inner, (cut.stop - cut.start) * inner
            skipped = cut.start * inner

        def in_parameter(positions: Any) -> Any:
            flat = positions + shard.start
            return flat // width * period + skipped + flat % width

        if period == total or not any(size % BLOCK for size in (period, width, skipped)):
            first, end = min(-in_parameter(0) % BLOCK, count), in_parameter(count - 1) + 1
            last = max(first, count - (0 if end == total else end % BLOCK))
            rest = torch.cat([torch.arange(first), torch.arange(last, count)])
            numbers = in_parameter(torch.arange(first, last, BLOCK)) // BLOCK
            return cls(slice(first, last), numbers, rest, in_parameter(rest) // BLOCK)
        # Each row's run of elements has whole blocks in its middle, and cut ones at its ends.
        edges = torch.arange(-(shard.start % width), count + width, width).clamp(0, count)
        starts, stops = edges[:-1], edges[1:]
        firsts = torch.minimum(starts + -in_parameter(starts) % BLOCK, stops)
        lasts = stops - (stops - firsts) % BLOCK
        whole = _ranges(firsts, lasts, BLOCK)
        rest = torch.cat([_ranges(starts, firsts, 1), _ranges(lasts, stops, 1)])
        return cls(whole, in_parameter(whole) // BLOCK, rest, in_parameter(rest) // BLOCK)


def _ranges(starts: Tensor, stops: Tensor, step: int) -> Tensor:
    """All of these ranges, one after another. The step divides their lengths."""
    counts = (stops - starts) // step
    before = counts.cumsum(0) - counts
    offsets = (starts - step * before).repeat_interleave(counts)
    return offsets + step * torch.arange(len(offsets))
