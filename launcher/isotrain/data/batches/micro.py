"""Groups a rank's rows into micro-batches."""

import heapq
import math
from collections.abc import Sequence


def group_by_length(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Split the positions into groups of like length, longest first. Spare groups stay empty."""
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    used = min(count, len(lengths))
    # Rounding down leaves the smaller groups to the longer rows.
    bounds = [len(lengths) * group // used for group in range(used + 1)] if used else []
    groups = [longest_first[bounds[group] : bounds[group + 1]] for group in range(used)]
    return groups + [[] for _ in range(count - used)]


def group_by_tokens(lengths: Sequence[int], most: int, joined: bool) -> list[list[int]]:
    """Split the positions into few groups of at most `most` tokens. A longer row goes alone.

    Rows that will be `joined` count their own tokens; padded rows count as their group's longest.
    """
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    if joined:
        count = min(len(lengths), math.ceil(sum(min(n, most) for n in lengths) / most))
        while (groups := _balanced(longest_first, lengths, count, most)) is None:
            count += 1
        return groups
    padded: list[list[int]] = []
    for position in longest_first:
        if not padded or lengths[padded[-1][0]] * (len(padded[-1]) + 1) > most:
            padded.append([])
        padded[-1].append(position)
    return padded


def fewest_for_pipeline(stages: int) -> int:
    """Count the micro-batches with which the stages wait for at most a fifth of a step."""
    return max(1, 4 * (stages - 1))


def _balanced(
    longest_first: list[int], lengths: Sequence[int], count: int, most: int
) -> list[list[int]] | None:
    """Give each row to the emptiest group, or return None if that overfills one."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for position in longest_first:
        load, number = loads[0]
        if load and load + lengths[position] > most:
            return None
        groups[number].append(position)
        heapq.heapreplace(loads, (load + lengths[position], number))
    return groups
