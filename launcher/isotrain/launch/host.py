"""What one host does in an attempt at a run, and what it needs for that."""

import json
import os
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from isotrain.config.convert import to_dict
from isotrain.config.schema import Config
from isotrain.config.sections.cluster import ClusterConfig
from isotrain.launch import workers
from isotrain.launch.failures import Failure
from isotrain.launch.link import RunRank
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals
from isotrain.runtime.job import Job
from isotrain.runtime.runs import folder as run_folder
from isotrain.support.errors import RunFailed, RunStopped, UserError
from isotrain.support.version import __version__

TOKEN = "ISOTRAIN_TOKEN"  # the variable with the secret that the hosts of a run share

HostRequest = dict[str, Any]  # The JSON that a cluster sends to each host to start it.
HostResult = dict[str, Any]  # The JSON that the host sends back, with a "result" or a "failure".
Prepare = Callable[[Config, Path, int], Job]
Finish = Callable[[Job], str | None]


class Host(Protocol):
    """Host 0 is a `Leader`, and every other host is a `Follower`."""

    def check(self, prepare: Prepare) -> Job | None:
        """Check the run and agree on it with the other hosts. Returns None if it is finished."""

    def launch_ranks(self, run_rank: RunRank, job: Job) -> None:
        """Start this host's ranks, and return once every rank of the run has finished."""

    def export(self, finish: Finish, job: Job) -> None:
        """Host 0 writes the model, and the other hosts wait for it."""


@dataclass(frozen=True)
class LaunchResult:
    summary: dict[str, Any]  # It is empty if the run was only queued.
    report: str  # This text goes to stdout, unless it is empty.

    @classmethod
    def of(cls, reply: HostResult) -> "LaunchResult":
        """Return the result that a host reported, or raise the `Failure` that it reported."""
        if "failure" in reply:
            raise Failure(**reply["failure"])
        return cls(**reply["result"])


@dataclass
class Roster:
    """What a launcher learns in one attempt for the next, under `cluster.min_hosts`."""

    absent: set[int] = field(default_factory=set)  # Host 0 does not wait for these hosts.
    port: int = 0  # Host 0 listens here again.
    has_trained: bool = False


@dataclass(frozen=True)
class Launcher:
    """What stays the same over the attempts of one launch. It is passed to a cluster's `start`."""

    config: Config
    folder: Path
    attempt: Callable[[Host], None]
    signals: StopSignals
    display: Display
    node: Node = field(default_factory=Node)
    listening: Callable[[int], None] | None = None  # It is called with host 0's port.
    prepared: Job | None = None  # A job that was checked beforehand is not checked again.
    token: str = field(default_factory=lambda: os.environ.get(TOKEN, ""), repr=False)
    roster: Roster = field(default_factory=Roster)

    def prepare(self, prepare: Prepare, config: Config) -> Job:
        if self.prepared:
            return replace(self.prepared, config=config)
        gpu = self.node.rank_infos(config, neighbours=1)[0].local_rank
        return workers.call(prepare, config, self.folder, gpu, stdout=2)  # stdout is for results.

    @cached_property
    def token_for_hosts(self) -> str:
        """The secret by which the hosts that this launcher starts authenticate to host 0."""
        return self.token or secrets.token_hex(16)

    def host_request(self, workdir: str | None = None) -> HostRequest:
        """The hosts get a local cluster section, so that they start no hosts in turn."""
        values = to_dict(self.config)
        kept = {field.name for field in fields(ClusterConfig)} - {"name", "address"}
        values["cluster"] = {key: value for key, value in values["cluster"].items() if key in kept}
        values["run"]["dir"] = str(self.folder)
        return {"version": __version__, "workdir": workdir or str(Path.cwd()), "config": values}

    def command(self, host_rank: int, address: str) -> list[str]:
        """Return the command that runs one host. Host 0 listens at `address`, as HOST:PORT."""
        request = self.host_request()
        if not self.token:  # A user's own token must not show in a list of processes.
            request["environment"] = {TOKEN: self.token_for_hosts}
        request["config"]["cluster"] |= {"host_rank": host_rank, "address": address}
        return [sys.executable, "-uP", "-m", "isotrain.cli.host", json.dumps(request)]

    def result(self, status: int) -> LaunchResult:
        """Turn the exit status of host 0's command into the launch's result or error."""
        if status:
            errors = {kind.exit_status: kind for kind in (UserError, RunStopped)}
            error = errors.get(status, RunFailed)
            raise error(f"Host 0 ended with status {status}. Its output says why.")
        visible = run_folder.is_complete(self.folder)
        return LaunchResult(run_folder.read_summary(self.folder) if visible else {}, report="")
