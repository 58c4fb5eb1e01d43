"""Keeps the checkpoint of the best evaluation, and makes `model/` from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from isotrain import Mark, UserError, check_judge, goal_of, hookimpl, option

if TYPE_CHECKING:
    from isotrain import Config, Run

API_VERSION = 1
MARK = Mark.NEITHER
ORDER = 800
STATE_VERSION = 1


@dataclass(frozen=True)
class Options:
    metric: str = option("eval_loss", "The key in metrics.jsonl that each evaluation is judged by.")
    goal: Literal["auto", "min", "max"] = option(
        "auto", "Whether lower or higher is better. `auto` asks the metric."
    )


@hookimpl
def check_config(config: Config) -> list[str]:
    options = config.plugins.keep_best
    return check_judge(config, "plugins.keep_best", options.metric, options.goal)


@hookimpl
def step_finished(metrics: dict[str, Any], run: Run) -> None:
    # Rank 0 decides, since its metrics are the ones that are written.
    if run.rank != 0 or "eval_loss" not in metrics:
        return
    options, state = run.config.plugins.keep_best, run.state("keep_best")
    if options.metric not in metrics:
        raise UserError(
            f"plugins.keep_best.metric={options.metric} is not among the metrics of step "
            f"{run.step}. Use one of {', '.join(metrics)}."
        )
    value = float(metrics[options.metric])
    _, goal = _metric_and_goal(run)
    sign = 1 if goal == "min" else -1
    state["last"] = value
    if math.isfinite(value) and ("best" not in state or sign * value < sign * state["best"]):
        state.update(best=value, step=run.step)
        run.choose_checkpoint()


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    state = run.state("keep_best")
    finite = {key: value for key, value in state.items() if math.isfinite(value)}
    return {"version": STATE_VERSION, "judge": _metric_and_goal(run), "record": finite}


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    if state["version"] > STATE_VERSION:
        raise UserError("This run's keep_best state is from a newer Isotrain. Upgrade Isotrain.")
    if state["judge"] == _metric_and_goal(run):
        run.state("keep_best").update(state["record"])
    elif run.rank == 0:
        run.note("keep_best: the metric or the goal has changed, so the choice starts anew.")


@hookimpl
def report(run: Run) -> dict[str, Any]:
    metric, state = run.config.plugins.keep_best.metric, run.state("keep_best")
    if run.rank == 0 and "best" in state:
        run.note(
            f"keep_best: the model is step {state['step']}'s, at {metric} {state['best']:.4f}."
        )
    return {
        "metric": metric,
        "step": state.get("step"),
        "value": state.get("best"),
        "baseline": {"what": "the last evaluation", "value": state.get("last")},
    }


def _metric_and_goal(run: Run) -> list[str | None]:
    options = run.config.plugins.keep_best
    return [options.metric, goal_of(run.config, options.metric) or options.goal]
