"""Back ends on a processor's int8 instructions."""

import torch
from torch import Tensor

from isotrain_plugins.int8.backends import native
from isotrain_plugins.int8.backends.base import Backend, Product, Unavailable, padded

FEW_ROWS = 3  # as in kernels/entries.cpp


def has_vnni() -> bool:
    """Whether `torch._int_mm` runs on oneDNN. Elsewhere it is exact too, but a scalar loop."""
    mkldnn = torch.backends.mkldnn
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_vnni") and mkldnn.is_available() and mkldnn.enabled)


def _require_cpu(device: torch.device) -> None:
    if device.type != "cpu":
        raise Unavailable("it runs on a CPU, and this run is on a GPU")


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _call(x: Tensor, product: Product, output: Tensor) -> native.Call:
    return native.Call(
        *x.shape,
        product.outputs,
        native.DTYPES[x.dtype],
        torch.get_num_threads(),
        x.data_ptr(),
        _address(product.input_factors),
        output.data_ptr(),
        product.weights.data_ptr(),
        product.transposed,
        _address(product.output_scales),
        _address(product.bias),
        0 if product.columns is None else product.columns.numel(),
        _address(product.columns),
        _address(product.kept),
    )


class Avx2(Backend):
    """Our own kernel, which quantises, multiplies and scales in one call."""

    name = "avx2"

    def __init__(self, device: torch.device) -> None:
        _require_cpu(device)
        self.kernels = native.library()

    def quantise(
        self, x: Tensor, factors: Tensor | None = None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if scales is not None:
            return super().quantise(x, factors, scales)
        rows, inputs = x.shape
        quantised = x.new_empty((rows, padded(inputs)), dtype=torch.int8)
        scales = x.new_empty(rows, dtype=torch.float32)
        call = native.Call(rows, inputs, 0, native.DTYPES[x.dtype], torch.get_num_threads())
        call.input, call.input_factors = x.data_ptr(), _address(factors)
        call.quantised, call.row_scales = quantised.data_ptr(), scales.data_ptr()
        self.kernels.quantise(call)
        return quantised, scales

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        outputs = weights.shape[1 if transposed else 0]
        sums = inputs.new_empty((len(inputs), outputs), dtype=torch.int32)
        call = native.Call(*inputs.shape, outputs, 0, torch.get_num_threads())
        call.weights, call.transposed = weights.data_ptr(), transposed
        call.quantised, call.sums = inputs.data_ptr(), sums.data_ptr()
        self.kernels.multiply(call)
        return sums

    def multiply(self, x: Tensor, product: Product) -> Tensor:
        if product.row_scales is not None:  # The fused kernel would compute its own scales.
            return super().multiply(x, product)
        output = x.new_empty((x.shape[0], product.outputs))
        self.kernels.multiply(_call(x, product, output))
        return output


class IntMm(Backend):
    """`torch._int_mm` between unfused PyTorch operations: VNNI without a compiler."""

    name = "int_mm"

    def __init__(self, device: torch.device) -> None:
        _require_cpu(device)

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        return torch._int_mm(inputs, weights if transposed else weights.T)


class Vnni(Avx2):
    """`torch._int_mm` between our fused quantise and dequantise; our own kernel for decoding."""

    name = "vnni"

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        if len(inputs) <= FEW_ROWS and not transposed:
            return super().sums(inputs, weights, transposed)
        return torch._int_mm(inputs, weights if transposed else weights.T)

    def multiply(self, x: Tensor, product: Product) -> Tensor:
        if x.shape[0] <= FEW_ROWS and not product.transposed:
            return super().multiply(x, product)
        inputs, scales = self.quantise(x, product.input_factors, product.row_scales)
        sums = self.sums(inputs, product.weights, product.transposed).contiguous()
        output = x.new_empty((x.shape[0], product.outputs))
        call = _call(x, product, output)
        call.row_scales, call.sums = scales.data_ptr(), sums.data_ptr()
        self.kernels.dequantise(call)
        return output
