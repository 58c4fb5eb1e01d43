"""The small copy of a model on which every trial before launch is made."""

from typing import Any

import torch

from isotrain.model.description import ModelDescription
from isotrain.model.miniature import miniature
from isotrain.model.parameter_shard import LocalParameter
from isotrain.model.seeding import seeded_normal, seeded_value

NO_SMALL_COPY = "no copy small enough to try can be built"


def small_copy(
    description: ModelDescription, layers: int = 2, values: Any = None, **limits: Any
) -> Any:
    """The same architecture with weights, in fp32 and evaluation mode; None if none can be built.

    `values` and `limits` are passed on to `miniature`.
    """
    found = miniature(description, layers, values=values or _values, **limits)
    return None if isinstance(found, str) else found.model


def unit_scale_values(model: Any, local: LocalParameter) -> torch.Tensor:
    """Each layer's output is as large as its input, so a small change in attention shows."""
    is_scale = len(local.shape) == 1 and not local.name.endswith("bias")
    inputs = max((1, *local.shape[-1:]))
    return seeded_normal(local.shape, 1, local.name) / inputs**0.5 + float(is_scale)


def _values(model: Any, local: LocalParameter) -> torch.Tensor:
    """Noise is added, since a branch whose weights start at zero would hide a fault."""
    noise = 0.05 * seeded_normal(local.shape, 1, local.name)
    return seeded_value(model, local.name, seed=0) + noise
