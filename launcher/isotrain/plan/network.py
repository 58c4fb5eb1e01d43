"""Sorts each rank's traffic into what stays within a host and what crosses to another."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from isotrain.context.cost import Along, Traffic
from isotrain.grid import Grid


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
    sent = [[traffic for traffic in stage if traffic.bytes] for stage in by_stage]
    for rank in range(grid.world_size):
        place, host = replace(grid, rank=rank), rank // grid.devices
        for traffic in sent[place.stage]:
            if peers := _peers(place, traffic.along, traffic.ring):
                near = sum(peer // grid.devices == host for peer in peers)
                within[rank] += traffic.bytes * near // len(peers)
                between[host] += traffic.bytes * (len(peers) - near) // len(peers)
    most = (max(counts.values(), default=0) for counts in (within, between))
    return Wire(within.total(), between.total(), *most)


def _peers(place: Grid, along: Along, ring: bool) -> list[int]:
    rank, per_stage = place.rank, place.data_ranks * place.tensor_ranks
    if along in ("data", "tensor"):
        own, size, stride = place.tensor_rank, place.tensor_ranks, 1
        if along == "data":
            own, size, stride = place.data_rank, place.data_ranks, place.tensor_ranks
        steps = range(1, min(2, size) if ring else size)
        return [rank + ((own + step) % size - own) * stride for step in steps]
    stage = {
        "next_stage": place.stage + 1,
        "previous_stage": place.stage - 1,
        "end_stages": place.stages - 1 if place.stage == 0 else 0,
    }[along]
    exists = 0 <= stage < place.stages and stage != place.stage
    return [rank + (stage - place.stage) * per_stage] if exists else []
