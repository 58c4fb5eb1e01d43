"""Finds the weights whose update a rounding error could flip, as with the sign in Lion."""

import copy
from collections import defaultdict
from typing import Any

import torch

from isotrain.training.parameter_groups import is_built_in, trial_step

_NUDGE = 1e-4  # of a tensor's typical gradient, and so a tenth of the limit on the gradient's norm
_JUMP = 0.5  # of the learning rate


def watch_thresholds(optimizer: torch.optim.Optimizer) -> dict[torch.Tensor, torch.Tensor]:
    """From now on, mark each weight that jumps when its gradient changes by a rounding error."""
    marks: dict[torch.Tensor, torch.Tensor] = {}

    def before_step(stepping: Any, *_: Any) -> None:
        if stepping is not optimizer:  # The trial steps come here too.
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                try:
                    low, high = (_stepped(optimizer, group, parameter, s) for s in (-1, 1))
                except Exception:  # The optimizer may work only on the model's own parameters.
                    continue
                jumps = ((high - low).abs() > _JUMP * group["lr"]).cpu()
                marks[parameter] = marks.get(parameter, jumps) | jumps

    if not is_built_in(optimizer):
        optimizer.register_step_pre_hook(before_step)
    return marks


def _stepped(optimizer: Any, group: dict[str, Any], parameter: Any, side: int) -> torch.Tensor:
    gradient, twin = parameter.grad, torch.nn.Parameter(parameter.detach().clone())
    # A gradient of exactly zero, as of a token that no row holds, is zero on any layout.
    twin.grad = gradient + side * _NUDGE * gradient.square().mean().sqrt() * (gradient != 0)
    state = defaultdict[Any, Any](dict, {twin: copy.deepcopy(optimizer.state.get(parameter, {}))})
    with torch.random.fork_rng([twin.device] if twin.is_cuda else []):
        trial_step(optimizer, [group | {"params": [twin]}], state)
    return twin.detach()
