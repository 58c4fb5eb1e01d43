"""One trial: a config on real ranks in a scratch folder, then the plain loop beside it."""

import contextlib
import re
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from isotrain.config.checks import check_combinations, check_plugins
from isotrain.config.schema import Config
from isotrain.errors import IsotrainError, PluginError, RunStopped, UserError
from isotrain.job import Job
from isotrain.launch import workers
from isotrain.launch.attempts import Restarts, take_seat
from isotrain.launch.failures import Failed
from isotrain.launch.leader import Launcher
from isotrain.launch.progress import Display
from isotrain.launch.seats import Seat
from isotrain.launch.signals import Interrupted, StopSignals
from isotrain.verify.comparison import Comparison

_PREPARE = "isotrain.verify.rows:prepare_sample"
_COMPARE = "isotrain.verify.reference:compare_with_plain_loop"
_NO_ENGINE = "There, run.engine is None. A plugin that needs it should set LAYOUT_ONLY = True."
# The folder is gone by the time a message is read, and it has nothing to resume.
_OF_THE_FOLDER = re.compile(r"\s?Its log: .*|\nIt did not reach the weights.*")


@dataclass(frozen=True)
class Trial:
    plugins: tuple[str, ...]  # the active ones
    comparison: Comparison | None  # None if a side crashed or hung
    failure: str = ""

    @property
    def problems(self) -> list[str]:
        return self.comparison.problems if self.comparison else [self.failure]


@dataclass(frozen=True)
class Bench:
    """Runs trials one after another."""

    scratch: Path
    signals: StopSignals

    def trial(
        self, config: Config, row_tokens: int | None, prepared: Callable[[Job], None] | None = None
    ) -> Trial:
        """Raises a UserError if the config is refused, and `Interrupted` on a stop signal."""
        if messages := check_combinations(config, set()) or check_plugins(config):
            raise UserError(*messages)
        folder, shelf = self.scratch / "run", self.scratch / "plain"
        active = tuple(name for name, section in config.plugins.items() if section.enabled)
        side = "The run"
        try:
            with self.signals.interruptible():
                job: Job = workers.call(_PREPARE, config, folder, row_tokens)
            active = job.agreement.plugins
            if prepared:
                prepared(job)
            self._train(job)
            side = "The plain loop"
            with self.signals.interruptible():
                return Trial(active, workers.call(_COMPARE, job, shelf))
        except RunStopped:
            raise Interrupted from None
        except IsotrainError as error:
            if isinstance(error, UserError) and side == "The run":
                raise UserError(_OF_THE_FOLDER.sub("", str(error))) from None
            failure = f"{side} failed:\n{_OF_THE_FOLDER.sub('', str(error))}"
            if isinstance(error, PluginError) and side != "The run":
                failure += f"\n{_NO_ENGINE}"
            return Trial(active, None, failure)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _train(self, job: Job) -> None:
        """Host 0 runs here, and each other host in a thread that starts once host 0 listens."""
        hosts = job.config.cluster.hosts
        threads: list[threading.Thread] = []

        def launcher(index: int, port: int, signals: StopSignals) -> Launcher:
            config = replace(job.config, cluster=replace(job.config.cluster, host_rank=index))
            return Launcher(
                config,
                job.dir,
                Seat(index, hosts, port=port),
                signals,
                Display(quiet=True),
                listening=start_others,
                prepare=lambda *_: replace(job, config=config),
            )

        def follow(index: int, port: int) -> None:
            with contextlib.suppress(Failed):  # host 0 reports it
                take_seat(launcher(index, port, StopSignals()), Restarts(0))

        def start_others(port: int) -> None:
            for index in range(1, hosts):
                threads.append(threading.Thread(target=follow, args=(index, port), daemon=True))
                threads[-1].start()

        try:
            take_seat(launcher(0, 0, self.signals), Restarts(0))
        except Failed as failed:
            raise failed.failure.exception() from None
        finally:
            for thread in threads:
                thread.join(30)
