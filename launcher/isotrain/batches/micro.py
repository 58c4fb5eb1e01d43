"""Groups a rank's rows into micro-batches."""

import math
from collections.abc import Sequence


def micro_batch_count(rows: int, data_ranks: int, micro_batch: int) -> int:
    """Forward passes on every rank for a global batch of this many rows."""
    return math.ceil(math.ceil(rows / data_ranks) / micro_batch)


def group_by_length(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Positions in `count` groups of like length, the longest first. Late groups may be empty."""
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    used = min(count, len(lengths))
    # Rounding down leaves the smaller groups to the longer rows.
    bounds = [len(lengths) * group // used for group in range(used + 1)] if used else []
    groups = [longest_first[bounds[group] : bounds[group + 1]] for group in range(used)]
    return groups + [[] for _ in range(count - used)]
