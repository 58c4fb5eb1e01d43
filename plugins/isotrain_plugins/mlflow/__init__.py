"""Logs the config, each step's metrics and the plugins' tables to MLflow."""

from __future__ import annotations

import importlib.util
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from isotrain import Mark, UserError, hookimpl, option

if TYPE_CHECKING:
    from isotrain import Config, Run

API_VERSION = 1
MARK = Mark.NEITHER
ORDER = 900
SKIP_VERIFY = "it would log the check as a run"
STATE_VERSION = 1

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


@dataclass(frozen=True)
class Options:
    uri: str | None = option(
        None, "The server or database. Default: `MLFLOW_TRACKING_URI`, or `sqlite:///mlflow.db`."
    )
    experiment: str | None = option(
        None, "The experiment. Default: `MLFLOW_EXPERIMENT_NAME`, or `isotrain`."
    )
    name: str | None = option(None, "The run's name. Default: its folder's.")
    tags: dict[str, str] = option({}, "The run's tags.")


@hookimpl
def check_config(config: Config) -> list[str]:
    uri, found = config.plugins.mlflow.uri, []
    packages = ["mlflow"]
    if _uri(config).startswith(_DATABASES):
        packages += ["sqlalchemy", "alembic"]
    if missing := [name for name in packages if not _is_installed(name)]:
        names = " ".join(missing).replace("mlflow", "mlflow-skinny")
        found.append(f"plugins.mlflow lacks packages that it needs. Run: pip install {names}")
    try:
        if uri and urlsplit(uri).password:
            found.append(
                "plugins.mlflow.uri holds a password, which would be saved in the run's folder. "
                "Put the whole URI in MLFLOW_TRACKING_URI instead."
            )
    except ValueError as error:
        found.append(f"plugins.mlflow.uri is not a URI ({error}). Write it like http://host:5000.")
    return found


def _uri(config: Config) -> str:
    given = config.plugins.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI")
    return given or "sqlite:///mlflow.db"


def _is_installed(name: str) -> bool:
    found = importlib.util.find_spec(name)
    return bool(found and found.origin)  # a folder of that name is found too, with no origin


@hookimpl
def before_training(run: Run) -> None:
    if run.rank == 0:
        from isotrain_plugins.mlflow.tracker import Tracker

        state = run.state("mlflow")
        state["tracker"] = tracker = Tracker(run, _uri(run.config), state.get("id"))
        state["id"] = tracker.id


@hookimpl
def step_finished(metrics: dict[str, Any], run: Run) -> None:
    if tracker := run.state("mlflow").get("tracker"):
        tracker.log(run.step, metrics)


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    return {"version": STATE_VERSION, "id": run.state("mlflow").get("id")}


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    if state["version"] > STATE_VERSION:
        raise UserError("This run's mlflow state is from a newer Isotrain. Upgrade Isotrain.")
    run.state("mlflow")["id"] = state["id"]


@hookimpl
def report(run: Run) -> dict[str, Any]:
    state = run.state("mlflow")
    state["finished"] = True  # only a finished run reports
    return {"id": state.get("id")}


@hookimpl
def close(run: Run) -> None:
    state = run.state("mlflow")
    if tracker := state.pop("tracker", None):
        if sys.exception():
            tracker.end("FAILED")
        else:
            tracker.end("FINISHED" if "finished" in state else "KILLED")
