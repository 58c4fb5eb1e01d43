"""One trial: a config on real ranks in a scratch folder, then the plain loop beside it."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from isotrain.config.checks import check_combinations
from isotrain.config.schema import Config
from isotrain.flow import attempt
from isotrain.launch import workers
from isotrain.launch.failures import Failure
from isotrain.launch.host import Launcher
from isotrain.launch.one_machine import run_all_hosts
from isotrain.launch.progress import Display
from isotrain.launch.signals import Interrupted, StopSignals
from isotrain.runtime.job import Job
from isotrain.runtime.plugin_manager import check_plugins
from isotrain.support.errors import IsotrainError, PluginError, RunStopped, UserError
from isotrain.tools.verify import worker_calls
from isotrain.tools.verify.comparison import Comparison
from isotrain.tools.verify.variants import enabled_plugins
from isotrain.training.checkpoint.catalog import checkpoint_name, checkpoint_paths

_NO_ENGINE = "There, run.engine is None. A plugin that needs it should set LAYOUT_ONLY = True."
# Advice on the log and on resuming is cut from messages, since the scratch folder is deleted.
_ABOUT_THE_FOLDER = re.compile(r"\s?Its log: .*|\nIt did not reach the weights.*")


@dataclass(frozen=True)
class Trial:
    plugins: tuple[str, ...]  # the active plugins
    comparison: Comparison | None  # None if a side crashed or hung
    failure: str = ""
    resumed_at: int | None = None  # If it is set, the comparison is of the run after a resume.

    @property
    def problems(self) -> list[str]:
        found = self.comparison.problems if self.comparison else [self.failure]
        if found and self.resumed_at:
            return [f"The run agrees, but not when it resumes from step {self.resumed_at}.", *found]
        return found


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials one after another."""

    scratch: Path
    signals: StopSignals

    def trial(
        self,
        config: Config,
        row_tokens: int | None,
        prepared: Callable[[Job], None] | None = None,
        *,
        resume: bool = True,
    ) -> Trial:
        """Raises a UserError if the config is refused, and `Interrupted` on a stop signal."""
        if messages := check_combinations(config, set()) or check_plugins(config):
            raise UserError(*messages)
        folder, cache = self.scratch / "run", self.scratch / "plain"
        active = tuple(enabled_plugins(config))
        side, resumed_at = "The run", None
        try:
            with self.signals.interruptible():
                job = workers.call(worker_calls.prepare_sample, config, folder, row_tokens)
            active = job.agreement.plugins
            if prepared:
                prepared(job)
            while True:
                side = "The run"
                self._train(job)
                side = "The plain loop"
                with self.signals.interruptible():
                    comparison = workers.call(worker_calls.compare_with_plain_loop, job, cache)
                midway = config.checkpoint.every or 0
                tries_resume = resume and not resumed_at and 0 < midway < len(comparison.engine)
                if comparison.problems or not tries_resume:
                    return Trial(active, comparison, resumed_at=resumed_at)
                job, resumed_at = _rewound(job, midway), midway
        except RunStopped:
            raise Interrupted from None
        except IsotrainError as error:
            if isinstance(error, UserError) and side == "The run":
                raise UserError(_ABOUT_THE_FOLDER.sub("", str(error))) from None
            failure = f"{side} failed:\n{_ABOUT_THE_FOLDER.sub('', str(error))}"
            if isinstance(error, PluginError) and side != "The run":
                failure += f"\n{_NO_ENGINE}"
            return Trial(active, None, failure, resumed_at)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _train(self, job: Job) -> None:
        quiet = Display(quiet=True)
        try:
            run_all_hosts(Launcher(job.config, job.dir, attempt, self.signals, quiet, prepared=job))
        except Failure as failure:
            raise failure.exception() from None


def _rewound(job: Job, step: int) -> Job:
    """The job of a finished run, as if the run had been killed just after it saved this step."""
    name = checkpoint_name(step, evaluated=True)
    for path in checkpoint_paths(job.dir):
        if path.name > name:
            shutil.rmtree(path)
    return replace(job, done_steps=step, agreement=replace(job.agreement, checkpoint=name))
