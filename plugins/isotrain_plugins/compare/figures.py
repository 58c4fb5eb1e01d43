"""Reads figures from a run's metrics, in which a plugin may have written anything."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeGuard

from isotrain import RunRecord


def evaluation_keys(runs: Sequence[RunRecord]) -> list[str]:
    """What the evaluations measure besides the loss over all sets."""
    keys = {key for run in runs for line in run.metrics for key in line if key.startswith("eval_")}
    return sorted(keys - {"eval_loss", "eval_tokens"})


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and math.isfinite(value)


def curve(metrics: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    """Each step that has a finite value, with that value."""
    points = ((line.get("step"), line.get(key)) for line in metrics)
    return [(step, value) for step, value in points if is_number(step) and is_number(value)]


def tokens_per_second(run: RunRecord) -> float | None:
    """As in the run's summary, the first step is left out, since it includes one-off setup."""
    steady = run.metrics[1:] or run.metrics
    tokens = sum(value for _, value in curve(steady, "input_tokens"))
    seconds = sum(value for _, value in curve(steady, "step_seconds"))
    return tokens / seconds if seconds > 0 else None


def parent_of(run: RunRecord, runs: Sequence[RunRecord]) -> int | None:
    """The number of the run from which this one branched, if that is among those shown.

    Folders move, so the parent is the run of that name whose log has the same step as the fork.
    """
    step, name = run.settings.get("run.branch_step"), run.settings.get("run.branch_from")
    if not (name and type(step) is int and 0 < step <= len(run.metrics)):
        return None
    for number, other in enumerate(runs):
        is_named = other is not run and other.dir.resolve().name == Path(str(name)).resolve().name
        if is_named and other.metrics[step - 1 : step] == [run.metrics[step - 1]]:
            return number
    return None


def branch_step(run: RunRecord, runs: Sequence[RunRecord]) -> int:
    """The step from which a run's curves are drawn. Before it, a branch's are its parent's."""
    return 0 if parent_of(run, runs) is None else int(run.settings["run.branch_step"])


def from_step(points: list[tuple[float, float]], step: int) -> list[tuple[float, float]]:
    """It begins with the last point up to that step, so that a branch grows out of its parent."""
    return [point for point in points if point[0] <= step][-1:] + [p for p in points if p[0] > step]
