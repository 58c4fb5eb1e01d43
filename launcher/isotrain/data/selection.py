"""Which examples make up a set of rows: the held-out split, the mixture and the packing.

All of it is a pure function of the examples' content, so neither the seed nor the host moves it.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from isotrain.data.rows import Ints
from isotrain.data.store import Store
from isotrain.data.stored_rows import MEMBER, ROW
from isotrain.errors import UserError

_MOST_REPEATS = 50_000_000  # examples that a mixture may add to an epoch

# The examples of one record, which stay together.
GROUP = np.dtype([("store", "<i4"), ("first", "<i8"), ("examples", "<i4"), ("digest", "<u8")])
Groups = NDArray[Any]


def groups_of(stores: Sequence[Store]) -> Groups:
    parts = []
    for number, store in enumerate(stores):
        first = np.flatnonzero(~store.index["joined"])
        groups = np.zeros(len(first), GROUP)
        groups["store"], groups["first"] = number, first
        groups["examples"] = np.diff(first, append=len(store.index))
        groups["digest"] = np.add.reduceat(store.index["input_digest"], first)
        parts.append(groups)
    return np.concatenate(parts)


def held_out(digests: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_]:
    """Choose the rows with the lowest digests, so that equal rows fall on the same side."""
    values, copies = np.unique(digests, return_counts=True)
    if len(values) < 2:
        raise UserError(
            f"data.eval={fraction} cannot hold out part of the data, which has only one distinct "
            "row. Give more data or a smaller data.seq_len, or set data.eval=null."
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


def mixed(groups: Groups, weights: Sequence[float]) -> Groups:
    """Repeat the sources up to their shares, and spread each evenly over the epoch."""
    sources = [groups[groups["store"] == number] for number in range(len(weights))]
    counts = mixture_counts([len(source) for source in sources], weights)
    parts, positions = [], []
    for source, count in zip(sources, counts, strict=True):
        passes, rest = divmod(count, max(1, len(source)))
        extra = np.sort(np.argsort(source["digest"], kind="stable")[:rest])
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


def write_rows(
    folder: Path, stores: Sequence[Store], groups: Groups, pack_to: int | None
) -> dict[str, Any]:
    """Write the tables that `StoredRows` reads, and return the fingerprint and the totals."""
    sizes = groups["examples"].astype(np.int64)
    row_of = np.repeat(np.arange(len(groups)), sizes)
    members = np.zeros(len(row_of), MEMBER)
    members["store"] = groups["store"][row_of]
    members["example"] = (groups["first"] - np.cumsum(sizes) + sizes)[row_of] + np.arange(
        len(row_of)
    )

    def column(name: str) -> NDArray[Any]:
        values = np.empty(len(members), stores[0].index.dtype[name])
        for number, store in enumerate(stores):
            own = members["store"] == number
            values[own] = store.index[name][members["example"][own]]
        return values

    if pack_to is not None:
        row_of = best_fit(column("length"), pack_to)
        members = members[np.argsort(row_of, kind="stable")]
    counts = np.bincount(row_of)
    rows = np.zeros(len(counts), ROW)
    rows["members"], rows["first"] = counts, np.cumsum(counts) - counts
    for name in ("length", "targets"):
        rows[name] = np.add.reduceat(column(name), rows["first"])
    (folder / "members").write_bytes(members.tobytes())
    (folder / "rows").write_bytes(rows.tobytes())
    fingerprint = xxhash.xxh3_128(rows["members"].tobytes())
    for name in ("input_digest", "label_digest"):
        fingerprint.update(column(name).tobytes())
    return {
        "fingerprint": fingerprint.hexdigest(),
        "examples": len(members),
        "segmented": len(members) > len(rows),
        "longest_labels": int(column("label_length").max()),
        "by_source": np.bincount(groups["store"], minlength=len(stores)).tolist(),
    }
