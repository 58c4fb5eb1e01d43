"""Adds an adapter's output, and its input's gradient, inside its own matrix products.

PEFT scales and adds in operators of their own, each of which passes over the layer's whole output.
The layer still calls its three linear modules, since ZeRO-3 gathers weights in their hooks.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import has_third_party_code
from isotrain_plugins.lora.adapters import ADAPTER


def fuse(layer: Any) -> None:
    """Change one of PEFT's layers in place. It keeps its class and its parameters."""
    _set_forward(layer, _layer_forward)
    _set_forward(layer.lora_A[ADAPTER], _down_forward)
    _set_forward(layer.lora_B[ADAPTER], _up_forward)


def _set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    vars(forward)["is_equivalent"] = True  # A plugin that fuses whole layers may bypass it.
    module.forward = MethodType(forward, module)


def _layer_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not _can_fuse(layer, x):
        return type(layer).forward(layer, x, *args, **kwargs)
    down, dropped = layer.lora_A[ADAPTER], layer.lora_dropout[ADAPTER](x)
    if dropped is x and x.requires_grad:
        low, x = down(x, pass_on=True)
    else:
        low = down(dropped)
    return layer.lora_B[ADAPTER](low, onto=layer.base_layer(x), scale=layer.scaling[ADAPTER])


def _can_fuse(layer: Any, x: Tensor) -> bool:
    """Checked at every pass, since a plugin may switch the adapter off or add a hook."""
    if torch.compiler.is_compiling() or layer.disable_adapters or layer.merged:
        return False
    if layer.lora_variant or layer.active_adapters != [ADAPTER]:
        return False
    parts = layer.base_layer, layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
    return x.dtype == parts[1].weight.dtype and not any(map(has_third_party_code, parts))


def _down_forward(down: nn.Linear, x: Tensor, pass_on: bool = False) -> Any:
    return _Down.apply(x, down.weight) if pass_on else nn.Linear.forward(down, x)


def _up_forward(up: nn.Linear, low: Tensor, onto: Tensor | None = None, scale: float = 1) -> Tensor:
    if onto is None:
        return nn.Linear.forward(up, low)
    if not torch.is_grad_enabled():  # Autograd's overhead would show when generating.
        return _add_product(onto, low, up.weight.T, scale)
    return _Up.apply(low, up.weight, onto, scale)


class _Down(torch.autograd.Function):
    """Also returns its input, for the base layer, whose gradient then comes back through here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        return x @ weight.T, x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_low: Tensor, grad_x: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_weight = _rows(grad_low).T @ _rows(x) if ctx.needs_input_grad[1] else None
        return _add_product(grad_x, grad_low, weight), grad_weight


class _Up(torch.autograd.Function):
    """Writes over the base layer's output, which no linear layer keeps for its backward pass."""

    @staticmethod
    def forward(ctx: Any, low: Tensor, weight: Tensor, onto: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(low, weight)
        ctx.scale = scale
        return _add_product(onto.detach(), low, weight.T, scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (low, weight), rows = ctx.saved_tensors, _rows(gradient)
        # With beta=0 the first argument gives only the shape.
        grad_low = torch.addmm(_rows(low), rows, weight, beta=0, alpha=ctx.scale)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.addmm(weight, rows.T, _rows(low), beta=0, alpha=ctx.scale)
        return grad_low.view(low.shape), grad_weight, gradient, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1) -> Tensor:
    total = total.contiguous()
    _rows(total).addmm_(_rows(left), right, alpha=scale)
    return total


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
