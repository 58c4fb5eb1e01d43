"""Partitions every rank's gradient shard into buckets. All ranks compute the same buckets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

Share = Sequence[tuple[int, int, int]]  # (parameter, start, stop) for each span that a rank owns


@dataclass(frozen=True)
class Piece:
    """Elements [start, start + size) of a parameter, at `column` of its owner's row in a bucket."""

    parameter: int
    start: int
    size: int
    column: int
    span: int  # the owner's span that it belongs to
    offset: int  # within that span


@dataclass(frozen=True)
class Bucket:
    """One collective: a row of `width` elements for each rank, which receives that row's sum."""

    rows: tuple[tuple[Piece, ...], ...]
    width: int
    finished: tuple[int, ...] = ()  # the parameters that no later bucket reads


def plan_buckets(shares: Sequence[Share], width: int) -> list[Bucket]:
    rows_by_rank = [_rows(share, width) for share in shares]
    buckets = [
        Bucket(rows, max(sum(piece.size for piece in row) for row in rows))
        for rows in zip_longest(*rows_by_rank, fillvalue=())
    ]
    later: set[int] = set()
    for number in reversed(range(len(buckets))):
        read = {piece.parameter for row in buckets[number].rows for piece in row}
        buckets[number] = replace(buckets[number], finished=tuple(sorted(read - later)))
        later |= read
    return buckets


def _rows(share: Share, width: int) -> Iterator[tuple[Piece, ...]]:
    row: list[Piece] = []
    column = 0
    for span, (parameter, first, stop) in enumerate(share):
        start = first
        while start < stop:
            size = min(stop - start, width - column)
            row.append(Piece(parameter, start, size, column, span, start - first))
            start, column = start + size, column + size
            if column == width:
                yield tuple(row)
                row, column = [], 0
    if row:
        yield tuple(row)
