"""Sorts runs by a metric, and gives their results as JSON."""

from collections.abc import Sequence
from typing import Any

from isotrain import RunRecord, UserError
from isotrain_plugins.compare.figures import is_number, tokens_per_second
from isotrain_plugins.compare.settings import Difference

_LOWER_IS_BETTER = ("loss", "mae", "ter", "kl", "cross_entropy", "perplexity", "grad_norm")


def last_values(run: RunRecord) -> dict[str, float | None]:
    """Each metric's latest value. It is None where that was not finite."""
    latest = {key: value for line in run.metrics for key, value in line.items()}
    numbers = {key: value for key, value in latest.items() if value is None or is_number(value)}
    return numbers | {"tokens_per_second": tokens_per_second(run)}


def sorted_by(runs: Sequence[RunRecord], key: str, reverse: bool) -> list[RunRecord]:
    """Losses and errors ascend, and all else descends. Runs without the metric come last."""
    values = [last_values(run) for run in runs]
    if not any(key in found for found in values):
        known = ", ".join(sorted({name for found in values for name in found}))
        raise UserError(f"--sort {key}: no run has that metric. They have {known}.")
    ascends = key.removeprefix("eval_").partition("/")[0] in _LOWER_IS_BETTER
    sign = 1 if ascends != reverse else -1
    ranks = [(found.get(key) is None, sign * (found.get(key) or 0)) for found in values]
    return [run for _, run in sorted(zip(ranks, runs, strict=True), key=lambda pair: pair[0])]


def as_json(runs: Sequence[RunRecord], found: Sequence[Difference]) -> list[dict[str, Any]]:
    return [
        {
            "name": run.name,
            "dir": str(run.dir),
            "state": run.status,
            "steps": len(run.metrics),
            "settings": {difference.key: difference.values[number] for difference in found},
            "metrics": last_values(run),
        }
        for number, run in enumerate(runs)
    ]
