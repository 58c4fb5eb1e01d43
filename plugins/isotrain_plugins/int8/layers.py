"""The modules that stand in for `nn.Linear` and GPT-2's `Conv1D`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from isotrain_plugins.int8.backends.base import Backend
from isotrain_plugins.int8.weights import Int8Weight


class _Int8Function(torch.autograd.Function):
    """int8 for the output and the input's gradient; floats for the weight's (SwitchBack)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        quantised: Int8Weight,
        backend: Backend,
    ) -> Tensor:
        ctx.quantised, ctx.backend = quantised, backend
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(x)
        return quantised.forward(x, bias, backend)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        gradient = gradient.contiguous()
        return (
            ctx.quantised.backward(gradient, ctx.backend) if for_input else None,
            gradient.T @ ctx.saved_tensors[0] if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
            None,
        )


class Int8Linear(nn.Module):
    """What the two modes share."""

    def __init__(
        self, inputs: int, outputs: int, bias: nn.Parameter | None, backend: Backend
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.bias = bias
        self.backend = backend

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, backend={self.backend.name}"

    def _product(self, x: Tensor, weight: Tensor | None, quantised: Int8Weight) -> Tensor:
        if not torch.is_grad_enabled():  # decoding is short enough for autograd's cost to show
            return quantised.forward(x, self.bias, self.backend)
        rows = x.reshape(-1, x.shape[-1])
        output = _Int8Function.apply(rows, weight, self.bias, quantised, self.backend)
        return output.view(*x.shape[:-1], self.out_features)


class FrozenLinear(Int8Linear):
    """Holds no float weights, except those of its outlier columns (LLM.int8())."""

    def __init__(self, quantised: Int8Weight, bias: nn.Parameter | None, backend: Backend) -> None:
        super().__init__(quantised.inputs, quantised.outputs, bias, backend)
        self.quantised = quantised

    @property
    def weight(self) -> Tensor:
        """For models that ask a layer's device and dtype, as T5 does."""
        return self.quantised.values

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, None, self.quantised)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Not buffers, because these follow the model to its device but never take its dtype.
        self.quantised = self.quantised.to(fn(self.weight.new_empty(0)).device)
        return super()._apply(fn, recurse)


class TrainedLinear(Int8Linear):
    """Trains its float weight, and keeps an int8 copy until `forget` is called."""

    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        backend: Backend,
        conv1d: bool = False,
    ) -> None:
        outputs, inputs = reversed(weight.shape) if conv1d else weight.shape
        super().__init__(inputs, outputs, bias, backend)
        self.weight = weight
        self.conv1d = conv1d
        self.quantised: Int8Weight | None = None
        self.times_quantised = 0

    def forget(self) -> None:
        """Call when the weight changes. DeepSpeed's updates leave no mark on a parameter."""
        self.quantised = None

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.T if self.conv1d else self.weight
        if self.quantised is None:
            self.quantised = Int8Weight.of(weight, [], self.backend)
            self.times_quantised += 1
        return self._product(x, weight, self.quantised)
