"""Cuts a model down to what one coordinate of the grid computes with. It talks to no other rank."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from isotrain.distributed.splits.collectives import RankGroup
from isotrain.distributed.splits.expert_parallel import split_experts
from isotrain.distributed.splits.regions import decoder_layers
from isotrain.distributed.splits.stage import Stage
from isotrain.distributed.splits.tensor_parallel import TensorSplit, split_sequence, split_tensors
from isotrain.model.parameter_shard import LocalParameter


@dataclass(frozen=True)
class Split:
    local_parameters: list[LocalParameter]
    stage: Stage | None  # None without a pipeline


def cut_model(
    model: Any,
    group: RankGroup,
    sequence: bool = False,
    own_layers: range | None = None,  # None without a pipeline
    added: Collection[nn.Parameter] = (),
    value_of: Callable[[str, nn.Parameter], torch.Tensor] | None = None,
    experts: bool = False,  # whether the group divides the experts, and not the tensors
) -> Split:
    """Change the model in place. `value_of` gives the whole value of an `added` parameter."""
    named = list(model.named_parameters())
    layers = decoder_layers(model)
    tensors, stage = TensorSplit({}, set()), None
    if experts:
        tensors = split_experts(model, group)
    elif group.size > 1:
        tensors = split_tensors(model, group, sequence, added)
    if own_layers and layers:
        stage = Stage(model, layers, own_layers)
    if sequence and layers:
        split_sequence(model, layers, group)

    local_parameters = []
    for name, parameter in named:
        if stage and parameter not in stage.parameters:
            continue
        cut = tensors.cuts.get(parameter)
        shared = stage is not None and parameter in stage.shared
        second_copy = shared and stage is not None and stage.last
        primary = (cut is not None or group.rank == 0) and not second_copy
        partial = parameter in tensors.partial
        local = LocalParameter(
            name, parameter, tuple(parameter.shape), cut, primary, partial, shared
        )
        local_parameters.append(local)
        if cut:
            whole = value_of(name, parameter) if value_of and parameter in added else parameter
            local.fill(cut.of(whole.detach()), whole.device)
    return Split(local_parameters, stage)


def add_up_partial_gradients(local_parameters: Sequence[LocalParameter], group: RankGroup) -> None:
    """Call this after the weights are loaded, since filling a parameter drops its hooks.

    Each micro-batch's gradient is summed as it comes, before ZeRO can reduce it.
    """
    for local in local_parameters:
        if local.partial and local.parameter.requires_grad:
            local.parameter.register_hook(group.sum)
