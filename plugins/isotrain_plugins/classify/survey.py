"""Finds the kind of a data set's labels and their names, or refuses what has two readings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from isotrain import UserError
from isotrain_plugins.classify import Classify, spelling
from isotrain_plugins.classify.labels import COLUMNS

_FRACTION = re.compile(r"[-+]?[$€£]?[\d\s.,]*[.,]\d+(e[-+]?\d+)?\s?[%$€£]?|\d+e-\d+", re.IGNORECASE)
_SEPARATORS = "|;,"
_MOST_LABELS = 10_000  # More than this are probably texts or numbers.


@dataclass
class _Seen:
    names: Counter[str] = field(default_factory=Counter)
    # Of the lists: how many flags each could be, with 0 for one that cannot be flags.
    flag_counts: set[int] = field(default_factory=set)
    either_mark: dict[str, str] = field(default_factory=dict)  # an example for each mark


def survey(task: Classify, records: Iterable[dict[str, Any]]) -> Classify:
    seen = _read(task, records)
    names = [name for name in seen.names if name]  # Tokenizing refuses "", with its line.
    if task.flags is None and task.problem in ("auto", "multi") and _are_flags(seen, task):
        task = replace(task, flags=True)
    if task.flags:
        numbered = list(map(str, range(max(seen.flag_counts, default=0))))
        return replace(task, problem="multi", labels=task.labels or numbered or None)
    problem = task.problem
    if problem == "auto":
        # One fraction decides, so that a stray word among numbers is refused, and is no class.
        fractions = not task.labels and any(map(_FRACTION.fullmatch, names))
        problem = "multi" if seen.flag_counts else "number" if fractions else "single"
        if problem == "number" and task.decimal == "auto":
            _refuse_codes(names)
    if problem == "number":
        _refuse_either_mark(task, seen)
        return replace(task, problem=problem)
    if task.labels:
        return replace(task, problem=problem)
    if task.problem != "single" and not (task.separator or seen.flag_counts):
        _refuse_joined(names, task.problem)
    return replace(task, problem=problem, labels=_classes(seen.names) if names else None)


def _read(task: Classify, records: Iterable[dict[str, Any]]) -> _Seen:
    seen = _Seen()
    for record in records:
        value = next(record[column] for column in COLUMNS if column in record)
        with suppress(UserError):  # Tokenizing refuses it, with its line.
            if (items := spelling.list_in(value, task.separator)) is not None:
                seen.flag_counts.add(len(spelling.flags_in(items) or ()))
            seen.names.update(map(spelling.name_of, [value] if items is None else items))
        if spelling.has_either_mark(value):
            seen.either_mark.setdefault(value.strip()[-4], value.strip())
        if len(seen.names) > _MOST_LABELS and seen.flag_counts in (set(), {0}):
            break
    return seen


def _are_flags(seen: _Seen, task: Classify) -> bool:
    """As names, lists of one length that hold only 0 and 1 would be alike, or repeat a name."""
    counts = seen.flag_counts
    fit = not task.labels or counts == {len(task.labels)}
    return len(counts) == 1 and 0 not in counts and fit


def _refuse_codes(names: list[str]) -> None:
    by_number = defaultdict(list)
    for name in names:
        by_number[spelling.number_in(name)].append(name)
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


def _refuse_either_mark(task: Classify, seen: _Seen) -> None:
    """Another label that can be read in only one way says how the file writes its numbers."""
    others = [name for name in seen.names if not spelling.has_either_mark(name)]
    for mark, example in seen.either_mark.items() if task.decimal == "auto" else ():
        if not any(mark in name and spelling.number_in(name, mark) is not None for name in others):
            raise UserError(
                f"data.train has the label {example}, which is {example.replace(mark, '')} or "
                f"{float(example.replace(mark, '.')):g}. Say which mark begins the fraction, with "
                "task.decimal=point or task.decimal=comma."
            )


def _refuse_joined(names: list[str], problem: str) -> None:
    """A name with a comma in it is one class, unless its parts are met elsewhere too."""
    for separator in _SEPARATORS:
        split = {name: {spelling.folded(one) for one in name.split(separator)} for name in names}
        parts = Counter(part for own in split.values() for part in own)
        for name, own in split.items():
            if len(own) > 1 and (problem == "multi" or all(parts[part] > 1 for part in own)):
                raise UserError(
                    f"data.train has the label {name!r:.60}, which is one name or several. Choose "
                    f"with task.problem=single or task.separator=\"'{separator}'\"."
                )


def _classes(counts: Counter[str]) -> list[str]:
    """Each goes by its most frequent spelling."""
    names = [name for name in counts if name and not spelling.may_be_missing(name)]
    truths = all(spelling.folded(name) in spelling.TRUTHS for name in names)
    chosen: dict[Any, str] = {}
    for name in sorted(names, key=lambda name: (-counts[name], name)):
        chosen.setdefault(
            spelling.TRUTHS[spelling.folded(name)] if truths else spelling.folded(name), name
        )
    if not 2 <= len(chosen) <= _MOST_LABELS:
        found = "only one label" if len(chosen) < 2 else f"over {_MOST_LABELS:,} labels"
        raise UserError(
            f"data.train has {found}, such as {min(names or counts)!r:.40}. Name the right column "
            "with data.columns.label=NAME, list them in task.labels, or set task.problem=number."
        )
    if truths:
        return [chosen[False], chosen[True]]
    numbers = {name: spelling.number_in(name, ".") for name in chosen.values()}
    numeric = None not in numbers.values()
    return sorted(numbers, key=lambda name: (numbers[name] if numeric else 0, name))
