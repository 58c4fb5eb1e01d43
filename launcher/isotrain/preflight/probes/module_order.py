"""Refuses the ZeRO stages whose collectives would not match when ranks run different modules."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from isotrain.config.schema import Config
from isotrain.config.sections.task import Task
from isotrain.distributed.deepspeed.zero3 import is_gathered_whole
from isotrain.model.description import ModelDescription
from isotrain.model.miniature import trial_inputs
from isotrain.runtime.plugin_manager import Plugins

_LENGTHS = (2, 2, 2, 16)  # short rows reach few experts, and a long one reaches many


def check_module_order(
    probe: Any, description: ModelDescription, config: Config, plugins: Plugins
) -> list[str]:
    """`probe` is a small copy of the model, or None."""
    stage, model_config = config.parallel.zero, description.config
    plugin_reduces = plugins.any_has_trait("REDUCES_GRADIENTS")
    if stage == 0 or config.replicas == 1 or (stage < 3 and plugin_reduces):
        return []
    needs = f"parallel.zero={stage} needs every rank to run the same modules"
    fix = "parallel.zero=0, or stage 1 or 2 with a plugin that defers the reduction"
    for key, value in model_config.get_text_config().to_dict().items():
        if key.endswith("layerdrop") and value:
            return [f"{needs}, and {key}={value} skips layers. Use model.config.{key}=0, {fix}."]
    if probe is not None and len(_call_orders(probe, description.task, stage)) > 1:
        return [
            f"{needs}, and this {model_config.model_type} model picks them by token. Use {fix}."
        ]
    return []


def _call_orders(model: Any, task: Task, stage: int) -> set[tuple[int, ...]]:
    """The distinct orders in which a few trial rows call the modules that matter to this stage."""
    orders, called = set(), []
    size = model.config.get_text_config().vocab_size
    with ExitStack() as hooks, torch.no_grad():
        for module in _watched(model, stage):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.append(id(m))))
        for number, length in enumerate(_LENGTHS):
            ids = (torch.arange(length)[None] + 3 + 11 * number) % size
            model(**trial_inputs(task, ids))
            orders.add(tuple(called))
            called.clear()
    return orders


def _watched(module: nn.Module, stage: int) -> list[nn.Module]:
    """Ranks must agree on the modules with parameters at ZeRO-1 and 2, and on all at ZeRO-3."""
    if stage == 3 and is_gathered_whole(module):
        return [module]
    itself = [module] if stage == 3 or list(module.parameters(recurse=False)) else []
    return itself + [inner for child in module.children() for inner in _watched(child, stage)]
