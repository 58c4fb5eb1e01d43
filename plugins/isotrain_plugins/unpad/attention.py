"""Runs sdpa on each example of a packed row alone, and so skips the masked part of the square."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_BLOCKS = "isotrain_blocks"


def attend_by_example() -> Callable[[], None]:
    """Replace this process's sdpa. Returns what puts it back."""
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_attend, stock)
    return partial(ALL_ATTENTION_FUNCTIONS.__setitem__, "sdpa", stock)


def blocks_of(mask: Tensor) -> list[tuple[int, Tensor | None]]:
    """The sizes of a square mask's independent blocks, each with its mask unless plainly causal.

    The model's own mask is the source, so sliding windows and the like stay as it made them.
    """
    square, positions = mask[0, 0], torch.arange(mask.shape[-1], device=mask.device)
    if square.triu(1).any():
        return [(len(square), mask)]
    earliest = square.view(torch.uint8).argmax(1)
    earliest_from_here_on = earliest.flip(0).cummin(0).values.flip(0)
    starts = positions[earliest_from_here_on == positions].tolist()
    blocks: list[tuple[int, Tensor | None]] = []
    for start, stop in zip(starts, [*starts[1:], len(square)], strict=True):
        size, block = stop - start, mask[..., start:stop, start:stop]
        blocks.append((size, None if block.sum() == size * (size + 1) // 2 else block))
    return blocks


def _attend(
    stock: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    mask, length = attention_mask, query.shape[2]
    one_square = (
        mask is not None and mask.dtype == torch.bool and mask.shape == (1, 1, length, length)
    )
    if mask is None or not one_square or args or kwargs.get("position_bias") is not None:
        return stock(module, query, key, value, mask, *args, **kwargs)
    if _BLOCKS not in vars(mask):  # every layer gets the same mask
        # Of a view, since blocks that held the mask itself would keep it alive in a cycle.
        vars(mask)[_BLOCKS] = blocks_of(mask.detach())
    sizes, masks = zip(*vars(mask)[_BLOCKS], strict=True)
    parts = zip(
        query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), masks, strict=True
    )
    outputs = [stock(module, *part, **kwargs | {"is_causal": True})[0] for part in parts]
    return torch.cat(outputs, 1), None
