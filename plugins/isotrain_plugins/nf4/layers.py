"""The 4-bit layer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import bitsandbytes
import torch
from torch import Tensor, nn

from isotrain import Check, LayerShare, check_kernel, has_room_for_8b, random_inputs

BLOCK = 64  # weights per scale
_ROUNDING = 0.12  # of a result's norm


def held_bytes(outputs: int, inputs: int) -> int:
    weights = outputs * (inputs + inputs % 2)
    return weights // 2 + 4 * math.ceil(weights / BLOCK)


class Nf4Linear(nn.Module):
    """bitsandbytes' product without its `Linear4bit`, which cannot train after it evaluates.

    The weights are read on first use, after tensor parallelism has chosen this rank's shard.
    """

    weight: Tensor
    scales: Tensor

    def __init__(
        self, shape: Sequence[int], read: Callable[[], Tensor], bias: nn.Parameter | None
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.bias, self._read = bias, read
        self.share: LayerShare | None = None
        # Two weights share a byte. With an odd width, bitsandbytes compiles a fallback per shape.
        self._width = self.in_features + self.in_features % 2
        self._shard = {"outputs": range(self.out_features), "inputs": range(self.in_features)}
        self._held = {"outputs": range(self.out_features), "inputs": range(self._width)}

    def take_share(self, share: LayerShare) -> None:
        """Widen the shard to whole blocks, so that its codes are those of the unsplit layer."""
        if share.of == "outputs":
            step = BLOCK // math.gcd(BLOCK, self._width)
        else:
            step = self._width if self._width % BLOCK else BLOCK
        start, stop = share.start - share.start % step, share.stop + -share.stop % step
        self.share, self._shard[share.of] = share, range(share.start, share.stop)
        self._held[share.of] = self._held[share.of][start:stop]

    def load(self) -> None:
        if "scales" in self._buffers:
            return
        outputs, inputs = self._held.values()
        whole = nn.functional.pad(self._read(), (0, self._width - self.in_features))
        held = whole[outputs.start : outputs.stop, inputs.start : inputs.stop].contiguous()
        packed, state = bitsandbytes.functional.quantize_4bit(
            held, blocksize=BLOCK, quant_type="nf4"
        )
        # As integers, so that casting the model leaves them alone; as int8, because T5 casts its
        # activations to any other dtype that a weight has.
        self.register_buffer("scales", state.absmax.view(torch.int32), persistent=False)
        self.register_buffer("weight", packed.view(torch.int8), persistent=False)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            self.load()
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        (outputs, inputs), shard = self._held.values(), self._shard
        # bitsandbytes' bias gradient sums over one dimension only.
        rows = x.reshape(-1, x.shape[-1])
        if inputs != shard["inputs"]:
            around = shard["inputs"].start - inputs.start, inputs.stop - shard["inputs"].stop
            rows = nn.functional.pad(rows, around)
        bias = self.share.bias(self.bias) if self.share else self.bias
        if outputs == shard["outputs"]:
            output = self._product(rows, bias)
        else:
            first = shard["outputs"].start - outputs.start
            output = self._product(rows, None).narrow(1, first, len(shard["outputs"]))
            output = output.contiguous() if bias is None else output + bias
        return output.view(*x.shape[:-1], output.shape[-1])

    def _product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        codes = self.weight.view(torch.uint8)
        state = bitsandbytes.functional.QuantState(
            absmax=self.scales.view(torch.float32),
            shape=torch.Size(map(len, self._held.values())),
            blocksize=BLOCK,
            quant_type="nf4",
            dtype=rows.dtype,
        )
        if rows.is_cpu and state.shape[1] % BLOCK:
            output = _FlatProduct.apply(rows, codes, state)
            return output if bias is None else output + bias
        return bitsandbytes.matmul_4bit(rows, codes, state, bias=bias)


class _FlatProduct(torch.autograd.Function):
    """Dequantises the weight as one row.

    Where a block spans two rows, bitsandbytes' AVX-512 kernel may give it the wrong scale.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, state: Any) -> Tensor:
        shape, state.shape = state.shape, torch.Size([1, state.shape.numel()])
        ctx.weight = lambda: bitsandbytes.functional.dequantize_4bit(codes, state).view(shape)
        return x @ ctx.weight().T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.weight(), None, None


class PlannedLinear(Nf4Linear):
    """For `isotrain plan`: it takes the same memory, and computes nothing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hold()

    def take_share(self, share: LayerShare) -> None:
        super().take_share(share)
        self._hold()

    def load(self) -> None:
        """It has nothing to read."""

    def _hold(self) -> None:
        size = held_bytes(*map(len, self._held.values()))
        held = torch.empty(size, dtype=torch.int8, device="meta")
        self.register_buffer("weight", held, persistent=False)

    def _product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        output = _PlannedProduct.apply(rows, len(self._held["outputs"]))
        return output if bias is None else output + bias


class _PlannedProduct(torch.autograd.Function):
    """Each direction dequantises the weight for a moment, and nothing is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, outputs: int) -> Tensor:
        ctx.inputs = x.shape[-1]
        return x @ x.new_empty((ctx.inputs, outputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ gradient.new_empty((gradient.shape[-1], ctx.inputs)), None


def check_product(device: torch.device) -> Check:
    tokens, width = (4096, 4096) if has_room_for_8b(device) else (256, 1024)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    x, drawn = random_inputs([(tokens, width), (width, width)], device, dtype)
    weight = drawn.detach() / width**0.5
    layer = Nf4Linear(weight.shape, weight.float, None)
    fast, plain = lambda x, _: layer(x), nn.functional.linear
    return check_kernel("nf4", fast, plain, [x, weight], limit=_ROUNDING, timed=True)
