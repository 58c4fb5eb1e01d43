"""Keeps the gradients' integer sums whole on every rank, or sharded over the data ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from isotrain.config.schema import Config
from isotrain.model.parameter_shard import LocalParameter, Shard
from isotrain.runtime.grid import Grid

_REDUCED_AT_ONCE = 1 << 23  # elements

# Scales a parameter's gradient, and rounds it to integers.
ToIntegers = Callable[[str, Tensor], Tensor]


def pieces(start: int, stop: int, device: torch.device) -> Iterator[slice]:
    """Slices that fit in a CPU's cache, and whose boundaries do not depend on `start`."""
    size = piece_size(device)
    for first in range(start - start % size, stop, size):
        yield slice(max(start, first), min(stop, first + size))


def piece_size(device: torch.device) -> int:
    return 1 << (17 if device.type == "cpu" else 24)


def shards_sums(config: Config, trained: int, bucket: int) -> bool:
    """Whether to shard the sums. It costs traffic in every pass, so small sums stay whole."""
    return config.parallel.zero >= 2 and config.replicas > 1 and trained > bucket


def exchanged_at_once(bucket: int, device: str) -> int:
    """The elements in one collective of sharded sums, unless a single piece has more."""
    return min(bucket, 1 << (20 if device == "cpu" else 25))


class WholeSums:
    """Each rank adds up its own rows, and the ranks add their sums once a step."""

    def __init__(
        self,
        trained: Sequence[LocalParameter],
        grid: Grid,
        device: torch.device,
        convert: ToIntegers,
    ) -> None:
        self._grid, self._device, self._convert = grid, device, convert
        sizes = [math.prod(local.shape) for local in trained]
        self._flat = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        names = [local.name for local in trained]
        self._sums = dict(zip(names, self._flat.split(sizes), strict=True))

    def clear(self) -> None:
        self._flat.zero_()

    def add(self, name: str, gradient: Tensor) -> None:
        total, values = self._sums[name], gradient.reshape(-1)
        for piece in pieces(0, len(values), self._device):
            total[piece].add_(self._convert(name, values[piece]))

    def add_lookup(self, name: str, gradient: Tensor, ids: Tensor) -> None:
        """Add an embedding's gradient, in which only the rows of `ids` are not zero."""
        if ids.is_cuda:  # Finding the distinct ids would wait for the device.
            self.add(name, gradient)
            return
        rows, total = ids.unique(), self._sums[name].view(gradient.shape)
        total[rows] += self._convert(name, gradient[rows])

    def end_pass(self) -> None:
        pass

    def reduce(self, shared: Sequence[str], tied_group: Any) -> None:
        """Sum the `shared` parameters over a pipeline's end stages, then all over data ranks."""
        for name in shared:
            dist.all_reduce(self._sums[name], group=tied_group)
        if self._grid.data_ranks > 1:
            for bucket in self._flat.split(_REDUCED_AT_ONCE):
                dist.all_reduce(bucket, group=self._grid.data_group)

    def totals(self) -> Iterator[tuple[str, Tensor]]:
        """Every piece of every parameter's sum over the ranks, as a new fp32 tensor."""
        for name, total in self._sums.items():
            for piece in pieces(0, len(total), self._device):
                yield name, total[piece].float()

    def total(self, name: str, piece: slice) -> Tensor:
        """One piece of a sum, as a new fp32 tensor. It must be a piece that this rank updates."""
        return self._sums[name][piece].float()


class ShardedSums:
    """Each rank adds up an equal part of every bucket, from all the ranks' rows.

    Gradients are sent in their own dtype, which is narrower than the sums' int64. Their order is
    fixed, last parameter first, so the collectives match even where a rank's row skips a module.
    """

    def __init__(
        self,
        trained: Sequence[LocalParameter],
        grid: Grid,
        device: torch.device,
        convert: ToIntegers,
        shards: Sequence[Shard],
        embedding: str | None,
        bucket: int,
    ) -> None:
        self._grid, self._device, self._convert, self._embedding = grid, device, convert, embedding
        self._shards = {shard.local.name: shard for shard in shards}
        self._buckets = _buckets(trained, embedding, device, exchanged_at_once(bucket, device.type))
        self._sums = [
            torch.zeros(math.ceil(bucket.size / grid.data_ranks), dtype=torch.int64, device=device)
            for bucket in self._buckets
        ]
        self._sent = 0  # buckets, in this pass
        self._terms: dict[str, list[Tensor]] = {}
        self._kept: dict[str, Tensor] = {}  # the totals of this rank's shards

    def clear(self) -> None:
        self._kept.clear()
        torch._foreach_zero_(self._sums)

    def add(self, name: str, gradient: Tensor) -> None:
        self._terms.setdefault(name, []).append(gradient.reshape(-1))
        # An embedding may get more terms until the pass ends.
        while self._sent < len(self._buckets) and all(
            entry.name in self._terms and entry.name != self._embedding
            for entry in reversed(self._buckets[self._sent].entries)
        ):
            self._send_next()

    def add_lookup(self, name: str, gradient: Tensor, ids: Tensor) -> None:
        self.add(name, gradient)

    def end_pass(self) -> None:
        while self._sent < len(self._buckets):
            self._send_next()
        self._sent = 0

    def _send_next(self) -> None:
        bucket, total = self._buckets[self._sent], self._sums[self._sent]
        self._sent += 1
        ranks = self._grid.data_ranks
        as_integers = bucket.dtype == torch.int64
        outgoing = total.new_zeros(ranks * len(total), dtype=bucket.dtype)
        for name, piece, place, is_last in bucket.entries:
            for term in self._terms.get(name, ()):
                outgoing[place].add_(
                    self._convert(name, term[piece]) if as_integers else term[piece]
                )
            if is_last:
                self._terms.pop(name, None)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self._grid.data_group)
        first = self._grid.data_rank * len(total)
        for name, _, place, _ in bucket.entries:
            span = slice(max(0, place.start - first), min(len(total), place.stop - first))
            if span.start < span.stop:
                values = incoming.view(ranks, -1)[:, span]
                total[span].add_((values if as_integers else self._convert(name, values)).sum(0))

    def reduce(self, shared: Sequence[str], tied_group: Any) -> None:
        """Nothing is left to do, since every pass has reduced its gradients."""

    def totals(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers every bucket in turn, and keeps what `total` will be asked for."""
        kept: list[Tensor] = []
        for bucket, part in zip(self._buckets, self._sums, strict=True):
            gathered = part.new_empty(self._grid.data_ranks, len(part), dtype=torch.float32)
            dist.all_gather(list(gathered), part.float(), group=self._grid.data_group)
            for name, piece, place, is_last in bucket.entries:
                whole, shard = gathered.flatten()[place], self._shards.get(name)
                if shard and shard.start < piece.stop and piece.start < shard.stop:
                    first = max(0, shard.start - piece.start)
                    kept.append(whole[first : shard.stop - piece.start].clone())
                if is_last and kept:
                    self._kept[name], kept = torch.cat(kept), []
                yield name, whole.clone()  # A dot product's rounding may depend on its alignment.

    def total(self, name: str, piece: slice) -> Tensor:
        shard = self._shards[name]
        kept = self._kept.pop(name) if piece.stop == shard.stop else self._kept[name]
        return kept[piece.start - shard.start : piece.stop - shard.start]


class _Entry(NamedTuple):
    name: str
    piece: slice  # of the parameter
    place: slice  # in the bucket
    is_last: bool  # of the parameter's pieces


@dataclass
class _Bucket:
    """The pieces that travel in one collective."""

    dtype: torch.dtype
    entries: list[_Entry] = field(default_factory=list)
    size: int = 0


def _buckets(
    trained: Sequence[LocalParameter], embedding: str | None, device: torch.device, most: int
) -> list[_Bucket]:
    buckets: list[_Bucket] = []
    for local in reversed(trained):
        # An embedding's terms must become integers before they are added to each other.
        dtype = torch.int64 if local.name == embedding else local.parameter.dtype
        elements = math.prod(local.shape)
        for piece in pieces(0, elements, device):
            size = piece.stop - piece.start
            if not buckets or buckets[-1].dtype != dtype or buckets[-1].size + size > most:
                buckets.append(_Bucket(dtype))
            bucket = buckets[-1]
            place = slice(bucket.size, bucket.size + size)
            bucket.entries.append(_Entry(local.name, piece, place, piece.stop == elements))
            bucket.size += size
    return buckets
