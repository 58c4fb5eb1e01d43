"""Partitions a model's layers among pipeline stages, to minimise the slowest stage's cost."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from isotrain.distributed.splits.regions import decoder_layers
from isotrain.model.config_overrides import layer_settings


def stage_ranges(model: Any, stages: int) -> list[range]:
    """Each stage's layers. The last stage also pays for the output layer."""
    (experts,) = layer_settings(model.config, "num_experts_per_tok")[-1]
    costs = [_multiplications(layer, experts) for layer in decoder_layers(model) or ()]
    if (head := model.get_output_embeddings()) is not None:
        costs[-1] += _multiplications(head, None)
    return balanced(costs, stages)


def balanced(costs: Sequence[int], parts: int) -> list[range]:
    """Consecutive ranges, none empty, whose largest sum is the least possible.

    In a tie the earlier ranges are the shorter, since early stages keep more micro-batches alive.
    """
    before = [0, *itertools.accumulate(costs)]
    # The best partition of the first n costs: its largest sum, its sum of squares, and its bounds.
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}

    def extended(start: int, stop: int) -> tuple[int, int, tuple[int, ...]]:
        largest, squares, bounds = best[start]
        cost = before[stop] - before[start]
        return max(largest, cost), squares + cost**2, (*bounds, stop)

    for _ in range(parts):
        best = {
            stop: min(extended(start, stop) for start in best if start < stop)
            for stop in range(min(best) + 1, len(costs) + 1)
        }
    return [range(*pair) for pair in itertools.pairwise(best[len(costs)][2])]


def _multiplications(module: Any, experts: int | None) -> int:
    """Multiplications per token in the module's matrices, if a token visits `experts` experts."""
    inner = sum(_multiplications(child, experts) for child in module.children())
    if not inner and hasattr(module, "in_features") and hasattr(module, "out_features"):
        return int(module.in_features * module.out_features)  # Its weight may be quantised.
    if isinstance(module, nn.Embedding):
        return 0
    for parameter in module.parameters(recurse=False):
        if parameter.dim() == 3 and isinstance(experts, int):
            inner += parameter.numel() // len(parameter) * experts
        elif parameter.dim() > 1:
            inner += parameter.numel()
    return inner
