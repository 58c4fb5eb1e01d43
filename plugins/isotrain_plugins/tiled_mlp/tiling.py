"""Finds the MLPs by their structure, and runs each over its tokens in tiles."""

import functools
import inspect
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from isotrain import DropoutTiles, transformer_layers


def tile_mlps(model: nn.Module, tokens: int) -> int:
    """Change the model in place, and count its MLPs."""
    mlps = dense_mlps(model)
    for mlp in mlps:
        mlp.forward = functools.wraps(mlp.forward)(functools.partial(_tiled, mlp.forward, tokens))
        # ZeRO-3 then gathers its weights once, however many tiles each rank has.
        vars(mlp)["_z3_leaf"] = True
    return len(mlps)


def dense_mlps(model: nn.Module) -> list[nn.Module]:
    return [mlp for layer in transformer_layers(model) for mlp in _mlps_in(layer)]


def _mlps_in(module: nn.Module) -> list[nn.Module]:
    """An MLP takes one tensor, and all its weights are in two or more layers directly under it."""
    found = []
    for name, child in module.named_children():
        parts = [part for part in child.children() if _has_matrices(part)]
        takes_one = len(inspect.signature(type(child).forward).parameters) == 2
        if takes_one and len(parts) > 1 and all(map(_is_linear, parts)):
            found.append(child)
        elif name != "experts":  # Their rows are routed, and have no place in the sequence.
            found += _mlps_in(child)
    return found


def _is_linear(module: nn.Module) -> bool:
    """Adapters and quantised layers keep this attribute of the layer that they replace."""
    return hasattr(module, "in_features") or isinstance(module, Conv1D)


def _has_matrices(module: nn.Module) -> bool:
    return _is_linear(module) or any(parameter.dim() > 1 for parameter in module.parameters())


def _tiled(forward: Callable[[Tensor], Tensor], tokens: int, hidden: Tensor) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1])
    if len(rows) <= tokens:
        return forward(hidden)
    tiles = math.ceil(len(rows) / tokens)
    size, dropout = math.ceil(len(rows) / tiles), DropoutTiles(len(rows))

    def one_tile(tile: Tensor, first: int) -> Tensor:
        with dropout.from_token(first):
            return forward(tile[None]).squeeze(0)

    # The backward pass computes each tile again, just before it takes that tile's gradients.
    outputs = [
        checkpoint(one_tile, tile, number * size, use_reentrant=False)
        for number, tile in enumerate(rows.split(size))
    ]
    return torch.cat(outputs).view(*hidden.shape[:-1], -1)
