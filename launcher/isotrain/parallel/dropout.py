"""Gives tensor ranks one random stream where they hold the same values, and their own elsewhere."""

from typing import Any

import torch
from torch import nn


def draws_at_random(module: nn.Module) -> bool:
    """Whether it has any dropout, as a module or as a rate that an attention function is given."""
    for inner in module.modules():
        if isinstance(inner, nn.Dropout) and inner.p:
            return True
        if any("drop" in key and isinstance(v, float) and v for key, v in vars(inner).items()):
            return True
    return False


class Streams:
    """Seeds come from the default generator, so a recomputed pass draws the same again."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._common_seed: int | None = None

    @torch.compiler.disable
    def part(self, module: nn.Module, *_: Any) -> None:
        if module.training:
            self._common_seed = int(torch.randint(2**62, (), device="cpu"))
            seed_torch(self._common_seed + 1 + self._rank)

    @torch.compiler.disable
    def rejoin(self, *_: Any) -> None:
        if self._common_seed is not None:
            seed_torch(self._common_seed)
            self._common_seed = None


def seed_torch(seed: int) -> None:
    """Seed the generators that this rank draws from. `torch.manual_seed` visits every device."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
