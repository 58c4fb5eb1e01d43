"""What one host does in an attempt at a run, and what it needs for that."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from isotrain.config.schema import Config
from isotrain.job import Job, Link, Outcome, Place
from isotrain.launch import workers
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals

Prepare = Callable[[Config, Path], Job]
RunRank = Callable[[Job, Place, Link], Outcome]
Finish = Callable[[Job], str | None]


class Host(Protocol):
    """Host 0 is a `Leader`, and every other host is a `Follower`."""

    def check(self, prepare: Prepare) -> Job | None:
        """Check the run and agree on it with the other hosts. Returns None if it is finished."""

    def launch_ranks(self, run_rank: RunRank, job: Job) -> None:
        """Start this host's ranks, and return once every rank of the run has finished."""

    def export(self, finish: Finish, job: Job) -> None:
        """Host 0 writes the model, and the other hosts wait for it."""


Attempt = Callable[[Host], None]


@dataclass(frozen=True)
class Launcher:
    """Holds what stays the same over the attempts of one launch."""

    config: Config
    folder: Path
    attempt: Attempt
    signals: StopSignals
    display: Display
    node: Node = field(default_factory=Node)
    listening: Callable[[int], None] | None = None  # It is called with host 0's port.
    prepared: Job | None = None  # A job that was checked beforehand is not checked again.

    def prepare(self, prepare: Prepare, config: Config) -> Job:
        if self.prepared:
            return replace(self.prepared, config=config)
        return workers.call(prepare, config, self.folder, stdout=2)  # Our stdout is for results.


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]  # It is empty if the run was only queued.
    report: str  # This text goes to stdout.
