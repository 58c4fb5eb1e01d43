"""Has OmegaConf resolve `${...}`, with Hydra's resolvers and those of plugins."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from isotrain.compose.hydra.loader import LITERAL, NO_FOLDER, load, reason, remove_markers
from isotrain.compose.layers import Layers
from isotrain.config.registry import Registry
from isotrain.config.text import read_untyped
from isotrain.config.validate import Problem, show

RESOLVERS = Registry("resolver")
_lock = threading.Lock()  # `${hydra:...}` reads a global


def resolve(layers: Layers, everything: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    """Return the layers' values. A value that fails to resolve is left out, and goes to `problems`.

    `everything` also holds the defaults. Under `hydra` come the values of `hydra.sweep`.
    """
    values = layers.values
    text = show([values, layers.hydra])
    for name in RESOLVERS:
        if f"{name}:" in text:
            resolver = _with_typed_arguments(RESOLVERS[name])
            OmegaConf.register_new_resolver(name, resolver, replace=True)
    config = load(everything, layers)
    given = {key: value for key, value in values.items() if key != "hydra"}
    with _lock:
        previous = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(config)
        try:
            sweep = _resolve(config.hydra.sweep, ["dir", "subdir"], "hydra.sweep.", problems)
            return _resolve(config, given, "", problems) | {"hydra": sweep}
        finally:
            HydraConfig.instance().cfg = previous


def _with_typed_arguments(resolver: Callable[..., Any]) -> Callable[..., Any]:
    """A key's value is still text as typed, and a resolver expects 8 where it says `8`."""

    @functools.wraps(resolver)
    def call(*arguments: Any, **context: Any) -> Any:
        plain = _resolve(arguments, range(len(arguments)), "", [])
        return resolver(*read_untyped(list(plain.values())), **context)

    return call


def _resolve(node: Any, keys: Iterable[Any], at: str, problems: list[Problem]) -> dict[Any, Any]:
    """Resolve these keys of `node`. A nested mapping as `keys` selects keys at every depth."""
    values: dict[Any, Any] = {}
    for key in keys:
        try:
            value = node[key]
        except OmegaConfBaseException as error:
            problems.append(Problem(f"{at}{key}", f"{at}{key}: {reason(error)}. {LITERAL}"))
            continue
        if isinstance(value, str) and NO_FOLDER in value:
            text = "names Hydra's output folder, which is run.dir. Set run.dir."
            problems.append(Problem(f"{at}{key}", f"{at}{key} {text}"))
        elif isinstance(value, DictConfig):
            inner = keys[key] if isinstance(keys, dict) else None
            wanted = inner if isinstance(inner, dict) else list(value)
            value = _resolve(value, wanted, f"{at}{key}.", problems)
        elif isinstance(value, ListConfig):
            value = list(_resolve(value, range(len(value)), f"{at}{key}.", problems).values())
        values[key] = remove_markers(value) if isinstance(value, str) else value
    return values
