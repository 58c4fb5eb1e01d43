"""Proves the routes by which attention takes boundaries, against a square mask."""

import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from isotrain.attention.boundaries import Boundaries
from isotrain.attention.routing import with_boundaries
from isotrain.batches.collate import Collator, MicroBatch
from isotrain.data.rows import Row
from isotrain.job import AttentionRoute, Check
from isotrain.self_check import check_kernel, random_inputs

# The second is longer than a small model's sliding window.
_PACKED, _ALONE = [(5, 23, 1, 7), (19, 2)], [(23,), (9,)]
_LEAK = 0.05  # 16-bit rounding moves the logits far less than this, and a neighbour far more


def check_attention(
    route: AttentionRoute,
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, int, int] = (32, 8, 128),
    lengths: tuple[int, ...] = (37, 1, 130, 24),
    *,
    window: int | None = None,
    timed: bool = False,
) -> Check:
    """The kernel alone. `heads` counts those of queries and of keys, and gives their width."""
    queries, keys, width = heads
    module = SimpleNamespace(num_key_value_groups=queries // keys)
    boundaries = Boundaries(1, lengths, device, route == "varlen", window)
    example = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    square = (example[:, None] == example).tril().triu(1 - (window or len(example))).to(device)
    attend = AttentionInterface().get_interface("sdpa", None)

    def fast(*inputs: Tensor) -> Tensor:
        return attend(module, *(tensor.transpose(1, 2) for tensor in inputs), boundaries)[0]

    def plain(*inputs: Tensor) -> Tensor:
        q, k, v = (t.repeat_interleave(queries // t.shape[2], 2).transpose(1, 2) for t in inputs)
        return F.scaled_dot_product_attention(q, k, v, square).transpose(1, 2)

    shapes = [(1, sum(lengths), count, width) for count in (queries, keys, keys)]
    inputs = random_inputs(shapes, device, dtype)
    return check_kernel(f"attention, {route}", fast, plain, inputs, timed=timed)


def takes_boundaries(probe: Any) -> Check:
    """Whether a small model on the CPU gives the logits that it gives with its own masks."""
    for segments in (_PACKED, _ALONE):
        batch = _batch(probe, segments)
        forward = with_boundaries(probe, batch, "by_example")
        check = _compare(batch, forward, probe, limit=None)
        if not check.ok:
            break
    return check


def flash_keeps_apart(
    probe: Any, implementation: str, device: torch.device, dtype: torch.dtype
) -> Check:
    """Whether the boundaries reach the flash kernel, which a model's own code must see to."""
    try:
        plain, flash = copy.deepcopy(probe).to(device), copy.deepcopy(probe).to(device)
        for parameter in flash.parameters():  # buffers stay in fp32, as in a run
            parameter.data = parameter.data.to(dtype)
        flash.set_attn_implementation(implementation)
    except Exception as error:
        return Check.raised(implementation, error)
    batch = _batch(probe, _PACKED).to(device)
    return _compare(batch, with_boundaries(flash, batch, "flash"), plain, _LEAK)


def _batch(model: Any, segments: list[Any]) -> MicroBatch:
    size = model.config.get_text_config().vocab_size
    ids = [(3 + 7 * np.arange(sum(row)) + len(row)) % size for row in segments]
    return Collator(pad_id=0)([Row(one, one, row) for one, row in zip(ids, segments, strict=True)])


def _compare(batch: MicroBatch, fast: Any, plain: Any, limit: float | None) -> Check:
    def logits(forward: Any) -> Any:
        return lambda _: forward(**batch.inputs, use_cache=False).logits

    nothing = [torch.zeros(())]
    return check_kernel("attention", logits(fast), logits(plain), nothing, limit=limit)
