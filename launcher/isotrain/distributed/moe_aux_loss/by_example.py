"""Computes a mixture's balance loss for each example alone, with the model's own function.

transformers computes it over a whole micro-batch, so it would depend on how rows are batched.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from isotrain.data.batches.collate import MicroBatch
from isotrain.data.rows import IGNORE
from isotrain.distributed.splits.collectives import RankGroup, exchange
from isotrain.model.attention.dispatch import Forward

_FUNCTION = "load_balancing_loss_func"

_pass: ContextVar[tuple[MicroBatch, RankGroup] | None] = ContextVar("balanced_pass", default=None)
# In a pipeline, the router logits of the earlier stages.
earlier_logits: ContextVar[tuple[Tensor, ...]] = ContextVar("earlier_logits", default=())


def balanced_by_example(model: Any, group: RankGroup) -> Callable[[Forward, MicroBatch], Forward]:
    """Patch the model's loss function. Returns a wrapper for `forward` on a micro-batch."""
    for module in {sys.modules[type(part).__module__] for part in model.modules()}:
        if callable(stock := getattr(module, _FUNCTION, None)) and not isinstance(stock, partial):
            setattr(module, _FUNCTION, partial(_by_example, stock))

    def call(forward: Forward, batch: MicroBatch, /, **inputs: Any) -> Any:
        token = _pass.set((batch, group))
        try:
            return forward(**inputs)
        finally:
            _pass.reset(token)

    return lambda forward, batch: partial(call, forward, batch)


def _by_example(stock: Forward, logits: Any, *sizes: Any, **options: Any) -> Any:
    """The mean of the examples' losses, weighted by their target counts as cross-entropy is."""
    if (current := _pass.get()) is None:
        return stock(logits, *sizes, **options)
    batch, group = current
    by_layer = torch.stack(
        [layer.flatten(0, -2).float() for layer in (*earlier_logits.get(), *logits)]
    )
    # Under parallel.sequence, the other tensor ranks have the rest of the positions.
    if by_layer.shape[1] < batch.labels.numel():
        layers, _, experts = by_layer.shape
        by_line = by_layer.view(layers * len(batch.labels), -1, experts)
        by_line = exchange(by_line, forward=group.join_positions, backward=group.own_positions)
        by_layer = by_line.view(layers, -1, experts)
    width, lengths, targets = batch.labels.shape[1], [], []
    # Each line is its examples and then its padding, whose count of targets is None.
    for labels, segments in zip(batch.labels, batch.segments, strict=False):
        lengths += [*segments, width - sum(segments)]
        spans = pairwise(accumulate(segments, initial=0))
        targets += [*((labels[a + 1 : b] != IGNORE).sum() for a, b in spans), None]
    total = by_layer[:, 0].sum() * 0  # A micro-batch with no examples needs the same graph.
    parts = by_layer.split(lengths, 1) if lengths else ()
    for part, count in zip(parts, targets, strict=True):
        if count is not None:  # The function pools the layers, so they can be given as one.
            total = total + count * stock((part.flatten(0, 1),), *sizes[:2])
    return total / max(1, batch.targets)
