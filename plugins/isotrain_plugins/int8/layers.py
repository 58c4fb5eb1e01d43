"""The modules that stand in for `nn.Linear` and GPT-2's `Conv1D`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from isotrain import LayerShare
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
        layer: "Int8Linear",
    ) -> Tensor:
        ctx.quantised, ctx.layer = quantised, layer
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(x)
        layer.multiply_adds["int8"] += x.numel() * quantised.outputs
        return quantised.forward(x, bias, layer.backend)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        gradient, size = gradient.contiguous(), gradient.numel() * ctx.quantised.inputs
        if needs_input:
            ctx.layer.multiply_adds["int8"] += size
        if needs_weight:
            ctx.layer.multiply_adds["float"] += size
        return (
            ctx.quantised.backward(gradient, ctx.layer.backend) if needs_input else None,
            gradient.T @ ctx.saved_tensors[0] if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
            None,
            None,
        )


class Int8Linear(nn.Module):
    """The base of the frozen and the trained int8 layer."""

    def __init__(
        self, shape: Sequence[int], bias: nn.Parameter | None, backend: Backend, two_copies: bool
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.bias = bias
        self.backend, self.two_copies = backend, two_copies
        self.share: LayerShare | None = None
        self.multiply_adds: Counter[str] = Counter()  # in training passes

    def take_share(self, share: LayerShare) -> None:
        self.share = share

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, backend={self.backend.name}"

    def _held(self, quantised: Int8Weight) -> Int8Weight:
        return quantised.with_transposed_copy() if self.two_copies else quantised

    def _product(self, x: Tensor, weight: Tensor | None, quantised: Int8Weight) -> Tensor:
        bias = self.share.bias(self.bias) if self.share else self.bias
        if not torch.is_grad_enabled():  # Autograd's overhead would show when generating.
            return quantised.forward(x, bias, self.backend)
        output = _Int8Function.apply(x.reshape(-1, x.shape[-1]), weight, bias, quantised, self)
        return output.view(*x.shape[:-1], quantised.outputs)


class FrozenLinear(Int8Linear):
    """Holds no float weights, except those of its outlier columns (LLM.int8()).

    The weights are read on first use, after tensor parallelism has chosen this rank's shard.
    """

    def __init__(
        self,
        shape: Sequence[int],
        read: Callable[[], Tensor],
        columns: list[int],
        bias: nn.Parameter | None,
        backend: Backend,
        two_copies: bool = False,
    ) -> None:
        super().__init__(shape, bias, backend, two_copies)
        self._read, self._columns = read, columns
        self._quantised: Int8Weight | None = None

    def load(self) -> Int8Weight:
        if self._quantised is None:
            part = Int8Weight.of_whole(self._read(), self._columns, self.backend, self.share)
            self._quantised = self._held(part)
            del self._read  # The closure may keep the float layer alive.
        return self._quantised

    @property
    def weight(self) -> Tensor:
        """For models that ask a layer's device and dtype, as T5 does."""
        return self.load().values

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, None, self.load())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The tensors are not buffers, since they must follow the model's device but not its dtype.
        self._quantised = self.load().to(fn(self.weight.new_empty(0)).device)
        return super()._apply(fn, recurse)


class TrainedLinear(Int8Linear):
    """Trains its float weight, and keeps an int8 copy until `forget` is called."""

    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None,
        backend: Backend,
        conv1d: bool = False,
        two_copies: bool = False,
    ) -> None:
        super().__init__(weight.shape[::-1] if conv1d else weight.shape, bias, backend, two_copies)
        self.weight = weight
        self.conv1d = conv1d
        self.quantised: Int8Weight | None = None
        self.times_quantised = 0

    def forget(self) -> None:
        """Call when the weight changes. DeepSpeed's updates cannot be seen from the parameter."""
        self.quantised = None

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.T if self.conv1d else self.weight
        if self.quantised is None:
            self.quantised = self._held(Int8Weight.of_part(weight, self.backend, self.share))
            self.times_quantised += 1
        return self._product(x, weight, self.quantised)
