"""Finds the labels of a data set, and reads those of one record."""

import ast
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from isotrain import Encoder, Row, UserError

COLUMNS = ("label", "labels")
_FRACTION = re.compile(r"[-+]?[\d\s.,]*[.,]\d+(e[-+]?\d+)?|\d+e-\d+", re.IGNORECASE)
_MOST_LABELS = 10_000  # More than this are probably texts or numbers.


def survey(
    records: Iterable[dict[str, Any]], problem: str, given: list[str] | None
) -> tuple[Any, list[str] | None]:
    """The kind of problem and the names of its labels, where those are left open."""
    names: set[str] = set()
    lists = False
    for record in records:
        value = _parsed(next(record[column] for column in COLUMNS if column in record))
        lists |= isinstance(value, list)
        names.update(map(_name, value if isinstance(value, list) else [value]))
        if len(names) > _MOST_LABELS:
            break
    names.discard("")  # Tokenizing refuses it, with its line.
    if problem == "auto":
        # One fraction decides, so that a stray word among numbers is refused, and is no class.
        fractions = not given and any(map(_FRACTION.fullmatch, names))
        problem = "multi" if lists else "number" if fractions else "single"
    if problem == "number" or given or not names:
        return problem, given
    if not 2 <= len(names) <= _MOST_LABELS:
        found = "only one label" if len(names) == 1 else f"over {_MOST_LABELS:,} labels"
        raise UserError(
            f"data.train has {found}, such as {min(names)!r:.40}. Name the right column with "
            "data.columns.label=NAME, list them in task.labels, or set task.problem=number."
        )
    numeric = all(_number(name) is not None for name in names)
    return problem, sorted(names, key=float if numeric else str)


def encode(
    column: str, problem: str, numbers: dict[str, int], record: dict[str, Any], encoder: Encoder
) -> Row:
    """The row's one label counts it as one target. Its values say what it should be given."""
    value = _parsed(record[column])
    if isinstance(value, list) and problem != "multi":
        raise UserError(f'"{column}" is a list, which needs task.problem=multi.')
    among = "" if problem == "number" else f", with the labels {_listed(numbers)}"
    encoder.note(f"read as task.problem={problem}{among}")
    values: list[float]
    if problem == "number":
        if (number := _number(_name(value))) is None:
            raise UserError(
                f'"{column}" must be a number such as 1234.5, and is {value!r:.40}. If the labels '
                "are names, set task.problem=single."
            )
        values = [number]
    elif problem == "multi":
        chosen = [
            _index(one, column, numbers) for one in (value if isinstance(value, list) else [value])
        ]
        if len(set(chosen)) < len(chosen):
            raise UserError(
                f'"{column}" repeats a label. List those that apply, not a 0 or 1 for each.'
            )
        values = [index in chosen for index in numbers.values()]
    else:
        values = [_index(value, column, numbers)]
    return Row(encoder.framed(record["text"]), np.zeros(1, np.int64), values=tuple(values))


def _index(value: Any, column: str, numbers: dict[str, int]) -> int:
    if not (name := _name(value)):
        raise UserError(f'"{column}" has no value. Fill it in, or remove this record.')
    if name in numbers:
        return numbers[name]
    counts_in = name.isdecimal() and not any(known.isdecimal() for known in numbers)
    if counts_in and int(name) < len(numbers):
        return int(name)
    known = _listed(numbers)
    raise UserError(f"the label {name!r:.40} is not one of {known}. List them all in task.labels.")


def _listed(numbers: dict[str, int]) -> str:
    return ", ".join(islice(numbers, 10)) + ", ..." * (len(numbers) > 10)


def _parsed(value: Any) -> Any:
    """A table holds a list as text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(value.strip())
    return value


def _name(value: Any) -> str:
    """A label has one name in every format, so 1, 1.0 and "1" are alike, as are True and "true"."""
    if value is None or value != value:
        return ""
    name = str(value).strip()
    if (number := _number(name)) is not None and number.is_integer() and "." in name:
        return str(int(number))
    return name.lower() if name.lower() in ("true", "false") else name


def _number(name: str) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(name)):
            return number
    return None
