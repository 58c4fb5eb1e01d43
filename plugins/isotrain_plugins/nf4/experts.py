"""A mixture's stacked experts in 4 bits."""

from collections.abc import Callable
from functools import partial

import bitsandbytes
import torch
from torch import Tensor, nn

from isotrain import expert_product, needed_experts
from isotrain_plugins.nf4.layers import BLOCK, held_bytes

_AT_ONCE = 2**30  # weights, since bitsandbytes counts them in 32 bits


class Nf4Experts(nn.Module):
    """Without `read` it is for a plan: it takes the same memory, and decodes nothing."""

    codes: Tensor
    scales: Tensor

    def __init__(self, shape: torch.Size, read: Callable[[], Tensor] | None) -> None:
        super().__init__()
        self.shape, self._read = shape, read
        self.take_experts(0, shape[0])

    def take_experts(self, start: int, stop: int) -> None:
        self._local_experts = slice(start, stop)
        self.shape = torch.Size([stop - start, *self.shape[1:]])
        if self._read is None:
            held = torch.empty(held_bytes(1, self.shape.numel()), dtype=torch.int8, device="meta")
            self.register_buffer("codes", held, persistent=False)

    def load(self) -> None:
        if self._read is None or "codes" in self._buffers:
            return
        quantise = partial(bitsandbytes.functional.quantize_4bit, blocksize=BLOCK, quant_type="nf4")
        pieces = self._read()[self._local_experts].flatten().split(_AT_ONCE)
        codes, states = zip(*map(quantise, pieces), strict=True)
        scales = torch.cat([state.absmax for state in states])
        # As integers, so that casting the model leaves them alone.
        self.register_buffer("scales", scales.view(torch.int32), persistent=False)
        self.register_buffer("codes", torch.cat(codes), persistent=False)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        self.load()
        needed: Tensor | slice = slice(None)
        if self._read and self.shape[1:].numel() % BLOCK == 0:  # No block spans two experts.
            needed, ends = needed_experts(rows, ends)
        return expert_product(rows, ends, partial(self._decoded, needed, rows.new_empty(0)))

    def _decoded(self, needed: Tensor | slice, like: Tensor) -> Tensor:
        if self._read is None:
            return like.new_empty(self.shape)
        held = self.codes, self.scales.view(torch.float32)
        if isinstance(needed, Tensor):
            codes, scales = (tensor.view(self.shape[0], -1)[needed] for tensor in held)
            held = codes.view(-1, 1), scales.flatten()
        parts = []
        pieces = held[0].split(_AT_ONCE // 2), held[1].split(_AT_ONCE // BLOCK)
        for codes, absmax in zip(*pieces, strict=True):
            shape = torch.Size([1, 2 * len(codes)])
            state = bitsandbytes.functional.QuantState(
                absmax, shape, None, BLOCK, "nf4", like.dtype
            )
            parts.append(bitsandbytes.functional.dequantize_4bit(codes, state).flatten())
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1, *self.shape[1:])
