"""Runs a model on fake tensors, which have sizes and no values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from isotrain.training.cross_entropy import _CHUNK_LOGITS

aten = torch.ops.aten

_MOST_REAL_INTEGERS = 2**21
_MOST_REAL_FLOATS = 2**12
# What a model learns when it asks about values that a fake tensor lacks.
_ANSWERS = {
    aten._local_scalar_dense.default: 0,
    aten.equal.default: True,
    aten.allclose.default: True,
}


class Fakes:
    """Keeps ids, labels and positions real, since models choose their masks by those values."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def like(self, tensor: Tensor) -> Tensor:
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return FakeTensor(self._mode, meta, torch.device("cpu"))

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs))):
            if operator in _ANSWERS:
                return _ANSWERS[operator]
            with self._mode:
                return operator(*args, **kwargs)
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if operator.is_view or operator._schema.is_mutable or needs_values & set(operator.tags):
            return operator(*args, **kwargs)
        with self._mode:
            result = operator(*args, **kwargs)
        small = all(_is_small(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return operator(*args, **kwargs) if small else result


def _is_small(tensor: Tensor) -> bool:
    most = _MOST_REAL_FLOATS if tensor.is_floating_point() else _MOST_REAL_INTEGERS
    return tensor.numel() <= most


@contextmanager
def cuda_kernels() -> Iterator[None]:
    """Make attention, dropout and the loss on fake tensors save what they save on a GPU.

    The CPU keeps all the scores when attention has dropout, and keeps dropout masks as floats.
    """
    unfused = F.scaled_dot_product_attention

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        inputs, mask = (query, key, value), attn_mask
        if mask is None and query.dtype != torch.float32:
            return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal)[0]
        if key.shape[1] != query.shape[1]:  # only flash attention shares keys between heads
            with sdpa_kernel(SDPBackend.MATH):
                return unfused(*inputs, mask, dropout_p, is_causal, **options)
        if mask is not None:
            bias = mask.to(query.dtype)  # a boolean mask becomes floats, in every layer
            mask = bias.expand(*query.shape[:3], key.shape[2])
        fused = aten._scaled_dot_product_efficient_attention
        return fused(*inputs, mask, True, dropout_p, is_causal)[0]

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return aten.native_dropout(x, p, True)[0] if training and p > 0 else x

    with (
        mock.patch.multiple(F, scaled_dot_product_attention=attention, dropout=dropout),
        mock.patch.dict(_CHUNK_LOGITS, cpu=_CHUNK_LOGITS["cuda"]),
    ):
        yield
