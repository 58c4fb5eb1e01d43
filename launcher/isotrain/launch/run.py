"""Launch a composed config, and see it through to its model."""

import time
from pathlib import Path
from typing import Any

from isotrain.config.convert import default_run_dir, flatten
from isotrain.config.schema import Config
from isotrain.config.sections.cluster import SlurmConfig, SshConfig
from isotrain.launch import nodes
from isotrain.launch.attempts import Restarts, run_host
from isotrain.launch.failures import Failed
from isotrain.launch.host import Attempt, Launcher
from isotrain.launch.one_machine import gpus_hidden, run_all_hosts
from isotrain.launch.progress import Display
from isotrain.launch.secrets import refuse_secrets
from isotrain.launch.signals import StopSignals
from isotrain.launch.ssh import run_over_ssh
from isotrain.runs.savings import savings_table


def launch(config: Config, attempt: Attempt, *, quiet: bool = False) -> tuple[Path, dict[str, Any]]:
    """Train or resume, unless the run is finished. Returns the run's folder and its summary.

    The summary is empty for a Slurm job that was only printed or queued.
    """
    refuse_secrets(flatten(config))
    cluster = config.cluster
    folder = Path(config.run.dir or default_run_dir(config)).expanduser()
    node = nodes.node_of(config) if cluster.name == "local" else nodes.Node()
    echo = node.outer is not None and node.rank > 0  # These tasks share host 0's terminal.
    display = Display(quiet or echo)
    try:
        with StopSignals() as signals:
            launcher = Launcher(config, folder, attempt, signals, display, node)
            if isinstance(cluster, SshConfig):
                result = run_over_ssh(config, cluster, folder, signals, display)
            elif isinstance(cluster, SlurmConfig):
                from isotrain.launch.slurm import run_on_slurm  # Importing submitit is slow.

                result = run_on_slurm(config, cluster, folder, signals, display)
            elif node.count < cluster.hosts:
                with gpus_hidden():
                    result = run_all_hosts(launcher)
            else:
                result = run_host(launcher, Restarts(cluster.restarts))
    except Failed as failed:
        error = failed.failure.exception()
        if echo and failed.relayed:
            time.sleep(1)  # At the first exit, torchrun kills the task that has the explanation.
            error = type(error)(f"{node.title(node.rank).capitalize()} ends too. Task 0 says why.")
        raise error from None
    if not (quiet or echo):
        table = savings_table(result.summary) if config.run.savings else ""
        print(f"{result.report}\n\n{table}" if table else result.report, flush=True)
    return folder, result.summary
