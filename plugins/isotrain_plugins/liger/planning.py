"""For `isotrain plan`: stand-ins that save the same tensors as Liger, and compute nothing."""

from typing import Any

import torch
from torch import Tensor

from isotrain_plugins.liger.kernels import Kernels


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(gradient), torch.zeros_like(ctx.saved_tensors[1])


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate.contiguous(), up.contiguous())
        return torch.zeros_like(gate)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return ctx.saved_tensors  # the gradients are written over them


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return _Gate.apply(gate, up)


STAND_INS = Kernels(
    lambda x, weight, eps, offset: _Norm.apply(x, weight),
    lambda queries, keys, cos, sin: (queries, keys),  # Liger rotates in place
    _gate,
    _gate,
)
