"""Skips a step whose gradient norm is far above the recent ones."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import hookimpl, option

if TYPE_CHECKING:
    from isotrain import Run

API_VERSION = 1

_FEWEST_NORMS = 5  # A median of fewer says too little.
_MOST_REPORTED = 100


@dataclass(frozen=True)
class Options:
    factor: float = option(5.0, "A spike is this many times the recent norms' median.", above=1)
    window: int = option(50, "How many of the latest steps count as recent.", minimum=1)


@hookimpl
def grad_norm_limit(run: Run) -> float | None:
    options = run.config.plugins.spikes
    norms = run.state("spikes").get("norms", [])[-options.window :]
    if len(norms) < min(_FEWEST_NORMS, options.window):
        return None
    return float(options.factor * statistics.median(norms))


@hookimpl
def after_step(metrics: dict[str, Any], run: Run) -> None:
    state, norm = run.state("spikes"), metrics["grad_norm"]
    # A step with nothing to teach, as in RL, has a norm of 0, and must not pull the median down.
    if not (norm and math.isfinite(norm)):
        return
    # A skipped step counts too, so that a lasting rise becomes the new normal.
    state["norms"] = [*state.get("norms", []), norm][-run.config.plugins.spikes.window :]
    if metrics.get("skipped"):
        state["count"] = state.get("count", 0) + 1
        latest = {"step": run.step, "grad_norm": norm}
        state["steps"] = [*state.get("steps", []), latest][-_MOST_REPORTED:]


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    return dict(run.state("spikes"))


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    run.state("spikes").update(state)


@hookimpl
def report(run: Run) -> dict[str, Any]:
    state = run.state("spikes")
    return {"skipped_steps": state.get("count", 0), "latest": state.get("steps", [])}
