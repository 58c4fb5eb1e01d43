"""Back ends that need no compiler and no int8 instructions."""

import math

import torch
from torch import Tensor

from isotrain_plugins.int8.backends.base import MOST_DEPTH, Backend, Product, pad

EXACT_DEPTH = 1024  # 1024 * 128 * 128 = 2**24, up to which fp32 holds every integer


class Plain(Backend):
    """The same integer sums as the fast back ends, from fp32 products short enough to be exact."""

    name = "plain"
    most_depth = math.inf

    def sums(self, inputs: Tensor, weights: Tensor, transposed: bool) -> Tensor:
        right = weights if transposed else weights.T
        dtype = torch.int32 if len(right) <= MOST_DEPTH else torch.int64
        total = inputs.new_zeros((len(inputs), right.shape[1]), dtype=dtype)
        with torch.autocast(inputs.device.type, enabled=False):
            for a, b in zip(inputs.split(EXACT_DEPTH, 1), right.split(EXACT_DEPTH), strict=True):
                total += (a.float() @ b.float()).to(dtype)
        return total


class Dequantised(Backend):
    """The last resort: int8 only stores the weights, and the product is in floating point."""

    name = "dequantised"
    most_depth = math.inf

    def multiply(self, x: Tensor, product: Product) -> Tensor:
        inputs = x.float() if product.input_factors is None else x * product.input_factors
        right = product.weights if product.transposed else product.weights.T
        with torch.autocast(x.device.type, enabled=False):
            scaled = pad(inputs) @ right.float()
        if product.output_scales is not None:
            scaled *= product.output_scales
        return self.finish(scaled, x, product)
