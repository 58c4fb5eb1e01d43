"""Applies a function to whole parameters that are sharded over ranks.

Each parameter has one owner, which gathers the shards, calls the function and scatters the result.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.model.parameter_shard import Cut, Shard


@dataclass(frozen=True)
class _Piece:
    cut: Cut | None
    start: int
    stop: int

    def of(self, whole: Tensor) -> Tensor:
        return (self.cut.of(whole) if self.cut else whole).reshape(-1)[self.start : self.stop]

    def write(self, whole: Tensor, values: Tensor) -> None:
        part = self.cut.of(whole) if self.cut else whole
        flat = part.reshape(-1)  # It is a copy if the cut leaves gaps.
        flat[self.start : self.stop] = values
        part.copy_(flat.view_as(part))


@dataclass(frozen=True)
class _Assignment:
    name: str
    owner: int
    holders: dict[int, _Piece]
    senders: dict[int, _Piece]  # one rank for each distinct piece, since ranks may hold copies


class Owners:
    """Every rank must construct this, and make the same calls."""

    def __init__(
        self, shards: Sequence[Shard], shapes: Mapping[str, tuple[int, ...]], device: torch.device
    ) -> None:
        self._shards = {shard.local.name: shard for shard in shards}
        self._shapes, self._device = shapes, device
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        pieces = {n: _Piece(s.local.cut, s.start, s.stop) for n, s in self._shards.items()}
        by_rank = [pieces] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(by_rank, pieces)
        self._rounds = _rounds(by_rank, shapes)

    def add(
        self,
        source: Callable[[Shard], Tensor],
        function: Callable[[Tensor], Tensor],
        scales: Mapping[str, float],
    ) -> None:
        """Add `function(whole)` to each parameter, where `whole` joins its shards' `source`s."""
        for tasks in self._rounds:
            owned = next((task for task in tasks if task.owner == self._rank), None)
            outgoing = {
                t.owner: source(self._shards[t.name]) for t in tasks if self._rank in t.senders
            }
            senders = owned.senders if owned else {}
            received, results = self._exchange(outgoing, senders), {}
            if owned:
                whole = torch.zeros(self._shapes[owned.name], device=self._device)
                for rank, piece in senders.items():
                    piece.write(whole, received[rank])
                whole = function(whole).float()
                results = {rank: piece.of(whole) for rank, piece in owned.holders.items()}
            held = [task for task in tasks if self._rank in task.holders]
            received = self._exchange(results, {t.owner: t.holders[self._rank] for t in held})
            for task in held:
                shard = self._shards[task.name]
                result = received[task.owner].to(shard.master.device)
                shard.view_in(shard.master).add_(result, alpha=scales.get(task.name, 1))

    def _exchange(
        self, outgoing: dict[int, Tensor], expected: dict[int, _Piece]
    ) -> dict[int, Tensor]:
        if self._ranks == 1:
            return outgoing
        nothing, ranks = torch.empty(0, device=self._device), range(self._ranks)
        parts = [outgoing.get(rank, nothing).to(self._device) for rank in ranks]
        sizes = [piece.stop - piece.start if piece else 0 for piece in map(expected.get, ranks)]
        incoming = nothing.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, torch.cat(parts), sizes, list(map(len, parts)))
        return dict(enumerate(incoming.split(sizes)))


def _rounds(
    by_rank: Sequence[Mapping[str, _Piece]], shapes: Mapping[str, tuple[int, ...]]
) -> list[list[_Assignment]]:
    """Choose the owners, in rounds in which each rank owns at most one parameter.

    The largest parameters come first. Each goes to the holder that owns the fewest elements so far.
    """
    holders: dict[str, dict[int, _Piece]] = defaultdict(dict)
    for rank, pieces in enumerate(by_rank):
        for name, piece in pieces.items():
            holders[name][rank] = piece
    loads, queues = Counter[int](), defaultdict(list)
    for name in sorted(holders, key=lambda name: (-math.prod(shapes[name]), name)):
        owner = min(holders[name], key=loads.__getitem__)
        loads[owner] += math.prod(shapes[name])
        sender_of = {piece: rank for rank, piece in holders[name].items()}
        sender_of[holders[name][owner]] = owner
        senders = {rank: piece for piece, rank in sender_of.items()}
        queues[owner].append(_Assignment(name, owner, holders[name], senders))
    return [list(filter(None, tasks)) for tasks in zip_longest(*queues.values())]
