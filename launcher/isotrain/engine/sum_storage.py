"""Where an exact run keeps its sums: whole on every rank, or sharded over the data ranks."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.config.schema import Config
from isotrain.grid import Grid
from isotrain.models.local import LocalParameter, Shard

_BUCKET = 1 << 23  # elements in one collective

# Scales a parameter's gradient, and rounds it to integers.
ToIntegers = Callable[[str, Tensor], Tensor]


def pieces(start: int, stop: int, device: torch.device) -> Iterator[slice]:
    """Runs that stay in a CPU's cache, and that end at the same places whatever `start` is."""
    size = piece_size(device)
    for first in range(start - start % size, stop, size):
        yield slice(max(start, first), min(stop, first + size))


def piece_size(device: torch.device) -> int:
    return 1 << (17 if device.type == "cpu" else 24)


def shards_sums(config: Config) -> bool:
    return config.parallel.zero >= 2 and config.replicas > 1


class WholeSums:
    """Each rank adds up its own rows, and the ranks add their sums once a step."""

    def __init__(
        self, own: Sequence[LocalParameter], grid: Grid, device: torch.device, convert: ToIntegers
    ) -> None:
        self._grid, self._device, self._convert = grid, device, convert
        sizes = [math.prod(local.shape) for local in own]
        self._flat = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self._sums = dict(zip((local.name for local in own), self._flat.split(sizes), strict=True))

    def clear(self) -> None:
        self._flat.zero_()

    def add(self, name: str, gradient: Tensor) -> None:
        total, values = self._sums[name], gradient.reshape(-1)
        for piece in pieces(0, len(values), self._device):
            total[piece].add_(self._convert(name, values[piece]))

    def add_lookup(self, name: str, gradient: Tensor, ids: Tensor) -> None:
        """For an embedding, whose other rows are zero."""
        if ids.is_cuda:  # Finding the distinct ids would wait for the device.
            self.add(name, gradient)
            return
        rows, total = ids.unique(), self._sums[name].view(gradient.shape)
        total[rows] += self._convert(name, gradient[rows])

    def end_pass(self) -> None:
        pass

    def reduce(self, shared: Sequence[str], ends: Any) -> None:
        """`ends` pairs the ranks of a pipeline's first and last stage, which share some names."""
        for name in shared:
            dist.all_reduce(self._sums[name], group=ends)
        for bucket in self._flat.split(_BUCKET) if self._grid.data_ranks > 1 else ():
            dist.all_reduce(bucket, group=self._grid.data_group)

    def totals(self) -> Iterator[tuple[str, Tensor]]:
        """Every piece of every parameter's sum over the ranks, as a new fp32 tensor."""
        for name, total in self._sums.items():
            for piece in pieces(0, len(total), self._device):
                yield name, total[piece].float()

    def total(self, name: str, piece: slice) -> Tensor:
        """The same for elements that this rank updates."""
        return self._sums[name][piece].float()


class ShardedSums:
    """Each rank adds up an equal part of every piece, from all the ranks' rows.

    Gradients travel in their own type, which is narrower than their sums'. They leave in one fixed
    order, last parameter first, so the collectives match even where a rank's row skips a module.
    """

    def __init__(
        self,
        own: Sequence[LocalParameter],
        grid: Grid,
        device: torch.device,
        convert: ToIntegers,
        shards: Sequence[Shard],
        embedding: str | None,
    ) -> None:
        self._grid, self._device, self._convert = grid, device, convert
        self._own, self._embedding = {local.name: local for local in own}, embedding
        self._shards = {shard.local.name: shard for shard in shards}
        self._sums = {
            local.name: [
                torch.zeros(self._part(piece), dtype=torch.int64, device=device)
                for piece in self._pieces(local.name)
            ]
            for local in own
        }
        self._unsent = deque(reversed(self._own))
        self._terms: dict[str, list[Tensor]] = {}
        self._kept: dict[str, Tensor] = {}  # the totals of this rank's shards

    def clear(self) -> None:
        self._kept.clear()
        torch._foreach_zero_([part for parts in self._sums.values() for part in parts])

    def add(self, name: str, gradient: Tensor) -> None:
        self._terms.setdefault(name, []).append(gradient.reshape(-1))
        # An embedding may get more terms until the pass ends.
        while (
            self._unsent and self._unsent[0] in self._terms and self._unsent[0] != self._embedding
        ):
            self._send(self._unsent.popleft())

    def add_lookup(self, name: str, gradient: Tensor, ids: Tensor) -> None:
        self.add(name, gradient)

    def end_pass(self) -> None:
        while self._unsent:
            self._send(self._unsent.popleft())
        self._unsent.extend(reversed(self._own))

    def _send(self, name: str) -> None:
        terms, ranks = self._terms.pop(name, []), self._grid.data_ranks
        # An embedding's terms must become integers before they are added to each other.
        as_integers = name == self._embedding
        dtype = torch.int64 if as_integers else self._own[name].parameter.dtype
        for piece, total in zip(self._pieces(name), self._sums[name], strict=True):
            outgoing = torch.zeros(ranks * len(total), dtype=dtype, device=self._device)
            for term in terms:
                values = self._convert(name, term[piece]) if as_integers else term[piece]
                outgoing[: len(values)].add_(values)
            incoming = torch.empty_like(outgoing)
            dist.all_to_all_single(incoming, outgoing, group=self._grid.data_group)
            integers = incoming if as_integers else self._convert(name, incoming)
            total.add_(integers.view(ranks, -1).sum(0))

    def reduce(self, shared: Sequence[str], ends: Any) -> None:
        """Each pass has done it."""

    def totals(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers every piece in turn, and keeps what `total` will be asked for."""
        for name, parts in self._sums.items():
            shard, kept = self._shards.get(name), []
            for piece, part in zip(self._pieces(name), parts, strict=True):
                gathered = part.new_empty(self._grid.data_ranks, len(part), dtype=torch.float32)
                dist.all_gather(list(gathered), part.float(), group=self._grid.data_group)
                whole = gathered.flatten()[: piece.stop - piece.start]
                if shard and shard.start < piece.stop and piece.start < shard.stop:
                    first = max(0, shard.start - piece.start)
                    kept.append(whole[first : shard.stop - piece.start].clone())
                yield name, whole
            if kept:
                self._kept[name] = torch.cat(kept)

    def total(self, name: str, piece: slice) -> Tensor:
        first = self._shards[name].start
        return self._kept[name][piece.start - first : piece.stop - first]

    def _pieces(self, name: str) -> Iterator[slice]:
        return pieces(0, math.prod(self._own[name].shape), self._device)

    def _part(self, piece: slice) -> int:
        return math.ceil((piece.stop - piece.start) / self._grid.data_ranks)
