"""Matrix products through the oneDNN that ships with PyTorch."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain import Check, check_kernel, random_inputs

_SMALLEST_WEIGHT = 2**16  # Below this many elements, Python's overhead outweighs the gain.
_FEW_ROWS = 64
_TILE = 4096  # columns of the logits, which bounds the temporary result


def is_faster() -> bool:
    """PyTorch multiplies fp32 with MKL, which leaves AVX-512 unused on AMD's processors."""
    features = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and features.get("avx512_f") and "AMD" in str(features.get("cpu_name")))


def use_in(model: nn.Module) -> None:
    """The layers keep their classes and their parameters."""
    for module in model.modules():
        is_plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
        if is_plain and module.get_parameter("weight").numel() >= _SMALLEST_WEIGHT:
            module.forward = MethodType(_forward, module)


def check_linear(timed: bool = False) -> Check:
    inputs = random_inputs([(2, 100, 384), (512, 384), (512,)], torch.device("cpu"), torch.float32)
    return check_kernel("onednn", _Linear.apply, F.linear, inputs, timed=timed)


def multiply(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """The chunked loss's product. oneDNN cannot add in place, so torch keeps the weight's sum."""
    if addend is not None:
        return torch.addmm(addend, left, right, out=out)
    if not (left.is_contiguous() and left.numel() and right.numel() >= _SMALLEST_WEIGHT):
        return torch.mm(left, right, out=out)
    for start in range(0, right.shape[1], _TILE):
        out[:, start : start + _TILE] = _product(left, right[:, start : start + _TILE].T)
    return out


def _forward(layer: Any, input: Tensor) -> Tensor:
    weight = layer.weight.T if type(layer) is Conv1D else layer.weight
    in_fp32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (in_fp32 and input.is_cpu and input.numel() and input.dim() > 1):
        return type(layer).forward(layer, input)
    if torch.is_grad_enabled():
        return _Linear.apply(input, layer.weight, layer.bias, type(layer) is Conv1D)
    rows = input.reshape(-1, input.shape[-1])
    if len(rows) > _FEW_ROWS or not weight.is_contiguous():
        return _product(input, weight, layer.bias)
    # While generating, it is faster to rearrange the few rows for the kernel than the weight.
    output = _product(weight, rows).T.contiguous().view(*input.shape[:-1], -1)
    return output if layer.bias is None else output.add_(layer.bias)


vars(_forward)["is_equivalent"] = True  # Other fast paths may bypass it.


class _Linear(torch.autograd.Function):
    """It saves the parameter and never a view of it, so that ZeRO-3 can free and regather it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, transposed: bool = False) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed = transposed
        return _product(x, weight.T if transposed else weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        grad_x = _product(gradient, weight if ctx.transposed else weight.T) if needed[0] else None
        grad_weight = None
        if needed[1]:
            sides = rows.T, x.reshape(len(rows), -1).T
            grad_weight = _product(sides[1], sides[0]) if ctx.transposed else _product(*sides)
        return grad_x, grad_weight, rows.sum(0) if needed[2] else None, None


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`."""
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # oneDNN has only a slow kernel for other strides.
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
