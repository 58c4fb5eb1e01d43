"""Rows that are read from stores, through a table of which examples each row holds."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.data.mapped import Mapped
from isotrain.data.rows import IGNORE, Ints, Row
from isotrain.data.store import Store

MEMBER = np.dtype([("store", "<i4"), ("example", "<i8")])
ROW = np.dtype([("first", "<i8"), ("members", "<i4"), ("length", "<i4"), ("targets", "<i4")])


@dataclass(frozen=True)
class StoredRows:
    stores: tuple[Store, ...]
    folder: Path  # holds `rows`, each of which is a range of `members`

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self.stores, self.folder)

    @cached_property
    def _rows(self) -> Mapped:
        return Mapped(self.folder / "rows", ROW)

    @cached_property
    def _members(self) -> Mapped:
        return Mapped(self.folder / "members", MEMBER)

    def __len__(self) -> int:
        return len(self._rows.array)

    def lengths(self, indices: Ints) -> Ints:
        return self._rows.take(indices, "length")

    def targets(self, indices: Ints) -> Ints:
        return self._rows.take(indices, "targets")

    def row(self, index: int, epoch: int = 0) -> Row:
        examples = [self.stores[store].example(number) for store, number in self._held(index)]
        if len(examples) == 1:
            return Row(*examples[0])
        for _, labels in examples:
            labels[0] = IGNORE
        return Row(
            np.concatenate([input_ids for input_ids, _ in examples]),
            np.concatenate([labels for _, labels in examples]),
            tuple(len(input_ids) for input_ids, _ in examples),
        )

    def origin(self, index: int) -> str:
        origins = (self.stores[store].origin(number) for store, number in self._held(index))
        return "; ".join(dict.fromkeys(origins))

    def _held(self, index: int) -> list[tuple[int, int]]:
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} of {len(self)}")
        first, members, *_ = self._rows.span(int(index), 1).item()
        return list(self._members.span(first, members).tolist())
