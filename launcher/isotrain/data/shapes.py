"""A shape is a kind of record: the columns that identify it, and how it becomes tokens."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.config.suggest import did_you_mean
from isotrain.data.files.records import Record, column_key
from isotrain.data.rows import Row
from isotrain.support.errors import UserError

if TYPE_CHECKING:
    from isotrain.data.encoder import Encoder

_OTHER_NAMES = {"images": "image"}


@dataclass(frozen=True)
class Shape:
    """A file whose records have all of `columns` is read with `encode(record, encoder)`.

    The record holds `columns` and `optional` under these names, with None for an optional one
    that is absent. An optional name such as `negative_*` holds the list of the columns
    `negative_1`, `negative_2` and so on. `encode` returns one example, or several, which stay
    together in one row as its `segments` where the task's rows can hold several. With none, the
    record is left out and counted. It refuses a record with a `UserError`, which is given the file
    and the line.

    Its tokens are cached. The key covers the file that defines `encode` and the values that
    `encode` closes over; change `version` when anything else changes the result.
    """

    name: str
    columns: Sequence[str]
    encode: Callable[[dict[str, Any], Encoder], Row | Sequence[Row]]
    optional: Sequence[str] = ()
    version: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.columns, str) or isinstance(self.optional, str) or not self.columns:
            raise TypeError(f"the shape {self.name!r} needs a sequence of column names")


def shape_identity(shape: Shape) -> Any:
    code = _code_key(shape.encode)
    return [shape.name, [*shape.columns], [*shape.optional], shape.version, code]


def _code_key(function: Any, depth: int = 0) -> Any:
    if depth > 4 or not callable(function) or inspect.isclass(function):
        return repr(function)
    if isinstance(function, functools.partial):
        return [_code_key(function.func, depth + 1), repr(function.args), repr(function.keywords)]
    if inspect.ismethod(function):
        state = getattr(function.__self__, "__dict__", function.__self__)
        return [_code_key(function.__func__, depth + 1), repr(state)]
    if not inspect.isfunction(function):
        return _code_key(function.__call__, depth + 1)
    code = function.__code__
    file = Path(code.co_filename)
    constants = [value for value in code.co_consts if not inspect.iscode(value)]
    return [
        file.read_bytes().hex() if file.is_file() else [code.co_names, repr(constants)],
        [function.__qualname__, code.co_firstlineno, code.co_code.hex()],
        repr((function.__defaults__, function.__kwdefaults__)),
        [_code_key(cell.cell_contents, depth + 1) for cell in function.__closure__ or ()],
    ]


class Columns:
    """Finds our columns in a user's records, whatever their case and through `data.columns`."""

    def __init__(self, shapes: Sequence[Shape], mapping: Mapping[str, str]) -> None:
        self._shapes, self._mapping = shapes, dict(mapping)
        known = list(dict.fromkeys(name for shape in shapes for name in _names(shape)))
        for name, column in mapping.items():
            if name not in known:
                fix = did_you_mean(str(name), known) or f" Ours are {', '.join(known)}."
                if column in known:
                    fix = f" Our name goes on the left: data.columns.{column}={name}."
                raise UserError(f"data.columns.{name} is not a column of any shape.{fix}")

    def is_header(self, names: Sequence[str]) -> bool:
        keys = (column_key(name) for name in names if len(name) < 200)
        return bool(self.matches(self._shapes, dict.fromkeys(keys)))

    def detect(self, record: Record) -> Shape:
        """The fitting shape that takes the most from `data.columns`. The first wins ties."""
        if matches := self.matches(self._shapes, record):
            return max(matches, key=lambda shape: len(self.mapped(shape, record)))
        found = ", ".join(f'"{str(name)[:30]}"' for name in list(record)[:12]) or "none"
        kinds = "; ".join(" + ".join(shape.columns) for shape in self._shapes)
        absent = [name for name in self._mapping.values() if self._find(record, name) is None]
        fix = "Map yours with data.columns, as in data.columns.text=body or "
        fix += "data.columns.prompt=question data.columns.completion=answer."
        if absent:
            fix = f'data.columns names "{absent[0]}", which is not among them.'
        raise UserError(f"its columns ({found}) fit no known shape ({kinds}). {fix}")

    def mapped(self, shape: Shape, record: Record) -> list[str]:
        """The shape's columns that this record gives through `data.columns`."""
        return [
            name
            for name in _names(shape)
            if name in self._mapping and self._find(record, self._mapping[name]) is not None
        ]

    def unused(self, shape: Shape, record: Record, unread: Sequence[str] = ()) -> list[str]:
        """The record's columns that the shape does not take, or that are among its `unread`."""
        read = (name for name in _names(shape) if name not in unread)
        used = {path[0] for name in read if (path := self._path(record, name))}
        used.update(key for name in shape.optional for key in _numbered(record, name))
        return [str(name) for name in record if name not in used]

    def select(self, shape: Shape, record: Record) -> Record:
        selected: Record = {}
        for name in _names(shape):
            if name.endswith("*"):
                selected[name] = [record[key] for key in _numbered(record, name)]
                continue
            path = self._path(record, name)
            if path is None and name in shape.columns:
                raise UserError(
                    f'this record has no "{self._mapping.get(name, name)}". The file\'s first '
                    f"record has the shape {shape.name}, and a file holds one shape."
                )
            selected[name] = functools.reduce(dict.__getitem__, path, record) if path else None
        return selected

    def matches(self, shapes: Sequence[Shape], record: Record) -> list[Shape]:
        return [s for s in shapes if all(self._path(record, name) for name in s.columns)]

    def _path(self, record: Record, name: str) -> list[str] | None:
        if name in self._mapping and (path := self._find(record, self._mapping[name])):
            return path
        # A column that is mapped to another of our names no longer counts under its own name.
        if any(column_key(column) == name for column in self._mapping.values()):
            return None
        path = self._find(record, name)
        if path is None and name in _OTHER_NAMES:
            return self._find(record, _OTHER_NAMES[name])
        return path

    def _find(self, record: Any, name: str) -> list[str] | None:
        """The keys that lead to a column. `translation.en` looks inside an object."""
        if not isinstance(record, dict):
            return None
        keys = [key for key in record if column_key(str(key)) == column_key(name)]
        if len(keys) > 1:
            raise UserError(f'"{keys[0]}" and "{keys[1]}" name the same column. Remove one.')
        if keys:
            return keys
        outer, dot, inner = name.partition(".")
        if dot and (start := self._find(record, outer)):
            rest = self._find(record[start[0]], inner)
            return start + rest if rest else None
        return None


def _numbered(record: Record, name: str) -> list[str]:
    if not name.endswith("*"):
        return []
    pattern = re.escape(name.rstrip("_*")) + r"_?(\d{1,9})"
    found = ((re.fullmatch(pattern, column_key(str(key))), key) for key in record)
    return [key for _, key in sorted((int(match[1]), key) for match, key in found if match)]


def _names(shape: Shape) -> list[str]:
    return [*shape.columns, *shape.optional]
