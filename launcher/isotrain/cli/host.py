"""Run a cluster's request on one host. `Launcher.command` runs this module."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable

from isotrain.config.convert import from_dict
from isotrain.config.schema import Config
from isotrain.config.text import read_path
from isotrain.flow import attempt, launch
from isotrain.launch.attempts import run_host
from isotrain.launch.failures import Failure
from isotrain.launch.host import HostRequest, HostResult, Launcher
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals
from isotrain.support.errors import IsotrainError, UserError
from isotrain.support.version import __version__


def main() -> int:
    try:
        request = json.loads(sys.argv[1])
        os.environ.update(request.get("environment", {}))
        launch(_read_request(request))
    except IsotrainError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    return 0


def run_request(
    request: HostRequest,
    node: Node,
    signals: StopSignals,
    display: Display,
    *,
    restarts: int | None,
    listening: Callable[[int], None] | None = None,
) -> HostResult:
    """Run this host for a cluster that wants the result or failure back, as ssh and Slurm do."""
    request["config"]["cluster"]["host_rank"] = node.rank
    try:
        config = _read_request(request)
        folder = read_path(str(config.run.dir))
        launcher = Launcher(config, folder, attempt, signals, display, node, listening)
        return {"result": dataclasses.asdict(run_host(launcher, restarts))}
    except (IsotrainError, Failure) as error:
        return Failure.of(error).event()


def _read_request(request: HostRequest) -> Config:
    if request["version"] != __version__:
        raise UserError(
            f"Isotrain {__version__} was started by {request['version']}. "
            "Install the same version on every machine."
        )
    try:
        os.chdir(read_path(request["workdir"]))
    except OSError as error:
        raise UserError(
            f"Cannot enter the working directory {request['workdir']}: {error.strerror}. "
            "Create it there; with cluster=ssh, cluster.workdir names another."
        ) from None
    return from_dict(request["config"])


if __name__ == "__main__":
    sys.exit(main())
