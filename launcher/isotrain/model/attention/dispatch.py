"""Hands a micro-batch's boundaries to an unmodified model.

The model still asks transformers for its masks, and passes each mask to the layers that use it.
Inside `with_boundaries` a plainly causal mask comes back as `Boundaries`, which the attention
functions then take. Any other mask, and any other call of a model, stays as transformers has it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward, use_gqa_in_sdpa

from isotrain.config.schema import Config
from isotrain.config.sections.training import AttentionRoute
from isotrain.data.batches.collate import MicroBatch
from isotrain.model.attention import kernels
from isotrain.model.attention.boundaries import Boundaries
from isotrain.model.attention.ulysses import ContextGroup, Swap
from isotrain.support.devices import kernel_device

Forward = Callable[..., Any]

MASKED = ("sdpa", "eager")  # the implementations that take a square mask

_WINDOW, _CHUNKS = "sliding_window_overlay", "chunked_overlay"
_CAUSAL = {
    "causal_mask_function",
    "and_masks",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
}

_current: ContextVar[Boundaries | None] = ContextVar("boundaries", default=None)
_replacement: ContextVar[Forward | None] = ContextVar("attention", default=None)


@contextmanager
def attention_replaced(attend: Forward) -> Iterator[None]:
    """Make every layer that looks up its attention function get this one."""
    token = _replacement.set(attend)
    try:
        yield
    finally:
        _replacement.reset(token)


class MaskStandIn(ABC):
    """A plugin may give a layer this in place of its sdpa or eager mask, to decide the calls."""

    @abstractmethod
    def attend(self, stock: Forward, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`stock` takes these three and a mask. The result is (rows, positions, heads, width)."""


def is_flash(implementation: str | None) -> bool:
    return "flash" in str(implementation)


def with_boundaries(
    forward: Forward, batch: MicroBatch, route: AttentionRoute, swap: Swap | None = None
) -> Forward:
    """Wraps `forward` for a call on this micro-batch. Context parallelism needs `swap`."""
    lengths, context = batch.example_lengths, None
    if part := batch.part:
        assert swap and route in ("varlen", "by_example")
        lengths, context = part.lengths, ContextGroup(part.rank, part.ranks, swap)
    if route == "mask" or lengths is None:
        return forward
    rows, device = len(batch.labels), batch.labels.device
    varlen = route == "varlen" and not batch.prefixes
    boundaries = Boundaries(rows, lengths, device, varlen, context=context, prefixes=batch.prefixes)

    def call(**inputs: Any) -> Any:
        if route == "flash":
            # On its own, transformers finds the examples only in a micro-batch of one row.
            inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), boundaries.offsets)
            inputs |= dict.fromkeys(("max_length_q", "max_length_k"), boundaries.longest)
        token = _current.set(boundaries)
        try:
            return forward(**inputs)
        finally:
            _current.reset(token)

    return call


def _example_numbers(stock: Forward, position_ids: Tensor) -> Tensor | None:
    """transformers would ask the device whether any row is packed, and so wait for it."""
    boundaries = _current.get()
    if boundaries and boundaries.context:
        return None
    if boundaries is None or position_ids.shape != boundaries.shape:
        return stock(position_ids)
    if not boundaries.packed:
        return None
    return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)


def _mask(stock: Forward, needs_mask: bool, *args: Any, **asked: Any) -> Any:
    boundaries = _current.get()
    if boundaries is None or args or "mask_function" not in asked:
        return stock(*args, **asked)
    rules, (rows, width) = _rules_in(asked["mask_function"]) - _CAUSAL, boundaries.shape
    sizes = asked["batch_size"], asked["q_length"], asked["kv_length"]
    if boundaries.context:
        width //= boundaries.context.ranks
    if sizes != (rows, width, width) or rules not in (set(), {_WINDOW}, {_CHUNKS}):
        if boundaries.context:
            raise ValueError("the model asks for a mask that is not plainly causal")
        return stock(**asked)
    if rules:
        local = boundaries.windowed if _WINDOW in rules else boundaries.chunked
        boundaries = local(asked["local_size"])
    if boundaries.packed or boundaries.context:
        return boundaries
    # A model that forbids skipping the mask reads it. Eager attention's scores are square anyway.
    if needs_mask or not asked.get("allow_is_causal_skip", True):
        return stock(**asked)
    # Left to itself on a GPU, sdpa might choose a kernel that holds all the scores.
    own_kernel = boundaries.varlen or _repeats_keys(boundaries)
    return boundaries if boundaries.window or own_kernel else None


def _rules_in(function: Any) -> set[str]:
    """The names of the functions that a mask function was put together from."""
    held: list[Any] = []
    for cell in getattr(function, "__closure__", None) or ():
        value = cell.cell_contents
        held.extend(value if isinstance(value, tuple) else [value])
    name = getattr(function, "__qualname__", "unknown").partition(".")[0]
    return {name}.union(*(_rules_in(inner) for inner in held if callable(inner)))


def _repeats_keys(boundaries: Boundaries) -> bool:
    """Without a flash kernel, a GPU does grouped-query attention only by holding all the scores."""
    return kernel_device(boundaries.device) == "cuda" and not boundaries.varlen


def _attend(stock: Forward, eager: bool, module: nn.Module, *args: Any, **options: Any) -> Any:
    mask = args[3] if len(args) > 3 else options.get("attention_mask")
    if not isinstance(mask, Boundaries | MaskStandIn):
        return stock(module, *args, **options)
    options.pop("attention_mask", None)
    if isinstance(mask, MaskStandIn):
        return mask.attend(
            lambda *parts: stock(module, *parts, *args[4:], **options)[0], *args[:3]
        ), None

    def whole(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Any) -> Tensor:
        return _within(mask, stock, eager, module, query, key, value, args[4:], options)

    if mask.context:
        return mask.context.attend(whole, module, args[:3], options), None
    return _within(mask, stock, eager, module, *args[:3], args[4:], options), None


@torch.compiler.disable
def _within(
    boundaries: Boundaries,
    stock: Forward,
    eager: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    more: tuple[Any, ...],
    options: dict[str, Any],
) -> Tensor:
    extras = (options.get(name) for name in ("position_bias", "softcap"))
    plain = not (more or options.get("dropout")) and all(extra is None for extra in extras)
    replaceable = plain and stock is sdpa_attention_forward
    if boundaries.varlen and replaceable and kernels.varlen_takes(query, value):
        return kernels.varlen(query, key, value, boundaries, options.get("scaling"))
    if not eager:
        options = options | {"is_causal": True}

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if eager and mask is None:
            mask = boundaries.band(query.shape[2], key.shape[2], query.dtype)
        if _repeats_keys(boundaries) and use_gqa_in_sdpa(mask, key, value):
            key, value = kernels.repeat_kv(query, key, value)
        return stock(module, query, key, value, mask, *more, **options)[0]

    return kernels.by_example(attend, query, key, value, boundaries)


def _install() -> None:
    """Wrap `sdpa` and `eager` under their own names, since models branch on those names."""
    look_up = AttentionInterface.get_interface

    def get_interface(registry: Any, name: str, default: Forward) -> Forward:
        if not torch.compiler.is_compiling() and (replacement := _replacement.get()):
            return replacement
        found = look_up(registry, name, default)
        return partial(_attend, found, name == "eager") if name in MASKED else found

    AttentionInterface.get_interface = get_interface
    for name in MASKED:
        stock = AttentionMaskInterface()[name]
        AttentionMaskInterface.register(name, partial(_mask, stock, name == "eager"))
    find = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = partial(_example_numbers, find)


_install()


def without_flash(config: Config) -> Config:
    """Flash attention cannot be built without a GPU, so the model takes its default there."""
    if not is_flash(config.model.attention):
        return config
    return replace(config, model=replace(config.model, attention=None))
