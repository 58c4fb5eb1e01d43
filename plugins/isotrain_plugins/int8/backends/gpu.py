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


class Bitsandbytes(Backend):
    """Uses only bitsandbytes' integer product, since its scaling is in fp16 and can overflow."""

    name = "bitsandbytes"

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            _require_capability(device, (7, 5))
        import_module("bitsandbytes")  # registers its operators

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        # cuBLASLt reads both operands along the depth. plugins.int8.transposed_copy spares this.
        along_depth = weights.T.contiguous() if transposed else weights
        return torch.ops.bitsandbytes.int8_linear_matmul(inputs, along_depth)


class Triton(Backend):
    """One kernel quantises; another multiplies, and applies scales, bias and outliers.

    The backward pass reads the weights in place, with no transposed copy.
    """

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

    def scales(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        scales = x.new_empty(len(x), dtype=torch.float32)
        self._quantise(x, factors, None, scales, given=False)
        return scales

    def quantise(
        self, x: Tensor, factors: Tensor | None = None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        quantised = x.new_empty((len(x), padded(x.shape[1])), dtype=torch.int8)
        found = x.new_empty(len(x), dtype=torch.float32) if scales is None else scales
        self._quantise(x, factors, quantised, found, given=scales is not None)
        return quantised, found

    def _quantise(
        self, x: Tensor, factors: Tensor | None, into: Tensor | None, scales: Tensor, given: bool
    ) -> None:
        rows, inputs = x.shape
        # Without fused multiply-adds, it rounds exactly as the other back ends do.
        self.kernels.quantise[(rows,)](
            x, factors, into, scales, inputs, padded(inputs), 1024, given, enable_fp_fusion=False
        )

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        product = Product(weights, weights.shape[1 if transposed else 0], transposed)
        output = inputs.new_empty((len(inputs), product.outputs), dtype=torch.int32)
        return self._launch(inputs, product, output, None, None)

    def multiply(self, x: Tensor, product: Product) -> Tensor:
        inputs, scales = self.quantise(x, product.input_factors, product.row_scales)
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
            product.weights,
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
            TRANSPOSED=product.transposed,
            enable_fp_fusion=False,
            **tile,
        )
        return output
