"""Sorts the parameters into the groups that an optimizer takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from isotrain.config.sections.optimization import Optimizer
from isotrain.model.parameter_shard import LocalParameter


def parameter_groups(
    model: nn.Module,
    local_parameters: Sequence[LocalParameter],
    options: Optimizer,
    scales: Mapping[str, float],
) -> list[dict[str, Any]]:
    """The trainable parameters, with biases and norms kept from decaying."""
    weight_decay = options.weight_decay
    norms = {
        parameter
        for module in model.modules()
        if type(module).__name__.endswith("Norm")
        for parameter in module.parameters(recurse=False)
    }
    kinds: dict[tuple[float, float], list[nn.Parameter]] = {(weight_decay, 1): [], (0.0, 1): []}
    for local in local_parameters:
        if local.parameter.requires_grad:
            is_bias = local.name.rpartition(".")[2].endswith("bias")
            exempt = len(local.shape) < 2 or is_bias or local.parameter in norms
            kind = 0.0 if exempt else weight_decay, scales.get(local.name, 1)
            kinds.setdefault(kind, []).append(local.parameter)
    groups = [
        {"params": group, "weight_decay": decay}
        | ({} if scale == 1 else {"lr": options.lr * scale})
        for (decay, scale), group in kinds.items()
        if group
    ]
    return groups or [{"params": [], "weight_decay": weight_decay}]  # a stage may be all frozen


def is_built_in(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer is known to work element by element, and to take smooth steps."""
    if hasattr(optimizer, "take_shards"):  # It is told where each of its shards lies.
        return True
    kind = type(optimizer)
    if kind in (torch.optim.AdamW, torch.optim.SGD):
        return True
    return kind.__module__.startswith(("isotrain.", "bitsandbytes.optim.adamw"))


def trial_step(
    optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], state: dict[Any, Any]
) -> None:
    """Run the optimizer's step on other groups and state, and leave its own as they are."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=state)
    twin.step()
