"""Applies a keyed dropout mask, with the fastest kernel that works on the device."""

import functools

import torch
from torch import Tensor

from isotrain.model.dropout.masks import Masks, Share, Words, kept


def dropped(values: Tensor, words: Words, rate: float) -> Tensor:
    by_feature = words.columns.dim() == 1  # For attention scores, the columns differ by line.
    if values.is_cuda and by_feature and values.numel() and kernel_fault(values.device) is None:
        from isotrain.model.dropout.triton_kernel import FusedDropout

        return FusedDropout.apply(values, words, rate)
    return _with_mask(values, words, rate)


def _with_mask(values: Tensor, words: Words, rate: float) -> Tensor:
    """The operator is `values * mask * scale`, which a GPU does in one pass."""
    mask = kept(words, rate).view(values.shape)
    return torch.ops.aten.native_dropout_backward(values, mask, 1 / (1 - rate))


@functools.cache
def kernel_fault(device: torch.device) -> str | None:
    """Why the fused kernel cannot be used on this device. It must give the very same values."""
    values = torch.linspace(1, 2, 3 * 1100, device=device).view(1, 3, 1100)
    words = Masks([1 << 40], [[3]], 3, device).of_features(values.shape, 1 << 50, Share())
    assert words
    try:
        from isotrain.model.dropout.triton_kernel import FusedDropout

        same = FusedDropout.apply(values, words, 0.3).equal(_with_mask(values, words, 0.3))
    except Exception as error:  # Triton, its C compiler and the driver raise many types.
        return f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None if same else "its result is not the plain path's"
