"""Reads the folders of runs, finished or not, without running any code that they name."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.config.convert import flatten, flattened, from_dict, map_text, mark_of
from isotrain.config.former_keys import without_former_keys
from isotrain.config.options import Mark
from isotrain.config.schema import GROUPS, Config
from isotrain.config.stage_folders import STAGES
from isotrain.config.text import read_path, read_untyped
from isotrain.config.yaml_file import read_yaml
from isotrain.runtime.runs import folder as run_folder
from isotrain.runtime.runs.metrics_log import read_metrics
from isotrain.support.credentials import without_credentials
from isotrain.support.errors import UserError
from isotrain.support.quantities import natural_order

_SWEEP = "sweep.json"
_KILLED = "Its launcher was killed, or its machine went down."


@dataclass(frozen=True)
class RunRecord:
    """A run's settings and results, as read from its folder."""

    name: str
    status: str  # running, stopped, failed or finished; a sweep's job may not have started
    # By dotted key, without secrets. It is empty for a sweep's job that never started.
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]  # empty unless the run is finished
    dir: Path = Path()
    steps: int | None = None  # as planned
    cause: str = ""  # of a failure


def mark_of_key(key: str) -> Mark:
    """Whether a dotted key is meaning, layout or neither. An unknown plugin's is meaning."""
    return mark_of(_default_config(), key)


def read_runs(arguments: Sequence[str], may_be_none: bool = False) -> list[RunRecord]:
    """Each argument is a run, a sweep, or a folder of those."""
    found: dict[Path, tuple[Path, str | None]] = {}
    problems = []
    for argument in arguments:
        path = read_path(argument)
        try:
            inside = list(_folders_in(path, depth=3))
        except OSError as error:
            problems.append(f"{argument} cannot be read: {error.strerror}. Check the path.")
            continue
        if not (inside or may_be_none):
            problems.append(
                f"{argument} holds no run. Give a run's folder, a sweep's, or their parent."
            )
        for folder, status in inside:
            found.setdefault(folder.resolve(), (folder, status))
    if problems:
        raise UserError(*problems)
    if not found:
        return []
    shared = Path(os.path.commonpath([path.parent for path in found]))
    return [_read(*found[path], str(path.relative_to(shared))) for path in found]


def _folders_in(path: Path, depth: int) -> Iterator[tuple[Path, str | None]]:
    """The run folders under `path`, each with its status in sweep.json if it has one."""
    if run_folder.has_run_files(path):
        yield path, None
    elif depth:
        entries = sorted(path.iterdir(), key=natural_order)
        children = [entry.name for entry in entries if entry.is_dir()]
        jobs = _json(path / _SWEEP).get("jobs")
        jobs = jobs if isinstance(jobs, dict) else {}
        for name, job in jobs.items():
            is_inside = (path / name).resolve().is_relative_to(path.resolve())
            folder = path / (name if is_inside else Path(name).name)
            status = str(job.get("status")) if isinstance(job, dict) else None
            stages = list(_folders_in(folder, 1)) if (folder / STAGES).is_file() else []
            yield from stages or [(folder, status)]
        for name in children:
            if name not in jobs and os.access(path / name, os.R_OK | os.X_OK):
                yield from _folders_in(path / name, depth - 1)


def _read(folder: Path, in_sweep: str | None, name: str) -> RunRecord:
    if not run_folder.has_run_files(folder):
        status = "missing" if in_sweep == "finished" else str(in_sweep)
        return RunRecord(name, status, {}, [], {}, folder)
    config = read_untyped(without_former_keys(read_yaml(folder / run_folder.CONFIG).values))
    settings = _defaults() | flattened(map_text(config, without_credentials))
    try:
        metrics = [line for line in read_metrics(folder) if isinstance(line, dict)]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
    # A run that is being extended still has the summary of its earlier end.
    summary = {} if (folder / run_folder.UNFINISHED).exists() else _json(folder / "summary.json")
    left = _json(folder / run_folder.UNFINISHED)  # It is empty in a run of an earlier release.
    status, cause = left.get("state", "failed" if in_sweep == "failed" else "stopped"), ""
    if summary:
        status = "finished"
    elif run_folder.is_claimed(folder):
        status = "running"
    elif status != "stopped":
        status, cause = "failed", str(left.get("cause", _KILLED if left else ""))
    steps = summary.get("steps", left.get("steps"))
    return RunRecord(name, status, settings, metrics, summary, folder, steps, cause)


@functools.cache
def _default_config() -> Config:
    return from_dict({})


def _defaults() -> dict[str, Any]:
    """A run from an earlier release lacks the newer keys. A group's keys depend on its member."""
    values = flatten(_default_config()).items()
    return {key: value for key, value in values if key.partition(".")[0] not in GROUPS}


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
