"""For `isotrain plan`: layers that take the memory of int8 ones, and compute nothing."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain import LayerShare
from isotrain_plugins.int8 import Options
from isotrain_plugins.int8.measure import outlier_count
from isotrain_plugins.int8.selection import chosen_layers, shape_of
from isotrain_plugins.int8.weights import held_bytes


class _SavesNothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, outputs: int) -> Tensor:
        ctx.shape = x.shape
        return x.new_empty((*x.shape[:-1], outputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.new_empty(ctx.shape), None


class _StandIn(nn.Module):
    int8_copy: Tensor

    def __init__(self, layer: Any, options: Options, two_copies: bool) -> None:
        super().__init__()
        self.out_features, self.in_features = shape_of(layer)
        self.bias, self.conv1d, self.two_copies = layer.bias, isinstance(layer, Conv1D), two_copies
        self.trained = options.mode == "train"
        self.outliers = 0 if self.trained else outlier_count(options.outliers, self.in_features)
        self._hold(self.out_features, self.in_features, self.outliers)
        if self.trained:
            self.weight = layer.weight

    def __getattr__(self, name: str) -> Any:
        """T5 reads `weight.dtype`, so a frozen layer answers with its int8 buffer."""
        frozen = name == "weight" and not self.trained
        return super().__getattr__("int8_copy" if frozen else name)

    def take_share(self, share: LayerShare) -> None:
        size = share.stop - share.start
        if share.of == "outputs":
            self._hold(size, self.in_features, self.outliers)
        else:
            self._hold(self.out_features, size, self.outliers * size // self.in_features)

    def _hold(self, outputs: int, inputs: int, outliers: int) -> None:
        size, self.outputs = held_bytes(outputs, inputs, outliers, self.two_copies), outputs
        held = torch.empty(size, dtype=torch.int8, device="meta")
        self.register_buffer("int8_copy", held, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.trained:
            return nn.functional.linear(x, self.weight.T if self.conv1d else self.weight, self.bias)
        output = _SavesNothing.apply(x, self.outputs)
        return output if self.bias is None else output.add_(self.bias)


def stand_in(model: nn.Module, options: Options, two_copies: bool) -> None:
    """`max_error` needs weights, so every chosen layer counts as converted."""
    names = {module: name for name, module in model.named_modules()}
    for layer in chosen_layers(model, options).values():
        model.set_submodule(names[layer], _StandIn(layer, options, two_copies))
