"""Finds the kind of a data set's labels and their names, or refuses what has two readings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from isotrain import UserError, list_in, number_in
from isotrain_plugins.classify import Classify, spelling
from isotrain_plugins.classify.labels import COLUMNS

_FRACTION = re.compile(r"[-+]?[$€£]?[\d\s.,]*[.,]\d+(e[-+]?\d+)?\s?[%$€£]?|\d+e-\d+", re.IGNORECASE)
_SEPARATORS = "|;,"
_MOST_LABELS = 10_000  # More than this are probably texts or numbers.


@dataclass
class _Seen:
    names: Counter[str] = field(default_factory=Counter)
    # The lengths of the lists that can be read as flags, and 0 if any list cannot.
    flag_counts: set[int] = field(default_factory=set)
    either_mark: dict[str, str] = field(default_factory=dict)  # an example for each mark


def survey(task: Classify, records: Iterable[dict[str, Any]]) -> Classify:
    seen = _read(task, records)
    names = [name for name in seen.names if name]  # Tokenizing reports "", with its line number.
    if task.flags is None and task.problem in ("auto", "multi") and _are_flags(seen, task):
        task = replace(task, flags=True)
    if task.flags:
        numbered = list(map(str, range(max(seen.flag_counts, default=0))))
        return replace(task, problem="multi", labels=task.labels or numbered or None)
    problem = task.problem
    if problem == "auto":
        # A single fraction is enough, so a stray word among numbers is an error and not a class.
        fractions = not task.labels and any(map(_FRACTION.fullmatch, names))
        if seen.flag_counts:
            problem = "multi"
        elif fractions:
            problem = "number"
            if task.decimal == "auto":
                _refuse_codes(names)
        else:
            problem = "single"
    if problem == "number":
        if task.decimal == "auto":
            _refuse_either_mark(seen)
        return replace(task, problem=problem)
    if task.labels:
        return replace(task, problem=problem)
    if task.problem != "single" and not (task.separator or seen.flag_counts):
        _refuse_joined(names, task.problem)
    return replace(task, problem=problem, labels=_classes(seen.names) if names else None)


def _read(task: Classify, records: Iterable[dict[str, Any]]) -> _Seen:
    seen = _Seen()
    for record in records:
        value = next(record[column] for column in (*COLUMNS, "score") if column in record)
        with suppress(UserError):  # Tokenizing reports a bad label, with its line number.
            if (items := list_in(value, task.separator)) is not None:
                seen.flag_counts.add(len(spelling.flags_in(items) or ()))
            seen.names.update(map(spelling.name_of, [value] if items is None else items))
        if spelling.has_either_mark(value):
            seen.either_mark.setdefault(value.strip()[-4], value.strip())
        if len(seen.names) > _MOST_LABELS and seen.flag_counts in (set(), {0}):
            break
    return seen


def _are_flags(seen: _Seen, task: Classify) -> bool:
    """Lists of equal length, with values from 0 to 1, hold a flag per label and not names."""
    counts = seen.flag_counts
    fit = not task.labels or counts == {len(task.labels)}
    return len(counts) == 1 and 0 not in counts and fit


def _refuse_codes(names: list[str]) -> None:
    """Refuse labels that may only look like numbers: 1.1 beside 1.10, or a list such as 3,4."""
    by_number = defaultdict(list)
    for name in names:
        by_number[number_in(name)].append(name)
    for number, alike in by_number.items():
        if number is not None and not number.is_integer() and len(alike) > 1:
            raise UserError(
                f"data.train has the labels {alike[0]} and {alike[1]}, which are one number or two "
                "names. Choose with task.problem=number or task.problem=single."
            )
    if listed := next((name for name in names if re.fullmatch(r"\d+,\s?\d+", name)), None):
        raise UserError(
            f"data.train has the label {listed}, which is a number with a decimal comma or with "
            "thousands, or a list of two labels. Choose with task.decimal=comma, "
            "task.decimal=point or task.separator=\"','\"."
        )


def _refuse_either_mark(seen: _Seen) -> None:
    """Refuse a label such as 1,200, unless another label shows that its mark begins a fraction."""
    others = [name for name in seen.names if not spelling.has_either_mark(name)]
    for mark, example in seen.either_mark.items():
        if not any(mark in name and number_in(name, mark) is not None for name in others):
            raise UserError(
                f"data.train has the label {example}, which is {example.replace(mark, '')} or "
                f"{float(example.replace(mark, '.')):g}. Say which mark begins the fraction, with "
                "task.decimal=point or task.decimal=comma."
            )


def _refuse_joined(names: list[str], problem: str) -> None:
    """A name with a comma in it is one class, unless its parts are met elsewhere too."""
    for separator in _SEPARATORS:
        parts_of = {name: set(map(spelling.folded, name.split(separator))) for name in names}
        counts = Counter(part for parts in parts_of.values() for part in parts)
        for name, parts in parts_of.items():
            if len(parts) > 1 and (problem == "multi" or all(counts[part] > 1 for part in parts)):
                raise UserError(
                    f"data.train has the label {name!r:.60}, which is one name or several. Choose "
                    f"with task.problem=single or task.separator=\"'{separator}'\"."
                )


def _classes(counts: Counter[str]) -> list[str]:
    """The sorted class names, each in its most frequent spelling."""
    names = [name for name in counts if name and not spelling.may_be_missing(name)]
    truths = all(spelling.folded(name) in spelling.TRUTHS for name in names)
    chosen: dict[Any, str] = {}
    for name in sorted(names, key=lambda name: (-counts[name], name)):
        folded = spelling.folded(name)
        chosen.setdefault(spelling.TRUTHS[folded] if truths else folded, name)
    if not 2 <= len(chosen) <= _MOST_LABELS:
        found = "only one label" if len(chosen) < 2 else f"over {_MOST_LABELS:,} labels"
        raise UserError(
            f"data.train has {found}, such as {min(names or counts)!r:.40}. Name the right column "
            "with data.columns.label=NAME, list them in task.labels, or set task.problem=number."
        )
    if truths:
        return [chosen[False], chosen[True]]
    numbers = {name: number_in(name, ".") for name in chosen.values()}
    numeric = None not in numbers.values()
    return sorted(numbers, key=lambda name: (numbers[name] if numeric else 0, name))
