"""Reads one record's texts and labels."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from isotrain import Encoder, Row, UserError, list_in, number_in
from isotrain_plugins.classify import Classify, spelling

COLUMNS = ("label", "labels")
PAIRS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    *(("query", name) for name in ("document", "passage", "answer", "response")),
    ("question", "answer"),
)
_DECIMAL_MARKS = {"auto": "auto", "point": ".", "comma": ","}


@dataclass(frozen=True)
class Reader:
    task: Classify
    texts: tuple[str, str]  # the columns of the text, and of the second of a pair
    column: str

    def encode(self, record: dict[str, Any], encoder: Encoder) -> Row:
        """The labels go in `Row.values`. `Row.labels` is a dummy that counts as one target."""
        task, value = self.task, record[self.column]
        items = list_in(value, task.separator)
        if items is not None and task.problem != "multi":
            raise UserError(f'"{self.column}" is a list, which needs task.problem=multi.')
        among = "" if task.problem in ("number", "binary") else f", with the labels {self._listed}"
        encoder.note(f"read as task.problem={task.problem}{among}")
        values: Any
        if task.problem == "number":
            values = [self._number(value)]
        elif task.problem == "binary":
            values = [self._chance(value)]
        elif task.flags:
            values = self._flags(items or [])
        elif task.problem == "multi":
            values = self._multi_hot([value] if items is None else items)
        else:
            values = [self._index(value)]
        ids = encoder.framed(*(record[name] for name in self.texts))
        return Row(ids, np.zeros(1, np.int64), values=values)

    def _number(self, value: Any) -> float:
        if (number := number_in(value, _DECIMAL_MARKS[self.task.decimal])) is None:
            raise UserError(
                f'"{self.column}" must be a number such as 1234.5, and is {value!r:.40}. If the '
                "labels are names, set task.problem=single."
            )
        return number

    def _chance(self, value: Any) -> float:
        number = number_in(value, _DECIMAL_MARKS[self.task.decimal])
        chance = spelling.TRUTHS.get(spelling.folded(spelling.name_of(value)), number)
        if chance is None or not 0 <= chance <= 1:
            raise UserError(
                f'"{self.column}" must be yes, no or a number from 0 to 1, and is {value!r:.40}. '
                "For other scores, set task.problem=number."
            )
        return float(chance)

    def _flags(self, items: list[Any]) -> list[float]:
        if len(flags := spelling.flags_in(items) or []) != len(self._indices):
            raise UserError(
                f'"{self.column}" must have a value from 0 to 1 for each of the '
                f"{len(self._indices)} labels, and is {items!r:.40}."
            )
        return flags

    def _multi_hot(self, items: list[Any]) -> Any:
        chosen = set(map(self._index, items))
        if len(chosen) < len(items):
            raise UserError(
                f'"{self.column}" repeats a label. List each that applies once, or give a 0 or 1 '
                "for each label in every record."
            )
        flags = np.zeros(len(self._indices))
        flags[list(chosen)] = 1
        return flags

    def _index(self, value: Any) -> int:
        if not (name := spelling.name_of(value)):
            raise UserError(f'"{self.column}" has no value. Fill it in, or remove this record.')
        if name in self._indices:
            return self._indices[name]
        if spelling.may_be_missing(name):
            raise UserError(
                f"the label {name} is a missing value or a class. Leave such records out with "
                "data.on_error=skip, or list it with the others in task.labels."
            )
        if (index := self._indices_by_variant.get(spelling.folded(name))) is not None:
            return index
        is_index = name.isdecimal() and not any(known.isdecimal() for known in self._indices)
        if is_index and int(name) < len(self._indices):
            return int(name)
        raise UserError(
            f"the label {name!r:.40} is not one of {self._listed}. List them all in task.labels."
        )

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.task.names)}

    @cached_property
    def _indices_by_variant(self) -> dict[str, int]:
        """By folded name. Two labels that mean true and false also take `yes`, `0` and so on."""
        found = {spelling.folded(name): index for name, index in self._indices.items()}
        truths = {spelling.TRUTHS.get(name): index for name, index in found.items()}
        if len(found) == 2 and truths.keys() == {False, True}:
            return {word: truths[truth] for word, truth in spelling.TRUTHS.items()}
        return found

    @cached_property
    def _listed(self) -> str:
        shown = ", ".join(islice(self._indices, 10))
        return f"{shown}, ..." if len(self._indices) > 10 else shown
