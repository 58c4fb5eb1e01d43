"""Liger's kernels, and the plain arithmetic that each stands for."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Kernels(NamedTuple):
    norm: Callable[[Tensor, Tensor, float, float], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    silu_gate: Callable[[Tensor, Tensor], Tensor]
    gelu_gate: Callable[[Tensor, Tensor], Tensor]


def _norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return normed.to(x.dtype) * (weight + offset)


def _rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def turned(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(queries), turned(keys)


PLAIN = Kernels(
    _norm,
    _rotate,
    lambda gate, up: F.silu(gate) * up,
    lambda gate, up: F.gelu(gate, approximate="tanh") * up,
)


@functools.cache
def liger_kernels() -> Kernels:
    from liger_kernel.ops import geglu, rms_norm, rope, swiglu

    if os.environ.get("TRITON_INTERPRET") == "1":
        _complete_the_interpreter(rms_norm, geglu)

    def norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        # Not in place: after a residual branch, other nodes read the same incoming gradient.
        rounding, in_place = "gemma" if offset else "llama", False
        return rms_norm.LigerRMSNormFunction.apply(x, weight, eps, offset, rounding, in_place)

    def rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope.LigerRopeFunction.apply(queries, keys, cos, sin)

    def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
        return swiglu.LigerSiLUMulFunction.apply(gate, up)

    def gelu_gate(gate: Tensor, up: Tensor) -> Tensor:
        return geglu.LigerGELUMulFunction.apply(gate, up)

    return Kernels(norm, rotate, silu_gate, gelu_gate)


def _complete_the_interpreter(rms_norm: Any, geglu: Any) -> None:
    """Triton's interpreter lacks the GPU's math library, and does not make floats into tensors."""
    import triton.language as tl
    from triton.runtime import interpreter

    rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)
    geglu.tanh = lambda x: 1 - 2 / (tl.exp(2 * x) + 1)
    convert = interpreter._implicit_cvt

    def with_floats(argument: Any) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        held = interpreter.TensorHandle(np.full(1, argument, np.float32), tl.float32)
        return tl.tensor(held, tl.float32)

    interpreter._implicit_cvt = with_floats
