"""Reads figures from a run's metrics, in which a plugin may have written anything."""

import math
from collections.abc import Sequence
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
