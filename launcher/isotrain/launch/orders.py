"""A cluster sends each host an order and gets a verdict back. Both are JSON."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isotrain.config.convert import from_dict, to_dict
from isotrain.config.schema import Config
from isotrain.config.sections.cluster import ClusterConfig
from isotrain.errors import IsotrainError, UserError
from isotrain.launch.attempts import Restarts, run_host
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.host import Attempt, Launcher, Result
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals
from isotrain.version import __version__

Order = dict[str, Any]
Verdict = dict[str, Any]


def write_order(config: Config, folder: Path, workdir: str) -> Order:
    """The hosts get a plain cluster section, so that they start no hosts in turn."""
    values = to_dict(config)
    plain = {field.name for field in dataclasses.fields(ClusterConfig)} - {"name", "address"}
    values["cluster"] = {key: value for key, value in values["cluster"].items() if key in plain}
    values["run"]["dir"] = str(folder)
    return {"version": __version__, "workdir": workdir, "config": values}


def carry_out(
    order: Order,
    attempt: Attempt,
    node: Node,
    signals: StopSignals,
    display: Display,
    *,
    restarts: int,
    listening: Callable[[int], None] | None = None,
) -> Verdict:
    try:
        config = _read_order(order, node)
        folder = Path(str(config.run.dir)).expanduser()
        launcher = Launcher(config, folder, attempt, signals, display, node, listening)
        return {"result": dataclasses.asdict(run_host(launcher, Restarts(restarts)))}
    except IsotrainError as error:
        failure = Failure.of(error)
    except Failed as failed:
        failure = failed.failure
    return {"failure": dataclasses.asdict(failure)}


def read_verdict(verdict: Verdict) -> Result:
    if "failure" in verdict:
        raise Failed(Failure(**verdict["failure"]))
    return Result(**verdict["result"])


def _read_order(order: Order, node: Node) -> Config:
    if order["version"] != __version__:
        raise UserError(
            f"Isotrain {__version__} was started by {order['version']}. "
            "Install the same version on every machine."
        )
    try:
        os.chdir(Path(order["workdir"]).expanduser())
    except OSError as error:
        raise UserError(
            f"Cannot enter the working directory {order['workdir']}: {error.strerror}. "
            "Create it there; with cluster=ssh, cluster.workdir names another."
        ) from None
    order["config"]["cluster"]["host_rank"] = node.rank
    return from_dict(order["config"])
