"""Launch a composed config, and see it through to its model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from isotrain.config.convert import default_run_dir, flatten
from isotrain.config.schema import Config
from isotrain.launch.failures import Failure
from isotrain.launch.host import Host, Launcher, LaunchResult
from isotrain.launch.progress import Display
from isotrain.launch.secrets import refuse_secrets
from isotrain.launch.signals import StopSignals
from isotrain.runs.savings import savings_table


def launch(
    config: Config, attempt: Callable[[Host], None], *, quiet: bool = False
) -> tuple[Path, dict[str, Any]]:
    """Train or resume, unless the run is finished. Returns the run's folder and its summary.

    The summary is empty if the cluster only printed or queued a job.
    """
    refuse_secrets(flatten(config))
    folder = Path(config.run.dir or default_run_dir(config)).expanduser()
    try:
        with StopSignals() as signals:
            launcher = Launcher(config, folder, attempt, signals, Display(quiet))
            result: LaunchResult = config.cluster.start(launcher)
    except Failure as failure:
        raise failure.exception() from None
    if result.report and not quiet:
        table = savings_table(result.summary) if config.run.savings else ""
        print(f"{result.report}\n\n{table}" if table else result.report, flush=True)
    return folder, result.summary
