"""Runs a model on fake tensors, which have sizes and no values."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from isotrain.support.devices import traced_device

aten = torch.ops.aten

_CPU = torch.device("cpu")
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_MOST_REAL_INTEGERS = 2**21
_MOST_REAL_FLOATS = 2**12
# A model gets these answers when it asks about the values of a fake tensor.
_ANSWERS = {
    aten._local_scalar_dense.default: 0,
    aten.equal.default: True,
    aten.allclose.default: True,
}


class _Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Shape":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Fakes:
    """Keeps ids, labels and positions real, since models choose their masks by those values."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        # torch's own cache misses calls with a real tensor among the fakes, and is slow to hit.
        self._known: dict[Hashable, Callable[[Any, dict[str, Any]], Any]] = {}

    def like(self, tensor: Tensor) -> Tensor:
        return self._new(_Shape.of(tensor))

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator in _INDEXING:
            indices = [part for index in args[1] for part in _as_positions(index)]
            args = (args[0], indices, *args[2:])
        tensors: list[Tensor] = []
        key = (operator, _signature((args, *kwargs.items()), tensors))
        if known := self._known.get(key):
            return known(args, kwargs)
        all_real = not any(isinstance(tensor, FakeTensor) for tensor in tensors)
        if not all_real and operator in _ANSWERS:
            return _ANSWERS[operator]
        if not all_real and operator is aten._grouped_mm.default:
            return self._new(_grouped_product(*tensors[:3]))
        changes = operator._schema.is_mutable
        if all_real and (operator.is_view or changes or _NEEDS_VALUES & set(operator.tags)):
            return operator(*args, **kwargs)
        with self._mode:
            result = operator(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        # A result that is no larger than a real input, such as an image's pixels, stays real.
        given = max((tensor.numel() for tensor in tensors), default=0)
        if all_real and all(_is_small(output) or output.numel() <= given for output in results):
            self._known[key] = lambda args, kwargs: operator(*args, **kwargs)
            return operator(*args, **kwargs)
        if changes and result is args[0] and torch.Tag.inplace_view not in operator.tags:
            self._known[key] = lambda args, kwargs: args[0]
        elif not (changes or operator.is_view or _storages(results) & _storages(tensors)):
            shapes = tree_map_only(Tensor, _Shape.of, result)
            self._known[key] = lambda args, kwargs: self._new(shapes)
        return result

    def _new(self, shapes: Any) -> Any:
        if isinstance(shapes, _Shape):
            meta = torch.empty_strided(*shapes[:2], dtype=shapes.dtype, device="meta")
            return FakeTensor(self._mode, meta, _CPU)
        return type(shapes)(map(self._new, shapes)) if isinstance(shapes, list | tuple) else shapes


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """Turn a real boolean mask into indices, from which a fake result's size is known."""
    if index is None or index.dtype != torch.bool or isinstance(index, FakeTensor):
        return (index,)
    return index.nonzero(as_tuple=True)


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None = None) -> _Shape:
    """Work out the shape of the experts' product, which torch can infer only in bf16."""
    size = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        size.insert(0, len(left if offsets is None else offsets))
    return _Shape.of(torch.empty(size, dtype=left.dtype, device="meta"))


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """Return all that the size of an operator's result depends on, and collect the tensors."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return type(value), value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_signature(item, tensors) for item in value)
    return type(value), value


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors}


def _is_small(tensor: Tensor) -> bool:
    most = _MOST_REAL_FLOATS if tensor.is_floating_point() else _MOST_REAL_INTEGERS
    return tensor.numel() <= most


@contextmanager
def kernels_of(device: str) -> Iterator[None]:
    """Make attention, dropout and the loss on fake tensors save what they save on this device."""
    with torch.library._scoped_library("aten", "IMPL") as overrides:
        if device == "cuda":
            overrides.impl("scaled_dot_product_attention", _cuda_attention, "AutogradCPU")
            overrides.impl("dropout", _cuda_dropout, "AutogradCPU")
        token = traced_device.set(device)
        try:
            yield
        finally:
            traced_device.reset(token)


def _cuda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """The CPU's kernel would keep all the scores when attention has dropout."""
    inputs = (query, key, value)
    if mask is None and query.dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal)[0]
    if key.shape[1] != query.shape[1]:  # only flash attention shares keys between heads
        unfused = aten.scaled_dot_product_attention.default.decompose
        with sdpa_kernel(SDPBackend.MATH):
            return unfused(*inputs, mask, dropout_p, is_causal, **options)
    if mask is not None:
        bias = mask.to(query.dtype)  # a boolean mask becomes floats, in every layer
        mask = bias.expand(*query.shape[:3], key.shape[2])
    fused = aten._scaled_dot_product_efficient_attention
    return fused(*inputs, mask, True, dropout_p, is_causal)[0]


def _cuda_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """The CPU's kernel would keep the mask as floats."""
    return aten.native_dropout(x, p, True)[0] if training and p > 0 else x
