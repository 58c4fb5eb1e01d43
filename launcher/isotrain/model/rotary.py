"""Gives each example the rotary frequencies of its own length.

With LongRoPE or dynamic scaling, transformers chooses them by the longest row of a micro-batch.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def switch_length(config: Any) -> int | None:
    """The length past which the frequencies change; None if they never do."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    lengths = []
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            lengths.append(settings["original_max_position_embeddings"])
        elif "dynamic" in settings.get("rope_type", ""):
            lengths.append(text.max_position_embeddings)
    return min(lengths, default=None)


def rotate_by_example(model: Any) -> None:
    if (length := switch_length(model.config)) is None:
        return
    for module in model.modules():
        if hasattr(module, "rope_type") and hasattr(module, "original_max_seq_len"):
            module.forward = partial(_forward, module, length)


@torch.compiler.disable
def _forward(
    module: nn.Module, switch: int, x: Tensor, position_ids: Tensor, *args: Any, **options: Any
) -> Any:
    def stock(positions: Tensor) -> Any:
        return type(module).forward(module, x, positions, *args, **options)

    # This call resets dynamic scaling, which keeps the longest length that it has seen.
    result = stock(torch.zeros_like(position_ids))
    lengths = _example_lengths(position_ids).clamp(min=switch)
    for length in lengths.unique().tolist():
        mask = lengths == length
        result = tree_map(partial(torch.where, mask[..., None]), stock(position_ids * mask), result)
    return result


def _example_lengths(position_ids: Tensor) -> Tensor:
    """For each token, the length of its example, which ends where the positions begin again."""
    # With multimodal RoPE, text has the same positions on every axis, so the first axis will do.
    positions = position_ids.reshape(-1, *position_ids.shape[-2:])[0]
    last = (positions.diff(append=positions[:, -1:]) != 1).flatten()
    example = last.cumsum(0) - last.long()
    return positions.flatten()[last][example].view_as(positions) + 1
