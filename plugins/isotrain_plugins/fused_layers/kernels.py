"""The C++ kernels, as functions of contiguous fp32 tensors with a row per token."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from isotrain import native_library

_SOURCE = Path(__file__).parent / "kernels" / "entries.cpp"
_FLAGS = {"avx2": "-mavx2", "fma3": "-mfma", "avx512_f": "-mavx512f"}


def library(*extra_flags: str) -> ctypes.CDLL:
    features = torch.cpu.get_capabilities()
    flags = [flag for feature, flag in _FLAGS.items() if features.get(feature)]
    flags += ["-O2", "-fno-math-errno", *extra_flags]
    loaded = native_library("fused_layers", _SOURCE, flags)
    size, address = ctypes.c_int64, ctypes.c_void_p
    matrix = (address, size, size)
    loaded.matmul.argtypes = (size, size, size, size, *matrix, *matrix, address, address)
    return loaded


def uses_own_matmul(asked: str) -> bool:
    """PyTorch multiplies with Intel's MKL, which is not tuned for AMD's processors."""
    if asked != "auto":
        return asked == "own"
    name = str(torch.cpu.get_capabilities().get("cpu_name"))
    return torch.backends.mkl.is_available() and name.startswith("AMD")


class Positions(NamedTuple):
    cos: Tensor  # [tokens or a row's length, a head's width]
    sin: Tensor
    earliest: Tensor  # int32 [tokens]: the first token that each one sees


class Attention(NamedTuple):
    """The struct of kernels/attention.h. Queries, keys and values are not yet rotated."""

    queries: Tensor  # [tokens, heads, width]
    keys: Tensor
    values: Tensor
    cos: Tensor
    sin: Tensor
    earliest: Tensor
    outputs: Tensor
    log_sums: Tensor


class _AttentionStruct(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_int64 * 5),
        ("scale", ctypes.c_double),
        ("tensors", ctypes.c_void_p * len(Attention._fields)),
    )


@dataclass(frozen=True)
class Kernels:
    library: ctypes.CDLL
    own_matmul: bool = True

    def multiply(
        self, left: Tensor, right: Tensor, addend: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """`left @ right + addend`, in `out`, which may be the addend."""
        (rows, depth), (right_rows, columns) = left.shape, right.shape
        strides = left.stride(), right.stride()
        usable = self.own_matmul and depth == right_rows and rows * depth * columns > 0
        usable = usable and 1 in strides[0] and 1 in strides[1]
        for given in (addend, out):
            if usable and given is not None:
                usable = given.shape == (rows, columns) and given.is_contiguous()
        if not usable:
            if addend is None:
                return torch.mm(left, right, out=out)
            return torch.addmm(addend, left, right, out=out)
        out = left.new_empty((rows, columns)) if out is None else out
        # Not through `_call`, whose overhead shows in a small model's many short products.
        self.library.matmul(
            *(torch.get_num_threads(), rows, columns, depth),
            *(left.data_ptr(), *strides[0], right.data_ptr(), *strides[1]),
            *(None if addend is None else addend.data_ptr(), out.data_ptr()),
        )
        return out

    def norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, width = torch.empty_like(x), len(weight)
        self._call("norm", x.numel() // width, width, epsilon, x, weight, output)
        return output

    def norm_backward(
        self,
        gradient: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None,
        trained: bool,
    ) -> Tensor | None:
        """Leaves the input's gradient plus `residual` in `gradient`, and returns the weight's."""
        width = len(weight)
        parts = x.new_zeros(torch.get_num_threads(), width) if trained else None
        rows = x.numel() // width
        self._call("norm_backward", rows, width, epsilon, x, weight, residual, gradient, parts)
        return None if parts is None else parts.sum(0)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        output = torch.empty_like(gate)
        self._call("swiglu", gate.numel(), gate, up, output)
        return output

    def swiglu_backward(self, gradient: Tensor, gate: Tensor, up: Tensor) -> None:
        """In place, `gate` and `up` become their gradients, and `gradient` becomes the output."""
        self._call("swiglu_backward", gate.numel(), gate, up, gradient)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, positions: Positions, scale: float
    ) -> Attention:
        tokens, heads, _ = queries.shape
        outputs, log_sums = torch.empty_like(queries), queries.new_empty((heads, tokens))
        attention = Attention(queries, keys, values, *positions, outputs, log_sums)
        if not _has_fake_tensor(attention):
            self._call("attend", _struct(attention, scale))
        return attention

    def attend_backward(self, gradient: Tensor, attention: Attention, scale: float) -> list[Tensor]:
        """The gradients of the queries, the keys and the values."""
        results = [torch.empty_like(attention.queries) for _ in range(3)]
        if not _has_fake_tensor(attention):
            self._call("attend_backward", _struct(attention, scale), gradient, *results)
        if attention.keys.shape != attention.queries.shape:
            tokens, key_heads, width = attention.keys.shape
            # Grouped-query attention: sum over the query heads that share a key head.
            results[1:] = [grad.view(tokens, key_heads, -1, width).sum(2) for grad in results[1:]]
        return results

    def earliest(self, mask: Tensor) -> Tensor | None:
        """The first token that each token attends to, from a boolean [rows, 1, length, length].

        None unless every token attends to an unbroken range that ends with itself.
        """
        rows, length = len(mask), mask.shape[-1]
        earliest = mask.new_empty(rows * length, dtype=torch.int32)
        irregular = self._call("read_mask", rows, length, mask.contiguous(), earliest)
        return None if irregular else earliest

    def _call(self, entry: str, *arguments: Any) -> int:
        if _has_fake_tensor(arguments):
            return 0
        converted = map(_converted, (torch.get_num_threads(), *arguments))
        return getattr(self.library, entry)(*converted)


def _has_fake_tensor(values: tuple[Any, ...]) -> bool:
    """`isotrain plan` runs on fake tensors, which have no data, so there is nothing to compute."""
    return FakeTensor in map(type, values)


def _converted(value: Any) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(_address(value))
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_double(value) if isinstance(value, float) else value


def _address(tensor: Tensor) -> int:
    if not tensor.is_contiguous():
        raise ValueError(f"a kernel was given a tensor with strides {tensor.stride()}")
    return tensor.data_ptr()


def _struct(attention: Attention, scale: float) -> Any:
    tokens, heads, width = attention.queries.shape
    sizes = (tokens, heads, attention.keys.shape[1], width, len(attention.cos))
    return ctypes.byref(_AttentionStruct(sizes, scale, tuple(map(_address, attention))))
