"""Keeps the input of each recomputed layer in the host's memory, until the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def on_the_host(planning: bool) -> saved_tensors_hooks:
    """torch's `save_on_cpu` would wait for the GPU at each copy, and move masks and ids too.

    When planning, the tensors are dropped and made anew, so the trace sees their memory freed.
    """

    def pack(tensor: Tensor) -> Any:
        if not _is_hidden_state(tensor):
            return tensor
        if planning:
            return partial(tensor.new_empty(0).new_zeros, tensor.shape)
        # The copies queue behind the device's other work, so neither needs a wait.
        held = torch.empty_like(tensor, device="cpu", pin_memory=True)
        held.copy_(tensor, non_blocking=True)
        return partial(held.to, tensor.device, non_blocking=True)

    return saved_tensors_hooks(pack, lambda packed: packed() if callable(packed) else packed)


def _is_hidden_state(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() == 3
