"""The only module that imports Hydra. It merges layers, interpolates, and drives sweepers."""

import copy
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from isotrain.compose.library import data_folder
from isotrain.config.text import Unquoted, read_scalar, read_untyped
from isotrain.config.validate import Problem
from isotrain.errors import UserError

# OmegaConf keeps no subclass of str, so text crosses it with a private-use character for a flag.
_QUOTED, _OPEN = "\U0010fffd", "\U0010fffc"
_LITERAL = "For a literal `${`, write `\\${`."
_STORE_GROUP = "isotrain_layers"
_store_lock = threading.Lock()


def merge(
    layers: list[dict[str, Any]], hydra_overrides: list[str], problems: list[Problem]
) -> dict[str, Any]:
    """Return the merged values, less Hydra's own. One that does not resolve is left out."""
    composed = _compose(layers, hydra_overrides, RunMode.RUN)
    keys = [str(key) for key in composed if key != "hydra"]
    return _resolve(composed, keys, "", problems)


class Sweeper:
    """Hydra's sweeper for a config. It picks each job's values, and the caller runs the job."""

    def __init__(self, layers: list[dict[str, Any]], hydra_overrides: list[str]) -> None:
        self._config = _compose(layers, hydra_overrides, RunMode.MULTIRUN)
        self._options = self._config.hydra.sweeper
        self.optimizes = not self._options._target_.endswith(".BasicSweeper")

    def sweep(
        self,
        swept: dict[str, list[str] | str],
        fixed: set[str],
        scratch: Path,
        foresee: Callable[[dict[str, str]], object],
        run: Callable[[dict[str, str]], float | None],
    ) -> None:
        """`swept` holds each key's values, or a function in Hydra's grammar.

        `foresee` hears of each job before it runs, and of a whole grid before its first job.
        """
        parser = OverridesParser.create()

        def values_of(words: list[str]) -> dict[str, str]:
            pairs = {word.partition("=")[0].lstrip("+"): word for word in words}
            return {
                key: str(parser.parse_override(word).value())
                if isinstance(swept.get(key), list)
                else word.partition("=")[2]
                for key, word in pairs.items()
            }

        class Loader(ConfigLoaderImpl):
            def load_sweep_config(self, master_config: Any, sweep_overrides: list[str]) -> Any:
                foresee(values_of(sweep_overrides))
                job = copy.deepcopy(master_config)
                job.hydra.overrides.task = []
                with open_dict(job):
                    job.job_index = len(jobs)
                jobs.append(values_of(sweep_overrides))
                return job

        jobs: list[dict[str, str]] = []
        words = [f"{key}={_in_grammar(values)}" for key, values in swept.items()]
        self._config.hydra.sweep.dir, self._config.hydra.sweep.subdir = str(scratch), "."
        with open_dict(self._config):
            for key in list(self._options.get("params") or ()):
                if key.lstrip("+") in fixed or key.lstrip("+") in swept:
                    del self._options.params[key]
        if self._options.get("max_failure_rate") == 0:
            self._options.max_failure_rate = 1.0  # one failure does not lose the other jobs
        context = HydraContext(Loader(_search_path()), Callbacks(OmegaConf.create({})))
        try:
            Plugins.instance().instantiate_sweeper(
                hydra_context=context,
                task_function=lambda job: run(jobs[job.job_index]),
                config=self._config,
            ).sweep(words)
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"Hydra refuses the sweep: {_explain(error)}.") from error


def _in_grammar(values: list[str] | str) -> str:
    """Quoted, a value comes back from Hydra as it was typed."""
    if isinstance(values, str):
        return values
    return ",".join(QuotedString(value, Quote.single).with_quotes() for value in values)


def _search_path() -> Any:
    return create_config_search_path(f"file://{data_folder() / 'conf'}")


def _compose(layers: list[dict[str, Any]], overrides: list[str], mode: RunMode) -> DictConfig:
    setup_globals()
    store = ConfigStore.instance()
    names = [f"layer{index}" for index in range(len(layers))]
    with _store_lock:
        try:
            for name, layer in zip(names, layers, strict=True):
                node = {k: read_untyped(v) if k == "hydra" else _flag(v) for k, v in layer.items()}
                store.store(name, node, group=_STORE_GROUP, package="_global_")
            chosen = f"+{_STORE_GROUP}=[{','.join(names)}]"
            # Not hydra.compose, whose global state would clash with a caller's own use of Hydra.
            loader = ConfigLoaderImpl(_search_path())
            return loader.load_configuration("isotrain", [chosen, *overrides], mode, False)
        except GrammarParseError as error:
            text = f"{error.full_key}: {_first_lines(error)}. {_LITERAL}"
            raise UserError(text) from error
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"Hydra refuses the config: {_explain(error)}.") from error
        finally:
            store.repo.pop(_STORE_GROUP, None)


def _flag(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _flag(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_flag(item) for item in value]
    if isinstance(value, Unquoted):
        return _OPEN if value == "???" else str(value)
    if isinstance(value, str):
        ambiguous = read_scalar(value) != value or value[:1] in ("[", "{") or value == "???"
        return _QUOTED + value if ambiguous else value
    return value


def _resolve(node: Any, keys: list[Any], prefix: str, problems: list[Problem]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for key in keys:
        try:
            value = node[key]
        except OmegaConfBaseException as error:
            text = f"{prefix}{key}: {_first_lines(error)}. {_LITERAL}"
            problems.append(Problem(f"{prefix}{key}", text))
            continue
        if isinstance(value, DictConfig):
            value = _resolve(value, list(value), f"{prefix}{key}.", problems)
        elif isinstance(value, ListConfig):
            items = _resolve(value, list(range(len(value))), f"{prefix}{key}.", problems)
            value = list(items.values())
        elif isinstance(value, str):
            text = value.replace(_QUOTED, "")
            value = text if value != text else Unquoted("???" if _OPEN in text else text)
        values[key] = value
    return values


def _explain(error: Exception) -> str:
    text = _first_lines(error)
    if "hydra/sweeper/optuna" in text:
        return "Optuna's sweeper is missing. Run `pip install 'hydra-optuna-sweeper<1.4'`"
    if "does not support sweep type" in text:
        return "a grid cannot cover an interval. Add hydra/sweeper=optuna, or list the values"
    return text


def _first_lines(error: Exception) -> str:
    text = str(error).partition("\n    full_key")[0].partition("Config search path")[0]
    return " ".join(text.split()).rstrip(".")
