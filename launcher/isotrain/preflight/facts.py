"""What is known of a model without running it, and which plugins apply to it."""

import copy
import operator
from types import SimpleNamespace
from typing import Any

from torch import nn

from isotrain.config.plugins import plugin_of
from isotrain.config.schema import Config
from isotrain.model.description import ModelDescription
from isotrain.preflight import host
from isotrain.runtime.hook_checks import hooks_of
from isotrain.runtime.job import ModelFacts
from isotrain.runtime.plugin_manager import Plugins, has_trait
from isotrain.support.errors import IsotrainError

_CHANGING_HOOKS = {"transform_model", "weights_loaded", "transform_batch", "compute_loss"}


def model_facts(
    config: Config, description: ModelDescription, skeleton: Any, device: host.Device
) -> ModelFacts:
    return ModelFacts(
        parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
        encoder_decoder=bool(description.config.is_encoder_decoder),
        device=device,
        device_bytes=host.device_bytes(config, device),
        attention=skeleton.config._attn_implementation,
        third_party_changes=_third_party_changes(config, skeleton),
        model_config=description.config.to_dict(),
    )


def active_plugins(
    config: Config, facts: ModelFacts, problems: list[str], probe: Any = None
) -> tuple[Plugins, dict[str, str]]:
    """The plugins that apply, and why the others stand down. Adds refusals to `problems`."""
    enabled = Plugins(config)
    stood_down = enabled.by_plugin("stand_down", config=config, facts=facts, probe=probe)
    problems += [
        f"plugins.{name}.enabled=true cannot work here: {reason.rstrip('.')}. "
        "Set it to auto or false."
        for name, reason in stood_down.items()
        if config.plugins[name].enabled is True
    ]
    return Plugins(config, [name for name in enabled.names if name not in stood_down]), stood_down


def _third_party_changes(config: Config, skeleton: nn.Module) -> tuple[str, ...]:
    """The third parties' plugins that may change the model's passes, the batches or the loss."""
    changing = []
    for name, section in config.plugins.items():
        if not section.enabled or plugin_of(section).source.built_in:
            continue
        hooks = _CHANGING_HOOKS.intersection(hooks_of(plugin_of(section)))
        if not hooks or has_trait(section, "ALLOWS_FAST_PATHS"):
            continue
        if hooks != {"transform_model"} or not _only_freezes(name, config, skeleton):
            changing.append(name)
    return tuple(changing)


def _only_freezes(name: str, config: Config, skeleton: Any) -> bool:
    """Whether the plugin's transform changes which parameters train, and nothing else."""
    model, states = copy.deepcopy(skeleton), dict[str, dict[str, Any]]()
    before, settings = _structure(model), model.config.to_dict()
    # A transform that reads more of the run could act differently on a real rank. It fails on
    # this stub, and so counts as changing the model.
    run = SimpleNamespace(config=config, state=lambda plugin: states.setdefault(plugin, {}))
    try:
        result = Plugins(config, [name]).chain("transform_model", "model", model=model, run=run)
    except IsotrainError:
        return False
    trained_before = [parameter.requires_grad for parameter in skeleton.parameters()]
    freezes = [parameter.requires_grad for parameter in model.parameters()] != trained_before
    after = _structure(model)
    same = len(after) == len(before) and all(map(operator.is_, after, before))
    return result is model and freezes and same and model.config.to_dict() == settings


def _structure(model: nn.Module) -> list[Any]:
    """Every module's code, attributes, children and hooks, to be compared by identity."""
    found: list[Any] = []
    for parameter in model.parameters():
        found += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    for module in model.modules():
        found.append(type(module).forward)
        for name, value in vars(module).items():
            found += [name, *value.values()] if isinstance(value, dict) else [name, value]
    return found
