"""Draws a mask and applies it in one pass over the values. Importing this needs Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from isotrain.model.dropout.masks import Words, threshold

_BLOCK = 1024


@triton.jit(do_not_specialize=["lowest_kept"])
def drop(
    values: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: int,
    lowest_kept: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes one block of one row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = column < width, row * width + column
    kept = tl.load(rows + row) * tl.load(columns + column, inside) >= lowest_kept
    result = tl.load(values + at, inside).to(tl.float32) * kept.to(tl.float32) * scale
    tl.store(output + at, result.to(output.dtype.element_ty), inside)


class FusedDropout(torch.autograd.Function):
    """Keeps no mask, since the backward pass draws the same one again."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, words: Words, rate: float) -> Tensor:
        ctx.words, ctx.rate = words, rate
        return _dropped(values, words, rate)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _dropped(gradient, ctx.words, ctx.rate), None, None


def _dropped(values: Tensor, words: Words, rate: float) -> Tensor:
    values, rows, width = values.contiguous(), words.rows.contiguous(), len(words.columns)
    output, grid = torch.empty_like(values), (rows.numel(), triton.cdiv(width, _BLOCK))
    drop[grid](values, output, rows, words.columns, width, threshold(rate), 1 / (1 - rate), _BLOCK)
    return output
