"""A run from start to end: compose, launch, and on each host check, train and export."""

from collections.abc import Sequence

from isotrain.compose.stages import compose_stages
from isotrain.config.convert import flatten
from isotrain.config.schema import Config
from isotrain.config.text import read_path
from isotrain.data import cache
from isotrain.launch import worker_calls
from isotrain.launch.failures import Failure
from isotrain.launch.host import Host, Launcher, LaunchResult
from isotrain.launch.progress import Display
from isotrain.launch.secrets import refuse_secrets
from isotrain.launch.signals import StopSignals
from isotrain.launch.stages import Result, run_stages
from isotrain.runtime.runs.naming import default_run_dir
from isotrain.runtime.runs.savings import savings_table


def train(overrides: Sequence[str] = ()) -> Result:
    """Do what `isotrain train` does with these `key=value` overrides."""
    return run_stages(compose_stages(list(overrides)), launch)


def launch(config: Config) -> Result:
    """Train or resume on the config's cluster. The summary is empty if a job was only queued."""
    refuse_secrets(flatten(config))
    folder = read_path(str(config.run.dir or default_run_dir(config)))
    try:
        with StopSignals() as signals, cache.in_use():
            launcher = Launcher(config, folder, attempt, signals, Display())
            result: LaunchResult = config.cluster.start(launcher)
    except Failure as failure:
        raise failure.exception() from None
    if result.report:
        table = savings_table(result.summary) if config.run.savings else ""
        print(f"{result.report}\n\n{table}" if table else result.report, flush=True)
    return folder, result.summary


def attempt(host: Host) -> None:
    """Every host goes through these steps, and goes through them again at each restart."""
    job = host.check(worker_calls.prepare)
    if job is None:  # The run is finished already.
        return
    host.launch_ranks(worker_calls.run_rank, job)
    host.export(worker_calls.finish, job)
