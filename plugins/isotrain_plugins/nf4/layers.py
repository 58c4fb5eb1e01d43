"""The 4-bit layer, and which layers become one."""

from fnmatch import fnmatchcase
from typing import Any

import bitsandbytes
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain import Run

BLOCK = 64  # weights per scale


class Nf4Linear(nn.Module):
    """bitsandbytes' product without its `Linear4bit`, which cannot train after it evaluates."""

    weight: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        # Two weights share a byte. With an odd width, bitsandbytes compiles a fallback per shape.
        self.padding = self.in_features % 2
        packed, scales = self._quantised(nn.functional.pad(weight, (0, self.padding)))
        # As integers, so that casting the model leaves them alone; as int8, because T5 casts its
        # activations to any other dtype that a weight has.
        self.register_buffer("weight", packed.view(torch.int8), persistent=False)
        self.register_buffer("scales", scales.view(torch.int32), persistent=False)
        self.bias = bias

    def _quantised(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """On the CPU, where they wait until a pipeline stage has dropped the others' layers."""
        packed, state = bitsandbytes.functional.quantize_4bit(
            weight.contiguous(), blocksize=BLOCK, quant_type="nf4"
        )
        return packed.cpu(), state.absmax.cpu()

    def forward(self, x: Tensor) -> Tensor:
        state = bitsandbytes.functional.QuantState(
            absmax=self.scales.view(torch.float32),
            shape=torch.Size((self.out_features, self.in_features + self.padding)),
            blocksize=BLOCK,
            quant_type="nf4",
            dtype=x.dtype,
        )
        # Its bias gradient sums over one dimension only.
        rows = x.reshape(-1, self.in_features)
        if self.padding:
            rows = nn.functional.pad(rows, (0, self.padding))
        output = bitsandbytes.matmul_4bit(
            rows, self.weight.view(torch.uint8), state, bias=self.bias
        )
        return output.view(*x.shape[:-1], self.out_features)


class _PlannedLinear(Nf4Linear):
    """For `isotrain plan`: it takes the same memory, and computes nothing."""

    def _quantised(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        packed = torch.empty(-(-weight.numel() // 2), dtype=torch.uint8, device="meta")
        return packed, packed.new_empty(-(-weight.numel() // BLOCK), dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        output = _PlannedProduct.apply(x, self.out_features)
        return output if self.bias is None else output + self.bias


class _PlannedProduct(torch.autograd.Function):
    """Each direction dequantises the weight for a moment, and nothing is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, outputs: int) -> Tensor:
        ctx.inputs = x.shape[-1]
        return x @ x.new_empty((ctx.inputs, outputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ gradient.new_empty((gradient.shape[-1], ctx.inputs)), None


def _linear_layers(model: Any) -> dict[str, Any]:
    """The model's own: a layer that a plugin added has values already."""
    output = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).forward in (nn.Linear.forward, Conv1D.forward)
        and module.weight.is_meta
        and ".lora_" not in name  # in a plan, adapters have no values either
        and module is not output
    }


def _matches(name: str, patterns: list[str]) -> bool:
    name = name.removesuffix(".base_layer")
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"*.{p}") for p in patterns)


def mistakes(model: nn.Module, skip: list[str]) -> list[str]:
    names = list(_linear_layers(model))
    if all(_matches(name, skip) for name in names):
        return ["plugins.nf4 has no linear layer to convert. Shorten plugins.nf4.skip."]
    return [
        f"plugins.nf4.skip: {pattern!r} matches no linear layer. One is named {names[0]}."
        for pattern in skip
        if not any(_matches(name, [pattern]) for name in names)
    ]


def convert(model: nn.Module, run: Run) -> dict[str, int]:
    """Quantise one layer at a time, and return the figures for the summary."""
    converted = float_bytes = held = 0
    for name, layer in _linear_layers(model).items():
        if _matches(name, run.config.plugins.nf4.skip):
            continue
        planning = run.purpose == "plan"
        weight = layer.weight if planning else run.initial_value(layer.weight).to(run.device)
        kind = _PlannedLinear if planning else Nf4Linear
        new = kind(weight.T if isinstance(layer, Conv1D) else weight, layer.bias)
        model.set_submodule(name, new)
        converted += 1
        float_bytes += weight.numel() * run.dtype.itemsize
        held += new.weight.nbytes + new.scales.nbytes
    return {
        "converted": converted,
        "float_bytes": float_bytes,
        "bytes": held,
        "bytes_saved": float_bytes - held,
    }
