"""Back ends on a GPU's int8 TensorCores."""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from isotrain_plugins.int8.backends.base import Backend, Product, Unavailable, padded

# (most rows, tile): a short batch gets narrow tiles, so that there are enough to fill the GPU.
TILES = (
    (32, {"ROWS": 16, "OUTPUTS": 32, "DEPTH": 256, "num_warps": 2, "num_stages": 4}),
    (256, {"ROWS": 64, "OUTPUTS": 64, "DEPTH": 128, "num_warps": 4, "num_stages": 4}),
    (float("inf"), {"ROWS": 128, "OUTPUTS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 4}),
)


def _require_capability(device: torch.device, least: tuple[int, int]) -> None:
    found = torch.cuda.get_device_capability(device)
    if found < least:
        raise Unavailable(
            f"it needs compute capability {least[0]}.{least[1]}, "
            f"and this GPU has {found[0]}.{found[1]}"
        )


def _depth_last(weights: Tensor, transposed: bool) -> Tensor:
    """int8 TensorCores read both operands along the depth. The copy lives for one product."""
    return weights.T.contiguous() if transposed else weights


class Bitsandbytes(Backend):
    """Its integer product alone: its own scaling goes through fp16, which overflows."""

    name = "bitsandbytes"

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            _require_capability(device, (7, 5))
        import_module("bitsandbytes")  # registers its operators

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        return torch.ops.bitsandbytes.int8_linear_matmul(inputs, _depth_last(weights, transposed))


class Triton(Backend):
    """One kernel quantises; another multiplies, and applies scales, bias and outliers."""

    name = "triton"

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            _require_capability(device, (8, 0))
        elif os.environ.get("TRITON_INTERPRET") != "1":
            raise Unavailable("it needs a GPU")
        try:
            self.kernels: Any = import_module(f"{__package__}.triton_kernels")
        except ImportError as error:
            raise Unavailable("Triton is missing; run pip install triton") from error

    def quantise(self, x: Tensor, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows, inputs = x.shape
        quantised = x.new_empty((rows, padded(inputs)), dtype=torch.int8)
        scales = x.new_empty(rows, dtype=torch.float32)
        # Without fused multiply-adds, it rounds exactly as the other back ends do.
        self.kernels.quantise[(rows,)](
            x, factors, quantised, scales, inputs, padded(inputs), 1024, enable_fp_fusion=False
        )
        return quantised, scales

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        product = Product(weights, weights.shape[transposed], transposed)
        output = inputs.new_empty((len(inputs), product.outputs), dtype=torch.int32)
        return self._launch(inputs, product, output, None, None)

    def multiply(self, x: Tensor, product: Product) -> Tensor:
        inputs, scales = self.quantise(x, product.input_factors)
        outliers = None if product.columns is None else x.index_select(1, product.columns)
        output = x.new_empty((len(x), product.outputs))
        return self._launch(inputs, product, output, scales, outliers)

    def _launch(
        self,
        inputs: Tensor,
        product: Product,
        output: Tensor,
        scales: Tensor | None,
        outliers: Tensor | None,
    ) -> Tensor:
        rows, outputs = output.shape
        tile = next(tile for most, tile in TILES if rows <= most)
        programs = -(-rows // tile["ROWS"]) * -(-outputs // tile["OUTPUTS"])
        self.kernels.multiply[(programs,)](
            inputs,
            _depth_last(product.weights, product.transposed),
            output,
            scales,
            product.output_scales,
            product.bias,
            outliers,
            product.kept,
            rows,
            outputs,
            padded(outputs),
            inputs.shape[1],
            0 if outliers is None else outliers.shape[1],
            enable_fp_fusion=False,
            **tile,
        )
        return output
