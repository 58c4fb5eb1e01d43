"""Finds the third parties' plugins that a fast path could disturb."""

import copy
from types import SimpleNamespace
from typing import Any

from torch import nn

from isotrain.config.plugins import plugin_of
from isotrain.config.schema import Config
from isotrain.context.hook_checks import hooks_of
from isotrain.context.manager import Plugins, has_trait
from isotrain.errors import IsotrainError

_CHANGING = {"transform_model", "weights_loaded", "transform_batch", "compute_loss"}


def third_party_changes(config: Config, skeleton: nn.Module) -> tuple[str, ...]:
    """The enabled ones that may change the model's passes, the batches or the loss."""
    changing = []
    for name, section in config.plugins.items():
        if not section.enabled or plugin_of(section).source.built_in:
            continue
        hooks = _CHANGING.intersection(hooks_of(plugin_of(section)))
        if not hooks or has_trait(section, "ALLOWS_FAST_PATHS"):
            continue
        if hooks != {"transform_model"} or not _only_freezes(name, config, skeleton):
            changing.append(name)
    return tuple(changing)


def _only_freezes(name: str, config: Config, skeleton: nn.Module) -> bool:
    """Whether its transform changes which parameters train, and nothing else in the model."""
    model, states = copy.deepcopy(skeleton), dict[str, dict[str, Any]]()
    before = _anatomy(model)
    # A transform that asks the run for more could act otherwise on a rank, so it fails here.
    run = SimpleNamespace(config=config, state=lambda plugin: states.setdefault(plugin, {}))
    try:
        result = Plugins(config, [name]).chain("transform_model", "model", model=model, run=run)
    except IsotrainError:
        return False
    flags = [[p.requires_grad for p in one.parameters()] for one in (model, skeleton)]
    return result is model and flags[0] != flags[1] and _anatomy(model) == before


def _anatomy(model: Any) -> list[Any]:
    """Every module's code, attributes, children and hooks, and the settings that they read."""
    found: list[Any] = [model.config.to_dict()]
    for parameter in model.parameters():
        found.append((parameter._backward_hooks, parameter._post_accumulate_grad_hooks))
    for module in model.modules():
        found.append(type(module).forward)
        for name, value in vars(module).items():
            members = value.values() if isinstance(value, dict) else [value]
            found.append((name, [_Same(member) for member in members]))
    return found


class _Same:
    """Compares by identity, since tensors compare element by element."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value
