"""Tensor ranks share a random stream where they hold the same values, and fork it elsewhere."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from isotrain.model.dropout.keyed import SHARE, in_keyed_pass
from isotrain.model.dropout.masks import Share


def set_share(module: nn.Module, **values: Any) -> None:
    """Tell keyed dropout which part of the whole model's tensors this module works on."""
    for inner in module.modules():
        vars(inner)[SHARE] = replace(vars(inner).get(SHARE, Share()), **values)


def follow_output(layer: nn.Module, region: nn.Module, first_feature: int) -> None:
    """Once `layer` has run, tell the region's dropout that its input starts at `first_feature`."""
    for child in region.children():
        if isinstance(child, nn.Dropout) and child.p:
            layer.register_forward_hook(
                lambda *_, child=child: set_share(child, first_feature=first_feature)
            )


class Streams:
    """Seeds come from the default generator, so a recomputed pass draws the same numbers.

    Under keyed dropout, only a GPU's fused attention still draws from these streams.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._common_seed: int | None = None

    @torch.compiler.disable
    def fork(self, module: nn.Module, *_: Any) -> None:
        if module.training:
            self._common_seed = int(torch.randint(2**62, (), device="cpu"))
            seed_torch(self._common_seed + 1 + self._rank, on_cpu=not in_keyed_pass())

    @torch.compiler.disable
    def rejoin(self, *_: Any) -> None:
        if self._common_seed is not None:
            seed_torch(self._common_seed, on_cpu=not in_keyed_pass())
            self._common_seed = None


def seed_torch(seed: int, on_cpu: bool = True) -> None:
    """Seed the generators that this rank draws from. `torch.manual_seed` visits every device."""
    if on_cpu:
        torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
