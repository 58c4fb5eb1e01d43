"""Random initial weights that depend on the seed and the parameter's name alone.

The model's own initialiser chooses each distribution, and keyed randomness draws from it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Conv1D, PreTrainedModel

from isotrain.support.errors import UserError
from isotrain.support.randomness import seed_of, uniform

_CHUNK = 1 << 16  # keeps the float64 scratch in the processor's cache


def _draw(
    shape: Sequence[int], key: tuple[int | str, ...], shaped: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    values = torch.empty(math.prod(shape), dtype=torch.float32, device="cpu")
    for start in range(0, len(values), _CHUNK):
        part = values[start : start + _CHUNK]
        part.copy_(shaped(torch.from_numpy(uniform(len(part), "weights", *key, start=start))))
    return values.view(tuple(shape))


def seeded_uniform(shape: Sequence[int], seed: int, name: str) -> torch.Tensor:
    """fp32 values in [0, 1) that depend on the seed and the name alone."""
    return _draw(shape, (seed, name), lambda u: (u * 2**24).floor_() / 2**24)


def seeded_normal(shape: Sequence[int], seed: int, name: str) -> torch.Tensor:
    """Standard normal fp32 values that depend on the seed and the name alone."""
    return _draw(shape, (seed, name), lambda u: u.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2)))


class _KeyedDraws(TorchDispatchMode):
    """Replaces torch's in-place random fills by `seeded_normal` and `seeded_uniform`."""

    def __init__(self, seed: int, name: str) -> None:
        super().__init__()
        self.seed, self.name, self.draws = seed, name, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fills = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        if func not in fills:
            return func(*args, **(kwargs or {}))
        target, *given = args
        if target.is_meta:
            return target
        first = given[0] if given else 0.0  # the mean and deviation, or the two ends
        second = given[1] if len(given) > 1 else 1.0
        key = self.name if self.draws == 0 else f"{self.name}#{self.draws}"
        self.draws += 1
        if func is fills[0]:
            return target.copy_(seeded_normal(target.shape, self.seed, key) * second + first)
        return target.copy_(seeded_uniform(target.shape, self.seed, key) * (second - first) + first)


def seeded_value(skeleton: nn.Module, name: str, seed: int) -> torch.Tensor:
    """One parameter's initial value. The skeleton's parameters stay on the meta device."""
    try:
        return _initialised(skeleton, name, seed, with_siblings=False)
    except NotImplementedError:  # RWKV's initialiser computes on the device of a sibling
        return _initialised(skeleton, name, seed, with_siblings=True)


@torch.no_grad()
def _initialised(skeleton: nn.Module, name: str, seed: int, with_siblings: bool) -> torch.Tensor:
    *path, leaf = name.split(".")
    ancestry = [skeleton.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owner, empty = ancestry[-1], skeleton.get_parameter(name)
    real = nn.Parameter(torch.full(empty.shape, math.nan, dtype=torch.float32))
    before = dict(owner._parameters)
    if with_siblings:
        for key, sibling in list(owner.named_parameters(recurse=False)):
            owner._parameters[key] = nn.Parameter(torch.zeros(sibling.shape))
    owner._parameters[leaf] = real
    try:
        with torch.random.fork_rng(devices=[]), _KeyedDraws(seed, name):
            torch.default_generator.manual_seed(seed_of("weights", seed, name))
            # As transformers does: inner modules first, each by the model that encloses it.
            for depth in reversed(range(len(ancestry))):
                models = [m for m in ancestry[: depth + 1] if isinstance(m, PreTrainedModel)]
                if models:
                    models[-1]._init_weights(ancestry[depth])
            if real.isnan().any():
                if callable(reset := getattr(owner, "reset_parameters", None)):
                    reset()
                elif isinstance(owner, Conv1D) and leaf == "weight":  # as its constructor does
                    real.normal_(std=0.02)
                elif "constructed" in vars(empty):
                    real.copy_(vars(empty)["constructed"])
    finally:
        owner._parameters.update(before)
    if real.isnan().any():
        raise UserError(
            f"Nothing gives {name} an initial value. Set it in the model's _init_weights, or in "
            "the plugin that adds it."
        )
    return real.detach()
