"""Logs the config, each step's metrics and the plugins' tables to Weights & Biases."""

from __future__ import annotations

import importlib.util
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from isotrain import Mark, UserError, hookimpl, option

if TYPE_CHECKING:
    from isotrain import Config, Run

API_VERSION = 1
MARK = Mark.NEITHER
ORDER = 900
SKIP_VERIFY = "it would log the check as a run"
STATE_VERSION = 1


@dataclass(frozen=True)
class Options:
    project: str | None = option(None, "The project. Default: `WANDB_PROJECT`, or `isotrain`.")
    entity: str | None = option(None, "The user or team. Default: your own.")
    name: str | None = option(None, "The run's name. Default: its folder's.")
    group: str | None = option(None, "A group to put the run in.")
    tags: list[str] = option([], "The run's tags.")
    mode: Literal["auto", "online", "offline"] = option(
        "auto", "`offline` only writes under `logs/wandb`; `auto` follows `WANDB_MODE`."
    )


@hookimpl
def check_config(config: Config) -> list[str]:
    found = importlib.util.find_spec("wandb")
    if found and found.origin:  # a folder named wandb is found too, with no origin
        return []
    return ["plugins.wandb needs the wandb package. Run: pip install wandb"]


@hookimpl
def before_training(run: Run) -> None:
    if run.rank != 0:
        return
    import wandb
    import yaml

    options, state = run.config.plugins.wandb, run.state("wandb")
    project = options.project or os.environ.get("WANDB_PROJECT") or "isotrain"
    try:
        tracker = wandb.init(
            project=project,
            entity=options.entity,
            name=options.name or run.dir.resolve().name,
            group=options.group,
            tags=options.tags or None,
            mode=None if options.mode == "auto" else options.mode,
            dir=run.dir / "logs",
            id=state.get("id"),
            resume="allow" if "id" in state else None,
            config=yaml.safe_load((run.dir / "config.yaml").read_bytes()),
            allow_val_change=True,  # a run may resume on another layout
            settings=wandb.Settings(console="off", symlink=False),
        )
    except wandb.Error as error:
        raise UserError(
            f"plugins.wandb could not start its run: {error}\nRun `wandb login` or set "
            "WANDB_API_KEY on host 0, or set plugins.wandb.mode=offline."
        ) from error
    # wandb's own counter only rises, and a resume may repeat the steps after its checkpoint.
    tracker.define_metric("*", step_metric="step")
    state.update(tracker=tracker, id=tracker.id, url=None if tracker.offline else tracker.url)
    run.note(f"wandb: logging to {state['url'] or run.dir / 'logs' / 'wandb'}")


@hookimpl
def step_finished(metrics: dict[str, Any], run: Run) -> None:
    if tracker := run.state("wandb").get("tracker"):
        tracker.log({key: _loggable(value) for key, value in metrics.items()})


def _loggable(value: Any) -> Any:
    """A list of records becomes a table."""
    if not (isinstance(value, list) and value and all(isinstance(row, dict) for row in value)):
        return value.tolist() if hasattr(value, "tolist") else value
    import wandb

    columns = list(dict.fromkeys(key for row in value for key in row))
    return wandb.Table(columns=columns, data=[[row.get(key) for key in columns] for row in value])


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    return {"version": STATE_VERSION, "id": run.state("wandb").get("id")}


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    if state["version"] > STATE_VERSION:
        raise UserError("This run's wandb state is from a newer Isotrain. Upgrade Isotrain.")
    run.state("wandb")["id"] = state["id"]


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return {key: run.state("wandb").get(key) for key in ("id", "url")}


@hookimpl
def close(run: Run) -> None:
    if tracker := run.state("wandb").pop("tracker", None):
        import wandb

        tracker.finish(exit_code=1 if sys.exception() else 0)
        wandb.teardown()  # a rank ends without running exit handlers
