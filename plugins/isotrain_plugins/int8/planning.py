"""For `isotrain plan`: layers that take the memory of int8 ones, and compute nothing."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain_plugins.int8 import Options
from isotrain_plugins.int8.backends.base import padded
from isotrain_plugins.int8.measure import outlier_count
from isotrain_plugins.int8.selection import chosen_layers


class _SavesNothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, outputs: int) -> Tensor:
        ctx.shape = x.shape
        return x.new_empty((*x.shape[:-1], outputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.new_empty(ctx.shape), None


class _StandIn(nn.Module):
    def __init__(self, outputs: int, bias: nn.Parameter | None, weight: Tensor) -> None:
        super().__init__()
        self.out_features, self.bias = outputs, bias
        self.register_buffer("weight", weight, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        output = _SavesNothing.apply(x, self.out_features)
        return output if self.bias is None else output.add_(self.bias)


def held_bytes(inputs: int, outputs: int, outliers: int) -> int:
    """`Int8Weight.nbytes`, from the shape alone."""
    mask = 4 * inputs if outliers else 0
    return padded(outputs) * (padded(inputs) + 4 + 4 * outliers) + 8 * outliers + mask


def stand_in(model: nn.Module, options: Options) -> None:
    """`max_error` needs weights, so every chosen layer counts as converted."""
    names = {module: name for name, module in model.named_modules()}
    layer: Any
    for layer in chosen_layers(model, options).values():
        shape = layer.weight.shape
        outputs, inputs = reversed(shape) if isinstance(layer, Conv1D) else shape
        outliers = outlier_count(options.outliers, inputs) if options.mode == "frozen" else 0
        held = torch.empty(held_bytes(inputs, outputs, outliers), dtype=torch.int8, device="meta")
        if options.mode == "frozen":
            model.set_submodule(names[layer], _StandIn(outputs, layer.bias, held))
        else:
            layer.register_buffer("int8_copy", held, persistent=False)
