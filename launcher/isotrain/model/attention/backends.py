"""Which kernel the `varlen` route runs in this process."""

import torch.nn.attention as attention
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

FLASH, CUDNN = "flash", "cudnn"
# cuDNN builds a plan for each new length, which pays off only from this many tokens on.
LONG = 2048

_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_active = FLASH


def names() -> list[str]:
    """torch lists FA3 and FA4 even where their packages are missing."""
    return [FLASH, CUDNN, *attention.list_flash_attention_impls()]


def active() -> str:
    return _active


def activate(name: str) -> None:
    """Raises if the kernel's package is missing, and torch's own flash kernel is then active."""
    global _active
    if _active not in (FLASH, CUDNN):
        attention.restore_flash_attention_impl()
    _active = FLASH
    if name not in (FLASH, CUDNN):
        attention.activate_flash_attention_impl(name)
    _active = name


def with_cudnn(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention within one example. Tensors are [positions, heads, width].

    The example is padded to one of eight lengths per power of two, so that plans are reused.
    No real position sees the padding.
    """
    length, inputs = len(query), [query, key, value]
    if padding := -length % (1 << max(0, length.bit_length() - 4)):
        inputs = [F.pad(tensor, (0, 0, 0, 0, 0, padding)) for tensor in inputs]
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs)
    with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
        output = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
    return output.squeeze(0).transpose(0, 1)[:length]
