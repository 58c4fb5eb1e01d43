"""Ends the run once its evaluations stop improving."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from isotrain import Mark, UserError, check_judge, goal_of, hookimpl, option

if TYPE_CHECKING:
    from isotrain import Config, Run

API_VERSION = 1
MARK = Mark.NEITHER  # like train.steps, it changes where the curve ends and not the curve
ORDER = 800  # after the plugins that add metrics
STATE_VERSION = 1


@dataclass(frozen=True)
class Options:
    patience: int = option(3, "Evaluations in a row without a gain that end the run.", minimum=1)
    min_delta: float = option(0.0, "A gain must beat the best by more than this.", minimum=0)
    metric: str = option("eval_loss", "The key in metrics.jsonl that each evaluation is judged by.")
    goal: Literal["auto", "min", "max"] = option(
        "auto", "Whether lower or higher is better. `auto` asks the metric."
    )


@hookimpl
def check_config(config: Config) -> list[str]:
    options = config.plugins.early_stop
    return check_judge(config, "plugins.early_stop", options.metric, options.goal)


@hookimpl
def after_step(metrics: dict[str, Any], run: Run) -> None:
    # Rank 0 decides, since its metrics are the ones that are written.
    if run.rank != 0 or "eval_loss" not in metrics:
        return
    options, state = run.config.plugins.early_stop, run.state("early_stop")
    if options.metric not in metrics:
        raise UserError(
            f"plugins.early_stop.metric={options.metric} is not among the metrics of step "
            f"{run.step}. Use one of {', '.join(metrics)}."
        )
    value = float(metrics[options.metric])
    _, goal = _metric_and_goal(run)
    sign = 1 if goal == "min" else -1
    gain = sign * (state["best"] - value) if "best" in state else math.inf
    if math.isfinite(value) and gain > options.min_delta:
        state.update(best=value, best_step=run.step, waited=0)
        return
    state["waited"] = state.get("waited", 0) + 1
    if state["waited"] >= options.patience and run.step < run.steps:
        state["stopped_at"] = run.step
        evaluations = "evaluations" if state["waited"] > 1 else "evaluation"
        run.note(
            f"early_stop: ending at step {run.step} of {run.steps}, since {options.metric} has not "
            f"improved in {state['waited']} {evaluations}."
        )
        run.request_stop()


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    record = dict(run.state("early_stop"))
    return {"version": STATE_VERSION, "judge": _metric_and_goal(run), "record": record}


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    if state["version"] > STATE_VERSION:
        raise UserError("This run's early_stop state is from a newer Isotrain. Upgrade Isotrain.")
    if state["judge"] == _metric_and_goal(run):
        run.state("early_stop").update(state["record"])
    elif run.rank == 0:
        run.note("early_stop: the metric or the goal has changed, so the count starts anew.")


@hookimpl
def report(run: Run) -> dict[str, Any]:
    state = run.state("early_stop")
    return {
        "stopped_early": state.get("stopped_at") == run.step,
        "steps": run.step,
        "best_step": state.get("best_step"),
        "best": state.get("best"),
        "baseline": {"what": "the planned run", "steps": run.steps},
    }


def _metric_and_goal(run: Run) -> list[str | None]:
    options = run.config.plugins.early_stop
    return [options.metric, goal_of(run.config, options.metric) or options.goal]
