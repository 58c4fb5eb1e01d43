"""Triton kernels that multiply for all the experts in one launch. Importing this needs Triton.

Rows are sorted by expert, and `ends` says where each expert's rows end.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 64  # in a tile


@triton.jit(do_not_specialize=["experts"])
def multiply(
    rows: tl.tensor,
    ends: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    experts: int,
    outputs: int,
    inputs: int,
    expert_stride: int,
    output_stride: int,
    input_stride: int,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Each program takes one tile of one expert's rows, and works out which from `ends`."""
    numbers = tl.arange(0, EXPERTS)
    stops = tl.load(ends + numbers, numbers < experts, 0)
    starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < experts), 0)
    tiles = tl.cdiv(stops - starts, ROWS)
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)  # counted within each expert
    is_own = (tile >= 0) & (tile < tiles)
    stop = tl.sum(tl.where(is_own, stops, 0), 0)
    if stop == 0:  # The grid allows for the most tiles that any routing can need.
        return
    expert = tl.sum(tl.where(is_own, numbers, 0), 0).to(tl.int64)
    first = tl.sum(tl.where(is_own, starts + tile * ROWS, 0), 0).to(tl.int64)
    m = (first + tl.arange(0, ROWS))[:, None]
    n = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    weight += expert * expert_stride + n * output_stride
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, inputs, INPUTS):
        k = start + tl.arange(0, INPUTS)
        left = tl.load(rows + m * inputs + k[None, :], (m < stop) & (k[None, :] < inputs), 0.0)
        inside = (n < outputs) & (k[:, None] < inputs)
        right = tl.load(weight + k[:, None] * input_stride, inside, 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(output + m * outputs + n, sums.to(output.dtype.element_ty), (m < stop) & (n < outputs))


@triton.jit
def weight_gradient(
    gradient: tl.tensor,
    rows: tl.tensor,
    ends: tl.tensor,
    output: tl.tensor,
    outputs: int,
    inputs: int,
    expert_stride: int,
    output_stride: int,
    input_stride: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Each program adds up one tile of one expert's matrix, over all that expert's rows."""
    expert = tl.program_id(2)
    first, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    n = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    k = (tl.program_id(1) * INPUTS + tl.arange(0, INPUTS))[None, :]
    sums = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    for start in range(first, stop, ROWS):
        m = (start + tl.arange(0, ROWS)).to(tl.int64)
        across, down = m[None, :], m[:, None]
        left = tl.load(gradient + across * outputs + n, (across < stop) & (n < outputs), 0.0)
        right = tl.load(rows + down * inputs + k, (down < stop) & (k < inputs), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    output += expert.to(tl.int64) * expert_stride + n * output_stride + k * input_stride
    tl.store(output, sums.to(output.dtype.element_ty), (n < outputs) & (k < inputs))


class GroupedProduct(torch.autograd.Function):
    """The weight's dimensions are expert, output and input, with any strides."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, ends, weight)
        return _product(rows, ends, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (rows, ends, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        grad_rows = _product(gradient, ends, weight.mT) if ctx.needs_input_grad[0] else None
        if rows is None:
            return grad_rows, None, None
        result, (experts, outputs, inputs) = torch.empty_like(weight), weight.shape
        tile = tile_of(weight)
        grid = triton.cdiv(outputs, tile["OUTPUTS"]), triton.cdiv(inputs, tile["INPUTS"]), experts
        sizes = outputs, inputs, *result.stride()
        weight_gradient[grid](gradient, rows.contiguous(), ends, result, *sizes, **tile)
        return grad_rows, None, result


def _product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    (experts, outputs, _), tile = weight.shape, tile_of(weight)
    output = rows.new_empty(len(rows), outputs)
    grid = len(rows) // _ROWS + experts, triton.cdiv(outputs, tile["OUTPUTS"])
    sizes = *weight.shape, *weight.stride(), triton.next_power_of_2(experts)
    multiply[grid](rows.contiguous(), ends, weight, output, *sizes, **tile)
    return output


def tile_of(weight: Tensor) -> dict[str, int]:
    """An adapter's narrow side gets a narrow tile. Tiles fit a consumer GPU's shared memory."""
    outputs, inputs = (max(16, triton.next_power_of_2(size)) for size in weight.shape[1:])
    widest = 256 // weight.itemsize
    return {"ROWS": _ROWS, "OUTPUTS": min(outputs, widest), "INPUTS": min(inputs, 64)}
