"""A run from start to end: compose, launch, and on each host check, train and export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.compose.compose import compose
from isotrain.launch import steps
from isotrain.launch.host import Host
from isotrain.launch.run import launch


class RunResult(NamedTuple):
    dir: Path
    summary: dict[str, Any]


def train(overrides: Sequence[str] = ()) -> RunResult:
    """Do what `isotrain train` does with these `key=value` words.

    Raises UserError before anything starts, RunFailed, or RunStopped for a run that can resume.
    """
    if isinstance(overrides, str):
        raise TypeError(f"train takes a list of overrides, such as {overrides.split()!r}")
    config = compose(list(overrides))
    return RunResult(*launch(config, attempt))


def attempt(host: Host) -> None:
    """Every host goes through these steps, and goes through them again at each restart."""
    job = host.check(steps.prepare)
    if job is None:  # The run is finished already.
        return
    host.launch_ranks(steps.run_rank, job)
    host.export(steps.finish, job)
