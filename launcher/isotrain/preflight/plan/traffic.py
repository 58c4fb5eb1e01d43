"""Sorts each rank's traffic into what stays within a host and what crosses to another."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from isotrain.runtime.cost import Traffic
from isotrain.runtime.grid import Grid


@dataclass(frozen=True)
class Wire:
    """Bytes in a step."""

    within_hosts: int = 0
    between_hosts: int = 0
    most_within: int = 0  # that one rank sends within its host
    most_between: int = 0  # that one host sends to others

    @property
    def total(self) -> int:
        return self.within_hosts + self.between_hosts


def wire(grid: Grid, by_stage: Sequence[Iterable[Traffic]]) -> Wire:
    within: Counter[int] = Counter()  # by rank
    between: Counter[int] = Counter()  # by host
    for stage, sent in enumerate(by_stage):
        for traffic in sent:
            if not traffic.bytes:
                continue
            for rank, peers in _receivers(grid, stage, traffic):
                host = rank // grid.devices
                near = sum(peer // grid.devices == host for peer in peers)
                within[rank] += traffic.bytes * near // len(peers)
                between[host] += traffic.bytes * (len(peers) - near) // len(peers)
    most = (max(counts.values(), default=0) for counts in (within, between))
    return Wire(within.total(), between.total(), *most)


def _receivers(grid: Grid, stage: int, traffic: Traffic) -> Iterator[tuple[int, list[int]]]:
    """Each of a stage's ranks that sends this traffic, and to whom."""
    end = grid.stages - 1 if stage == 0 else 0
    stages = {"next_stage": stage + 1, "previous_stage": stage - 1, "end_stages": end}
    if (other := stages.get(traffic.along)) is not None:
        if 0 <= other < grid.stages and other != stage:
            yield from ((line[stage], [line[other]]) for line in grid.groups("pipeline").tolist())
        return
    for group in np.split(grid.groups(traffic.along), grid.stages)[stage].tolist():
        for place, rank in enumerate(group):
            if others := group[place + 1 :] + group[:place]:
                yield rank, others[:1] if traffic.ring else others
