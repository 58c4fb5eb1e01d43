"""The interface of a back end. Its defaults are written in plain PyTorch, and define the result."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ALIGNMENT = 16
MOST_DEPTH = 131_056  # the largest padded inner dimension at which sums always fit an int32
SMALLEST_MAGNITUDE = 1e-30  # keeps the scale of an all-zero row invertible


class Unavailable(Exception):
    """Why a back end cannot be used here, and what to do about it."""


class Faulty(Unavailable):
    """A back end that has all that it needs, and still fails its self-test."""


class Product(NamedTuple):
    """One direction of a linear layer: everything but its input `x`.

    The result is `dequantise(quantise(x * input_factors) @ weights.T) * output_scales + bias +
    x[:, columns] @ kept`. Tensors are contiguous, floats are fp32, and the dimensions marked
    below are padded with zeros to a multiple of 16.
    """

    weights: Tensor  # int8 [outputs, inputs], both padded
    outputs: int
    transposed: bool = False  # whether `weights` is [inputs, outputs] instead
    input_factors: Tensor | None = None  # [inputs]
    output_scales: Tensor | None = None  # [outputs], padded
    bias: Tensor | None = None  # [outputs], padded
    columns: Tensor | None = None  # int64 [outliers]
    kept: Tensor | None = None  # [outliers, outputs], the latter padded
    row_scales: Tensor | None = None  # [rows]: given where `x` is only a part of each row


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pad(tensor: Tensor, dim: int = -1) -> Tensor:
    """Add zeros to one dimension, up to the next multiple of 16."""
    missing = -tensor.shape[dim] % ALIGNMENT
    if missing == 0:
        return tensor
    later = tensor.dim() - 1 - dim % tensor.dim()
    return functional.pad(tensor, (0, 0) * later + (0, missing))


class Backend:
    name: ClassVar[str]
    most_depth: ClassVar[float] = MOST_DEPTH

    def __init__(self, device: torch.device) -> None:
        """Raise `Unavailable` if it cannot run on this device."""

    def scales(self, x: Tensor, factors: Tensor | None = None) -> Tensor:
        """Each row's scale: not finite if the row is not."""
        x = x.float() if factors is None else x * factors
        return x.abs().amax(dim=1).clamp_min(SMALLEST_MAGNITUDE) * (1 / 127)

    def quantise(
        self, x: Tensor, factors: Tensor | None = None, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row as padded int8 in [-127, 127], and its scale."""
        x = x.float() if factors is None else x * factors
        scales = self.scales(x) if scales is None else scales
        return pad((x * scales.reciprocal()[:, None]).round_().to(torch.int8)), scales

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        """The exact integer product of padded int8 inputs and `Product.weights`."""
        raise NotImplementedError

    def multiply(self, x: Tensor, product: Product) -> Tensor:
        """Apply the product to contiguous rows, at least one. The result has their dtype."""
        inputs, row_scales = self.quantise(x, product.input_factors, product.row_scales)
        scales = row_scales[:, None]
        if product.output_scales is not None:
            scales = scales * product.output_scales
        return self.finish(
            self.sums(inputs, product.weights, product.transposed) * scales, x, product
        )

    def finish(self, scaled: Tensor, x: Tensor, product: Product) -> Tensor:
        """Add bias and outliers in fp32; only the final result must fit a narrower dtype."""
        if product.bias is not None:
            scaled += product.bias
        if product.columns is not None and product.kept is not None:
            scaled.addmm_(x[:, product.columns].float(), product.kept)
        return scaled[:, : product.outputs].to(x.dtype).contiguous()
