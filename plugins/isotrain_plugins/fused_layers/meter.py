"""Measures the activations that a layer keeps for its backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TOKENS = 64


def kept_bytes_per_token(layer: Any, forward: Callable[..., Any]) -> int:
    hidden = torch.ones(1, TOKENS, layer.hidden_size, requires_grad=True)
    angles = torch.ones(1, TOKENS, layer.self_attn.head_dim)
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[_address(tensor)] = tensor.detach()  # kept alive, so that its address is not reused
        return kept[_address(tensor)]

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda held: held):
        forward(layer, hidden, position_embeddings=(angles, angles))
    shared = {_address(tensor) for tensor in (angles, *layer.parameters())}
    activations = [kept[address] for address in kept.keys() - shared]
    return sum(tensor.untyped_storage().nbytes() for tensor in activations) // TOKENS


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
