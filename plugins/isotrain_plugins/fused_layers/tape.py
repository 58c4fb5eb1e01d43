"""Norms and linear layers by name, forward and backward, outside of autograd."""

from collections.abc import Set
from dataclasses import dataclass, field

from torch import Tensor

from isotrain_plugins.fused_layers.kernels import Kernels


@dataclass(frozen=True)
class Parts:
    """The modules of half a layer."""

    kernels: Kernels
    weights: dict[str, Tensor]  # NAME.weight and .bias; an adapter's NAME.a and .b
    numbers: dict[str, float]  # a norm's epsilon; an adapter's scale


@dataclass(frozen=True)
class Tape:
    """One pass. What the forward pass stores here, the backward pass finds again."""

    parts: Parts
    tensors: dict[str, Tensor]
    trained: Set[str] = frozenset()
    gradients: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor

    @property
    def kernels(self) -> Kernels:
        return self.parts.kernels

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.tensors

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self.kernels.norm(x, self[f"{name}.weight"], self.parts.numbers[name])

    def norm_backward(
        self, name: str, gradient: Tensor, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """The input's gradient, in the place of `gradient`."""
        key = f"{name}.weight"
        grad_weight = self.kernels.norm_backward(
            gradient, x, self[key], self.parts.numbers[name], residual, key in self.trained
        )
        if grad_weight is not None:
            self.gradients[key] = grad_weight
        return gradient

    def project(self, name: str, x: Tensor, onto: Tensor | None = None) -> Tensor:
        multiply = self.kernels.multiply
        output = multiply(x, self[f"{name}.weight"].T, onto)
        if f"{name}.bias" in self.tensors:
            output.add_(self[f"{name}.bias"])
        if name in self.parts.numbers:
            narrow = multiply(x, self[f"{name}.a"].T).mul_(self.parts.numbers[name])
            self[f"{name}.narrow"] = narrow
            multiply(narrow, self[f"{name}.b"].T, output, output)
        return output

    def project_backward(
        self, name: str, gradient: Tensor, x: Tensor, total: Tensor | None = None
    ) -> Tensor:
        """The input's gradient, added in place to `total` if there is one."""
        grad_x, grad_adapter = self.input_gradient(name, gradient, total)
        self.weight_gradients(name, gradient, x, grad_adapter)
        return grad_x

    def input_gradient(
        self, name: str, gradient: Tensor, total: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Also returns the gradient between an adapter's two matrices."""
        multiply = self.kernels.multiply
        total = multiply(gradient, self[f"{name}.weight"], total, total)
        if name not in self.parts.numbers:
            return total, None
        grad_adapter = multiply(gradient, self[f"{name}.b"]).mul_(self.parts.numbers[name])
        return multiply(grad_adapter, self[f"{name}.a"], total, total), grad_adapter

    def weight_gradients(
        self, name: str, gradient: Tensor, x: Tensor, grad_adapter: Tensor | None
    ) -> None:
        multiply = self.kernels.multiply
        if (key := f"{name}.weight") in self.trained:
            self.gradients[key] = multiply(gradient.T, x)
        if (key := f"{name}.bias") in self.trained:
            self.gradients[key] = gradient.sum(0)
        if grad_adapter is not None and (key := f"{name}.a") in self.trained:
            self.gradients[key] = multiply(grad_adapter.T, x)
        if (key := f"{name}.b") in self.trained:
            self.gradients[key] = multiply(gradient.T, self[f"{name}.narrow"])
