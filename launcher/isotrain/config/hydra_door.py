"""The only module that imports Hydra. It merges layers and resolves interpolations."""

import threading
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

from isotrain.config.library import data_folder
from isotrain.config.text import Unquoted, read_scalar, read_untyped
from isotrain.config.validate import Problem
from isotrain.errors import UserError

# OmegaConf keeps no subclass of str, so text crosses it with a private-use character for a flag.
_QUOTED, _OPEN = "\U0010fffd", "\U0010fffc"
_STORE_GROUP = "isotrain_layers"
_store_lock = threading.Lock()


def merge(
    layers: list[dict[str, Any]], hydra_overrides: list[str], problems: list[Problem]
) -> dict[str, Any]:
    """Return the merged values, less Hydra's own. One that does not resolve is left out."""
    composed = _compose(layers, hydra_overrides, RunMode.RUN)
    keys = [str(key) for key in composed if key != "hydra"]
    return _resolve(composed, keys, "", problems)


def _loader() -> ConfigLoaderImpl:
    # Not hydra.initialize, whose global state would clash with a caller's own use of Hydra.
    return ConfigLoaderImpl(create_config_search_path(f"file://{data_folder() / 'conf'}"))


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
            return _loader().load_configuration(
                "isotrain", [chosen, *overrides], mode, from_shell=False
            )
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"Hydra refuses the config: {_first_lines(error)}") from error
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
            text = f"{prefix}{key}: {_first_lines(error)}. For a literal `${{`, write `\\${{`."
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


def _first_lines(error: Exception) -> str:
    text = str(error).partition("\n    full_key")[0].partition("Config search path")[0]
    return " ".join(text.split()).rstrip(".")
