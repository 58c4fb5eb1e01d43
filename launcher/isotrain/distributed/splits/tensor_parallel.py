"""Tensor and sequence parallelism, as hooks on an unmodified model.

Inside a region every rank computes one term of the output. So the gradients of the region's input
and of its replicated parameters must be summed over the ranks.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from isotrain.distributed.splits.calls import change_input, change_output, join_output, wrap_forward
from isotrain.distributed.splits.collectives import Operation, RankGroup, exchange
from isotrain.distributed.splits.random_streams import Streams, follow_output, set_share
from isotrain.distributed.splits.regions import COLUMNS, ROWS, Region, decoder_layers, find_regions
from isotrain.distributed.splits.shares import LayerShare
from isotrain.distributed.splits.vocabulary_parallel import split_vocabulary
from isotrain.model.dropout.keyed import has_dropout
from isotrain.model.parameter_shard import Cut
from isotrain.support.errors import UserError

_OTHER_SPLITS = "Use parallel.zero in place of parallel.tensor."


@dataclass(frozen=True)
class TensorSplit:
    cuts: dict[nn.Parameter, Cut]
    partial: set[nn.Parameter]  # whole, with a gradient that the ranks must add up


def split_tensors(
    model: Any, group: RankGroup, sequence: bool, added: Collection[nn.Parameter] = ()
) -> TensorSplit:
    """Install the exchanges, and say how to cut the parameters. `added` are those of plugins."""
    cuts = split_vocabulary(model, group)
    inside: set[nn.Parameter] = set()
    for region in find_regions(model):
        _refuse_additions(region, added)
        cuts |= _split_region(region, group, sequence)
        inside.update(region.module.parameters())
    if sequence:
        inside.update(p for layer in decoder_layers(model) or () for p in layer.parameters())
    return TensorSplit(cuts, inside - cuts.keys())


def split_sequence(model: nn.Module, layers: nn.ModuleList, group: RankGroup) -> None:
    """Each rank keeps its own positions from the first layer to the last."""
    scatter, gather = group.own_positions, group.join_positions
    change_input(
        layers[0], lambda hidden: exchange(hidden, forward=scatter, backward=gather), first=True
    )
    change_output(layers[-1], lambda hidden: exchange(hidden, forward=gather, backward=scatter))
    set_share(layers, position_group=(group.rank, group.size))
    if has_dropout(layers):
        streams = Streams(group.rank)
        layers[0].register_forward_pre_hook(streams.fork, prepend=True)
        layers[-1].register_forward_hook(streams.rejoin)
        # A pipeline stage may end its pass before the last layer.
        model.register_forward_hook(streams.rejoin, always_call=True)


def _split_region(region: Region, group: RankGroup, sequence: bool) -> dict[nn.Parameter, Cut]:
    join, add = (
        (group.join_positions, group.reduce_scatter_positions) if sequence else (None, group.sum)
    )
    change_input(region.module, lambda hidden: exchange(hidden, forward=join, backward=add))
    streams = None
    if not sequence and has_dropout(region.module):
        streams = Streams(group.rank)
        region.module.register_forward_pre_hook(streams.fork)

    if region.splits_heads:
        set_share(region.module, head_group=group.rank)
    cuts: dict[nn.Parameter, Cut] = {}
    for attribute, style in region.styles.items():
        layer = region.module.get_submodule(attribute)
        base, *adapters = _chains(layer, f"{region.name}.{attribute}")
        if style in COLUMNS:
            cut = group.cut(0, base[0].out_features)
            for chain in (base, *adapters):
                cuts |= dict.fromkeys(chain[-1].parameters(), cut)
                _give_share(chain[-1], LayerShare("outputs", cut.start, cut.stop, group))
            follow_output(layer, region.module, 0 if COLUMNS[style] else cut.start)
            if COLUMNS[style]:
                join_output(layer, base[0].out_features, group, partial=True)
            continue
        cut = group.cut(1, base[0].in_features)
        follow_output(layer, region.module, 0)
        for child in layer.children():  # An adapter's dropout sees only this rank's features.
            set_share(child, first_feature=cut.start)
        for chain in (base, *adapters):
            cuts |= {p: cut for name, p in chain[0].named_parameters() if name == "weight"}
            _give_share(chain[-1], LayerShare("inputs", cut.start, cut.stop, group))

        def add_terms(
            forward: Operation, features: torch.Tensor, whole: bool = ROWS[style]
        ) -> torch.Tensor:
            term = forward(group.own(features, -1) if whole else features)
            if streams:
                streams.rejoin()
            return exchange(term, forward=add, backward=join)

        wrap_forward(layer, add_terms)
    return cuts


def _chains(layer: Any, name: str) -> list[list[Any]]:
    """A layer as a sum of chains of linear layers: its own, then each of PEFT's low-rank pairs."""
    chains = [[layer]]
    if hasattr(layer, "lora_A") and not getattr(layer, "lora_variant", None):
        pairs = ([layer.lora_A[key], layer.lora_B[key]] for key in layer.lora_A)
        chains = [[layer.base_layer], *pairs]
    for link in itertools.chain(*chains):
        if type(link).forward is not nn.Linear.forward and not hasattr(link, "take_share"):
            raise UserError(
                f"{name} is a {type(link).__name__}, and only plain linear layers, low-rank "
                f"adapters and layers with take_share split across tensor ranks. {_OTHER_SPLITS}"
            )
    return chains


def _refuse_additions(region: Region, added: Collection[nn.Parameter]) -> None:
    """An added parameter may act on one term or on the sum, and we cannot tell which."""
    understood = {
        parameter
        for attribute in region.styles
        for chain in _chains(region.module.get_submodule(attribute), f"{region.name}.{attribute}")
        for link in chain
        for name, parameter in link.named_parameters()
        if name in ("weight", "bias")
    }
    for name, parameter in region.module.named_parameters(prefix=region.name):
        if parameter in added and parameter not in understood:
            raise UserError(
                f"A plugin added {name} to a module that is split across tensor ranks, and nothing "
                f"says how it splits. Add it to the layer around that module. Or: {_OTHER_SPLITS}"
            )


def _give_share(linear: Any, share: LayerShare) -> None:
    if hasattr(linear, "take_share"):
        linear.take_share(share)
    elif linear.bias is not None and share.of == "inputs" and share.peers.rank > 0:
        linear.forward = lambda features: F.linear(features, linear.weight, share.bias(linear.bias))
