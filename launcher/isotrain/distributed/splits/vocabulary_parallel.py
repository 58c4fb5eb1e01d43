"""Splits the embedding and the output layer by token."""

from typing import Any

import torch
from torch import nn

from isotrain.distributed.splits.calls import change_input, join_output, wrap_forward
from isotrain.distributed.splits.collectives import Operation, RankGroup, exchange
from isotrain.distributed.splits.shares import LayerShare
from isotrain.model.parameter_shard import Cut


def split_vocabulary(model: Any, group: RankGroup) -> dict[nn.Parameter, Cut]:
    """A layer that a plugin has changed stays whole, and so does any layer tied to it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    plain: list[Any] = []
    if isinstance(embedding, nn.Embedding):
        plain.append(embedding)
    if type(head) is nn.Linear:
        plain.append(head)
    # The model may return the plain layer inside an adapter's wrapper, whose own term is not split.
    wrapped = {getattr(module, "base_layer", None) for module in model.modules()}
    plain = [layer for layer in plain if layer not in wrapped and _unchanged(layer)]
    held_elsewhere = {
        parameter
        for module in model.modules()
        if module not in plain
        for parameter in module.parameters(recurse=False)
    }
    cuts: dict[nn.Parameter, Cut] = {}
    for layer in plain:
        if layer.weight in held_elsewhere or len(layer.weight) < group.size:
            continue
        cut = group.cut(0, len(layer.weight))
        cuts |= dict.fromkeys(layer.parameters(), cut)
        if layer is embedding:
            _split_embedding(layer, cut, group)
        else:
            _split_head(layer, cut, group)
    return cuts


def _unchanged(layer: nn.Module) -> bool:
    names = {name for name, _ in layer.named_parameters()}
    return names <= {"weight", "bias"} and "forward" not in vars(layer)


def _split_embedding(embedding: Any, cut: Cut, group: RankGroup) -> None:
    if (padding := embedding.padding_idx) is not None:
        embedding.padding_idx = padding - cut.start if cut.start <= padding < cut.stop else None

    def look_up(forward: Operation, ids: torch.Tensor) -> torch.Tensor:
        foreign = (ids < cut.start) | (ids >= cut.stop)
        rows = forward((ids - cut.start).masked_fill(foreign, 0))
        return exchange(rows.masked_fill(foreign.unsqueeze(-1), 0), forward=group.sum)

    wrap_forward(embedding, look_up)


def _split_head(head: Any, cut: Cut, group: RankGroup) -> None:
    head.vocabulary_shard = LayerShare("outputs", cut.start, cut.stop, group)  # for the loss
    change_input(head, lambda hidden: exchange(hidden, backward=group.sum))
    join_output(head, len(head.weight), group, partial=False)
