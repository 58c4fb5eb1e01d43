"""Drives Hydra's sweeper, which picks each job's values, and its launcher, which runs the jobs."""

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from hydra._internal.callbacks import Callbacks
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from isotrain.compose.hydra.loader import load, reason
from isotrain.compose.layers import Layers
from isotrain.compose.library import Library
from isotrain.config.convert import escape
from isotrain.support.errors import UserError

T = TypeVar("T")


class Sweeper:
    def __init__(self, layers: Layers, values: dict[str, Any]) -> None:
        self._config = load(values, layers)
        self._config.hydra.sweep.subdir = "."  # a run makes its own folder
        loader: Any = _Loader(layers.library)
        self._context = HydraContext(loader, Callbacks(OmegaConf.create({})))
        self.optimizes = not self._config.hydra.sweeper._target_.endswith(".BasicSweeper")
        self.is_parallel = not self._config.hydra.launcher._target_.endswith(".BasicLauncher")

    def sweep(
        self,
        swept: dict[str, list[str] | str],
        fixed: set[str],
        scratch: Path,
        run_batch: Callable[[list[dict[str, str]]], list[float | None]],
    ) -> None:
        """`swept` holds each key's values, or a function in Hydra's grammar.

        `run_batch` gets the values of the jobs that may run together, and returns their losses.
        """
        parser = OverridesParser.create()

        def values_of(words: Sequence[str]) -> dict[str, str]:
            pairs = {word.partition("=")[0].lstrip("+"): word for word in words}
            return {
                key: str(parser.parse_override(word).value())
                if isinstance(swept.get(key), list)
                else word.partition("=")[2]
                for key, word in pairs.items()
            }

        def launch(batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
            losses = run_batch([values_of(words) for words in batch])
            return [JobReturn(status=JobStatus.COMPLETED, _return_value=loss) for loss in losses]

        config = self._writing_to(scratch)
        options = config.hydra.sweeper
        with open_dict(config):
            for key in list(options.get("params") or ()):
                if key.lstrip("+") in fixed or key.lstrip("+") in swept:
                    del options.params[key]
        if options.get("max_failure_rate") == 0:
            options.max_failure_rate = 1.0  # one failure does not lose the other jobs
        try:
            sweeper: Any = Plugins.instance().instantiate_sweeper(
                hydra_context=self._context, task_function=print, config=config
            )
            # Batches come to us first, so that no invalid job is sent to a worker or a queue.
            getattr(sweeper, "sweeper", sweeper).launcher = SimpleNamespace(launch=launch)
            sweeper.sweep([f"{key}={_in_grammar(values)}" for key, values in swept.items()])
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"Hydra refuses the sweep: {reason(error)}.") from error

    def launch(self, jobs: Sequence[Callable[[], T]], folder: Path) -> list[T]:
        """Call each job where Hydra's launcher puts it. The launcher's own logs go to `folder`."""
        launcher = Plugins.instance().instantiate_launcher(
            self._context, functools.partial(_call, jobs), self._writing_to(folder)
        )
        batch = [[f"job={index}"] for index in range(len(jobs))]
        return [result.return_value for result in launcher.launch(batch, initial_job_idx=0)]

    def _writing_to(self, folder: Path) -> DictConfig:
        config = copy.deepcopy(self._config)
        config.hydra.sweep.dir = escape(str(folder))
        return config


class _Loader:
    """What sweepers and launchers ask of a config loader. It is pickled for each worker."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def get_group_options(self, group_name: str, **_: Any) -> list[str]:
        return sorted(self.library.choices(group_name))

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> Any:
        config = copy.deepcopy(master_config)
        config.hydra.overrides.task = []
        with open_dict(config):
            config.isotrain_job = escape("".join(sweep_overrides))
        return config


def _call(jobs: Sequence[Callable[[], T]], config: DictConfig) -> T:
    return jobs[int(config.isotrain_job.removeprefix("job="))]()


def _in_grammar(values: list[str] | str) -> str:
    """Quoted, a value comes back from Hydra as it was typed."""
    if isinstance(values, str):
        return values
    return ",".join(QuotedString(value, Quote.single).with_quotes() for value in values)
