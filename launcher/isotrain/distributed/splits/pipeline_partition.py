"""Deals a model's layers to pipeline stages, so that the slowest stage is as fast as can be."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from isotrain.distributed.splits.regions import decoder_layers
from isotrain.model.config_overrides import layer_settings


def stage_ranges(model: Any, stages: int) -> list[range]:
    """Each stage's layers. The last stage also pays for the output layer."""
    (experts,) = layer_settings(model.config, "num_experts_per_tok")[-1]
    costs = [_products(layer, experts) for layer in decoder_layers(model) or ()]
    if (head := model.get_output_embeddings()) is not None:
        costs[-1] += _products(head, None)
    return balanced(costs, stages)


def balanced(costs: Sequence[int], parts: int) -> list[range]:
    """Consecutive ranges, none empty, whose largest sum is the least possible.

    Among equals the earlier ranges are the shorter: their stages keep more micro-batches alive.
    """
    before = [0, *itertools.accumulate(costs)]
    # For each count of leading items: their largest sum, the sum of squares, and the bounds.
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for _ in range(parts):
        best = {
            stop: min(
                (max(largest, cost), squares + cost**2, (*bounds, stop))
                for start, (largest, squares, bounds) in best.items()
                if start < stop
                for cost in [before[stop] - before[start]]
            )
            for stop in range(min(best) + 1, len(costs) + 1)
        }
    return [range(*pair) for pair in itertools.pairwise(best[len(costs)][2])]


def _products(module: Any, experts: int | None) -> int:
    """Multiplications per token in its matrices, of which a token visits this many experts."""
    inner = sum(_products(child, experts) for child in module.children())
    if not inner and hasattr(module, "in_features") and hasattr(module, "out_features"):
        return int(module.in_features * module.out_features)  # it may be stored in another form
    if isinstance(module, nn.Embedding):
        return 0
    for parameter in module.parameters(recurse=False):
        if parameter.dim() == 3 and isinstance(experts, int):
            inner += parameter.numel() // len(parameter) * experts
        elif parameter.dim() > 1:
            inner += parameter.numel()
    return inner
