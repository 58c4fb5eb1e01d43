"""`data.skip`: takes records out of the loss, and leaves every other row where it was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from isotrain.config.suggest import one_of
from isotrain.config.text import read_path
from isotrain.data.rows import IGNORE, Ints, Row
from isotrain.data.store import StoredRows
from isotrain.support.errors import UserError

Place = tuple[str, int]  # a file's name as the run lists it, and a line


def skipped_places(entries: Sequence[str], names: Sequence[str]) -> list[Place]:
    """A file may be given by its listed name, by another path to it, or by its last part."""
    places = []
    for entry in entries:
        file, _, line = entry.rpartition(":")
        if not (file and line.isdecimal()):
            raise UserError(f"data.skip: {entry} is not FILE:LINE, as in train.jsonl:212.")
        found = {file} & set(names)
        found = found or {name for name in names if PurePath(name).match(file)}
        found = found or {n for n in names if read_path(n).resolve() == read_path(file).resolve()}
        if len(found) != 1:
            options = one_of(sorted(found or set(names))[:5])
            fault = "fits several files" if found else "is not among the training files"
            raise UserError(f"data.skip: {file} {fault}. Use a name such as {options}.")
        places.append((found.pop(), int(line)))
    return places


def check_places(rows: StoredRows, places: Sequence[Place]) -> None:
    for name, line in places:
        if not (found := rows.examples_at(name, line)):
            raise UserError(
                f"data.skip: no training record starts at {name}:{line}. It may be held out. "
                "`isotrain data --step N` shows each row's file and line."
            )
        if len({row for row, _ in found}) > 1 and len(found) == len(rows.examples_at(name, None)):
            raise UserError(
                f"data.skip: all of {name} is in line {line}. Save it with a record in each line."
            )


@dataclass(frozen=True)
class SkippingRows:
    """The skipped examples keep their tokens, and lose their labels."""

    stored: StoredRows
    skipped: Mapping[int, set[int]]  # for a row, the places of those examples in it

    @classmethod
    def of(cls, rows: StoredRows, places: Sequence[Place]) -> "SkippingRows":
        skipped: dict[int, set[int]] = {}
        for place in places:
            for row, example in rows.examples_at(*place):
                skipped.setdefault(row, set()).add(example)
        return cls(rows, skipped)

    def __len__(self) -> int:
        return len(self.stored)

    def lengths(self, indices: Ints) -> Ints:
        return self.stored.lengths(indices)

    def targets(self, indices: Ints) -> Ints:
        counts = self.stored.targets(indices)
        for at in np.flatnonzero(np.isin(indices, list(self.skipped))):
            counts[at] = np.count_nonzero(self.row(int(indices[at])).labels != IGNORE)
        return counts

    def row(self, index: int, epoch: int = 0) -> Row:
        row = self.stored.row(index, epoch)
        if not (skipped := self.skipped.get(index)):
            return row
        labels = [
            np.full_like(example.labels, IGNORE) if number in skipped else example.labels
            for number, example in enumerate(row.examples())
        ]
        return replace(row, labels=np.concatenate(labels))

    def origin(self, index: int) -> str:
        return self.stored.origin(index)
