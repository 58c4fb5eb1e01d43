"""Which examples make up a set of rows: the held-out split, the mixture and the packing.

All of it is a pure function of the examples' content, so neither the seed nor the host changes it.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from isotrain.data.cache import Facts, cached
from isotrain.data.rows import Ints
from isotrain.data.store import MEMBER, ROW, JoinedStore
from isotrain.support.errors import UserError

_MOST_REPEATS = 50_000_000  # examples that a mixture may add to an epoch

Side = Literal["train", "eval"]


def selection(
    stores: Sequence[JoinedStore],
    side: Side,
    fraction: float | None,
    weights: Sequence[float] | None,
    pack_to: int | None,
) -> tuple[Path, Facts]:
    choice = (side, fraction, weights, pack_to)
    key = ["rows", [store.key for store in stores], *choice]
    return cached(key, lambda folder: write_selection(folder, stores, *choice))[:2]


def write_selection(
    folder: Path,
    stores: Sequence[JoinedStore],
    side: Side,
    fraction: float | None,
    weights: Sequence[float] | None,
    pack_to: int | None,
) -> Facts:
    """Write the tables that `StoredRows` reads, and return the fingerprint and the totals."""

    def column(name: str) -> NDArray[Any]:
        return np.concatenate([store.column(name) for store in stores])

    # Examples are numbered through all the stores. A record's examples stay together, and
    # `firsts` has the number of each record's first.
    bounds = np.cumsum([0, *map(len, stores)])
    firsts = np.flatnonzero(~column("joined"))
    digests = np.add.reduceat(column("input_digest"), firsts)
    records = np.arange(len(firsts))
    if fraction is not None:
        by_prompt = _group_digests(digests, column("prompt_digest")[firsts])
        is_held_out = held_out(by_prompt, fraction)
        records = records[is_held_out if side == "eval" else ~is_held_out]
    by_store = np.split(records, np.searchsorted(firsts[records], bounds[1:-1]))
    counts = before_mixing = list(map(len, by_store))
    if weights:
        counts = mixture_counts(before_mixing, weights)
        records = _mixed(by_store, counts, digests)

    sizes = np.diff(firsts, append=bounds[-1])[records]
    examples = np.repeat(firsts[records] - _starts(sizes), sizes) + np.arange(sizes.sum())
    if pack_to is not None:
        row_of = best_fit(column("length")[examples], pack_to)
        examples, sizes = examples[np.argsort(row_of, kind="stable")], np.bincount(row_of)

    members = np.zeros(len(examples), MEMBER)
    members["store"] = np.searchsorted(bounds, examples, "right") - 1
    members["example"] = examples - bounds[members["store"]]
    rows = np.zeros(len(sizes), ROW)
    rows["members"], rows["first"] = sizes, _starts(sizes)
    for name in ("length", "targets"):
        rows[name] = np.add.reduceat(column(name)[examples], rows["first"])
    (folder / "members").write_bytes(members.tobytes())
    (folder / "rows").write_bytes(rows.tobytes())

    fingerprint = xxhash.xxh3_128(rows["members"].tobytes())
    for name in ("input_digest", "label_digest"):
        fingerprint.update(column(name)[examples].tobytes())
    return {
        "fingerprint": fingerprint.hexdigest(),
        "examples": len(members),
        "records": len(records),
        "segmented": len(members) > len(rows),
        "longest_labels": int(column("label_length")[examples].max()),
        "by_source": counts,
        "before_mixing": before_mixing,
    }


def _starts(sizes: Ints) -> Ints:
    return np.cumsum(sizes) - sizes


def _group_digests(digests: NDArray[np.uint64], prompts: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Give the records that share a prompt one digest, the sum of their distinct digests."""
    if not len(grouped := np.flatnonzero(prompts)):
        return digests
    groups = np.unique(prompts[grouped], return_inverse=True)[1]
    distinct = np.unique(digests[grouped], return_index=True)[1]
    sums, shared = np.zeros(groups.max() + 1, np.uint64), digests.copy()
    np.add.at(sums, groups[distinct], digests[grouped][distinct])
    shared[grouped] = sums[groups]
    return shared


def held_out(digests: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_]:
    """Choose the rows with the lowest digests, so that equal rows fall on the same side."""
    values, copies = np.unique(digests, return_counts=True)
    if len(values) < 2:
        raise UserError(
            f"data.eval={fraction} cannot hold out part of the data, which has only one distinct "
            "row or prompt. Give more data or a smaller data.seq_len, or set data.eval=null."
        )
    last = np.argmin(np.abs(np.cumsum(copies)[:-1] - fraction * len(digests)))
    return np.asarray(digests <= values[last])


def mixture_counts(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Count each source's examples in the shortest epoch that has these shares and omits none."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    if not scale * sum(weights) - sum(sizes) <= _MOST_REPEATS:
        raise UserError(
            f"The weights in data.train would repeat more than {_MOST_REPEATS:,} examples in each "
            "epoch. Bring them closer to the sources' sizes, or use a part of the largest."
        )
    return [
        round(scale * weight) if size else 0 for size, weight in zip(sizes, weights, strict=True)
    ]


def _mixed(sources: Sequence[Ints], counts: Sequence[int], digests: NDArray[np.uint64]) -> Ints:
    """Repeat each source's records up to its count, and spread them evenly over the epoch."""
    parts, positions = [], []
    for source, count in zip(sources, counts, strict=True):
        passes, rest = divmod(count, max(1, len(source)))
        extra = np.sort(np.argsort(digests[source], kind="stable")[:rest])
        parts += [np.tile(source, passes), source[extra]]
        positions.append((np.arange(count) + 0.5) / max(1, count))
    return np.concatenate(parts)[np.argsort(np.concatenate(positions), kind="stable")]


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """Assign the examples, longest first, each to the fullest row that has room for it.

    Rows are numbered in the order of their first examples.
    """
    rows = np.empty(len(lengths), np.int64)
    rooms: list[int] = []  # the distinct amounts of free room, in order
    waiting: dict[int, list[int]] = {}
    opened = 0
    order = np.argsort(-lengths, kind="stable")
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room = opened, capacity
            opened += 1
        else:
            room = rooms[place]
            row = waiting[room].pop()
            if not waiting[room]:
                del waiting[room], rooms[place]
        rows[example] = row
        if (room := room - length) > 0:
            if room not in waiting:
                insort(rooms, room)
            waiting.setdefault(room, []).append(row)
    _, first_examples = np.unique(rows, return_index=True)
    return np.argsort(np.argsort(first_examples))[rows]
