"""Splits the embedding and the output layer by token."""

from typing import Any

import torch
from torch import nn

from isotrain.distributed.splits.calls import change_input, join_output, wrap_forward
from isotrain.distributed.splits.collectives import Operation, RankGroup, exchange
from isotrain.distributed.splits.shares import LayerShare
from isotrain.model.parameter_shard import Cut


def split_vocabulary(model: Any, peers: RankGroup) -> dict[nn.Parameter, Cut]:
    """A layer that a plugin has changed stays whole, and so does one that is tied to it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    plain: list[Any] = [embedding] * isinstance(embedding, nn.Embedding)
    plain += [head] * (type(head) is nn.Linear)
    # An adapter's wrapper may hand out the plain layer inside it, and add a whole term of its own.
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
        if layer.weight in held_elsewhere or len(layer.weight) < peers.size:
            continue
        cut = peers.cut(0, len(layer.weight))
        cuts |= dict.fromkeys(layer.parameters(), cut)
        (_split_embedding if layer is embedding else _split_head)(layer, cut, peers)
    return cuts


def _unchanged(layer: nn.Module) -> bool:
    names = {name for name, _ in layer.named_parameters()}
    return names <= {"weight", "bias"} and "forward" not in vars(layer)


def _split_embedding(embedding: Any, cut: Cut, peers: RankGroup) -> None:
    if (padding := embedding.padding_idx) is not None:
        embedding.padding_idx = padding - cut.start if cut.start <= padding < cut.stop else None

    def look_up(forward: Operation, ids: torch.Tensor) -> torch.Tensor:
        foreign = (ids < cut.start) | (ids >= cut.stop)
        rows = forward((ids - cut.start).masked_fill(foreign, 0))
        return exchange(rows.masked_fill(foreign.unsqueeze(-1), 0), forward=peers.sum)

    wrap_forward(embedding, look_up)


def _split_head(head: Any, cut: Cut, peers: RankGroup) -> None:
    head.vocabulary_shard = LayerShare("outputs", cut.start, cut.stop, peers)  # for the loss
    change_input(head, lambda hidden: exchange(hidden, backward=peers.sum))
    join_output(head, len(head.weight), peers, partial=False)
