"""Replaces torch's dropout masks by keyed masks, in an unmodified model.

The seed of torch's CPU generator identifies the forward pass, and how far it has come. Activation
recomputation restores that generator, and so gets the same masks again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.model.dropout.applying import dropped
from isotrain.model.dropout.masks import Masks, Share, Words
from isotrain.support.randomness import seed_of

SHARE = "_isotrain_dropout_share"  # the attribute under which a split leaves a module's `Share`

_STOCK_DROPOUT, _STOCK_ATTENTION = F.dropout, F.scaled_dot_product_attention
_first_query: ContextVar[int | Tensor | None] = ContextVar("first_query", default=None)
_tile: ContextVar[tuple[int, int] | None] = ContextVar("tile", default=None)
_heads: ContextVar[tuple[int, int] | None] = ContextVar("heads", default=None)
_routing: ContextVar[tuple[Tensor, Tensor] | None] = ContextVar("routing", default=None)


@dataclass(frozen=True)
class _PassState:
    """How far a forward pass has come."""

    owner: "KeyedDropout"
    masks: Masks
    pass_key: int  # a hash of the seed, the step and the micro-batch's examples
    site: int  # a hash of the modules entered and the masks drawn since the layer began
    module: str = "the model"
    share: Share | None = field(default_factory=Share)  # None where no token has a key
    in_adapter: bool = False  # An adapter's input is never attention scores, even in 4D.
    padded: Masks | None = None  # the micro-batch's own masks, while its lines are joined


_states: dict[int, _PassState] = {}  # by seed, for the present step


class KeyedDropout:
    """Make it before the model is split, while the modules have the whole model's names."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        is_foreign: Callable[[nn.Module], bool],
        note: Callable[[str], None],
    ) -> None:
        self._note, self._warned, self._step = note, False, -1
        # Without the partial, torch.compile would take it for torch's own dropout and not trace it.
        F.dropout = update_wrapper(partial(_dropout), _dropout)
        F.scaled_dot_product_attention = _attention  # type: ignore[assignment]
        for name, module in model.named_modules():
            if module in layers or has_rate(module) or "Attention" in type(module).__name__:
                entry = (name, seed_of("dropout", name), module in layers, is_foreign(module))
                module.register_forward_pre_hook(partial(_enter, *entry))

    def begin(self, seed: int, step: int, batch: Any) -> None:
        """Start a pass over a `MicroBatch`."""
        if step != self._step:
            _states.clear()
            self._step = step
        lines, width = batch.inputs.get("input_ids", batch.labels).shape
        keys = [seed_of("dropout", seed, step, *example) for example in batch.examples]
        segments = batch.segments
        if len(segments) != lines or sum(map(len, segments)) != len(keys):
            if keys:
                self.warn("a micro-batch whose examples a plugin has rearranged")
            # Each line then counts as one example, with key 0 if there are too few keys.
            keys, segments = (keys + [0] * lines)[:lines], [(width,)] * lines
        rank, ranks = (batch.part.rank, batch.part.ranks) if batch.part else (0, 1)
        local_positions = slice(rank * width, (rank + 1) * width)
        masks = Masks(keys, segments, width * ranks, batch.labels.device, local_positions)
        _set_state(_PassState(self, masks, pass_key=seed_of(seed, step, *keys), site=0))

    def warn(self, where: str) -> None:
        if not self._warned:
            self._note(f"Dropout in {where} cannot be keyed, so its masks depend on the layout.")
        self._warned = True


def has_rate(module: nn.Module) -> bool:
    """Whether this module is a dropout layer, or holds a rate that it passes to a function."""
    rates = (v for key, v in vars(module).items() if "drop" in key and isinstance(v, float))
    return bool(isinstance(module, nn.Dropout) and module.p) or any(rates)


@torch.compiler.disable
def in_keyed_pass() -> bool:
    return _current_state() is not None


def queries_from(first: int | Tensor) -> AbstractContextManager[None]:
    """Wraps attention for a block of queries, which starts at this token of the micro-batch.

    For whole examples that are padded to lines, give the number of each line's each token.
    """
    return _setting(_first_query, first)


@torch.compiler.disable
def join_lines(joined: bool) -> None:
    """Say that the lines' real tokens lie end to end from here on, or are padded again."""
    if (state := _current_state()) and (state.padded is not None) != joined:
        masks, padded = state.padded or state.masks.joined, state.masks if joined else None
        # The two forms get seeds of their own, so that a recomputation finds the right one.
        _set_state(replace(state, masks=masks, padded=padded, pass_key=state.pass_key ^ 1))


def heads_from(first: int, heads: int) -> AbstractContextManager[None]:
    """Wraps attention for the heads from `first` on, in a module that has `heads` in all."""
    return _setting(_heads, (first, heads))


def routed(tokens: Tensor, experts: Tensor) -> AbstractContextManager[None]:
    """Wraps a module whose input rows are these tokens, routed to these experts."""
    return _setting(_routing, (tokens, experts))


class DropoutTiles:
    """For a module that is called on its tokens a tile at a time. Make it before any tile."""

    def __init__(self, tokens: int) -> None:
        self._start, self._tokens = _current_state(), tokens

    @contextmanager
    def from_token(self, first: int) -> Iterator[None]:
        """Wraps the call for one tile, which starts at this token of the flattened micro-batch."""
        if self._start:  # Each tile draws the masks that one call for all the tokens would draw.
            _set_state(self._start)
        with _setting(_tile, (first, self._tokens)):
            yield


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _current_state() -> _PassState | None:
    return _states.get(torch.default_generator.initial_seed())


def _set_state(state: _PassState) -> None:
    seed = _chained(state.pass_key, state.site)
    _states[seed] = state
    torch.default_generator.manual_seed(seed)


def _chained(before: int, key: int) -> int:
    mixed = (before * 0x9E3779B97F4A7C15 + key + 1) % 2**64
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 % 2**64 >> 1


@torch.compiler.disable
def _enter(
    name: str, key: int, is_layer: bool, is_foreign: bool, module: nn.Module, arguments: Any
) -> None:
    if not module.training or (state := _current_state()) is None:
        return
    in_adapter = ".lora_dropout." in name
    if isinstance(module, nn.Dropout) and arguments and arguments[0].dim() == 4 and not in_adapter:
        return  # Attention may call it once, or once for each example.
    # The hash restarts at each layer, since a pipeline stage has not run the earlier layers.
    site = key if is_layer else _chained(state.site, key)
    share = None if is_foreign else vars(module).get(SHARE, Share())
    _set_state(replace(state, site=site, module=name, share=share, in_adapter=in_adapter))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1):
        return _STOCK_DROPOUT(input, p, training, inplace)
    return _keyed_dropout(input, p, inplace)


@torch.compiler.disable
def _keyed_dropout(values: Tensor, rate: float, inplace: bool) -> Tensor:
    if (words := _words(values.shape)) is None:
        return _STOCK_DROPOUT(values, rate, True, inplace)
    result = dropped(values, words, rate)
    return values.copy_(result) if inplace else result


def _words(shape: torch.Size) -> Words | None:
    if (state := _current_state()) is None:
        return None
    masks, site, share, words = state.masks, state.site, state.share, None
    lines = len(masks.segments)
    if share and len(shape) == 4 and not state.in_adapter:
        words = masks.of_attention(shape, site, share, _first_query.get(), _heads.get())
    elif share and len(shape) == 3 and shape[0] > lines and shape[0] % lines == 0:
        by_line = torch.Size((lines, shape[0] // lines, *shape[1:]))  # The heads were folded in.
        words = masks.of_attention(by_line, site, share, None)
    elif share:
        routing = _routing.get()
        if routing and shape[:-1] == routing[0].shape:
            words = masks.of_routed(shape[-1], site, share, *routing)
        elif tile := _tile.get():
            words = masks.of_tile(shape, site, share, *tile)
        elif len(shape) == 4 and shape[1] == 1:  # Latent attention keeps its keys as one head.
            words = masks.of_features(torch.Size((shape[0], *shape[2:])), site, share)
        else:
            words = masks.of_features(shape, site, share)
        # The next mask may be for another module's tensor, which has all its features.
        share = replace(share, first_feature=0)
        _set_state(replace(state, site=_chained(site, 0), share=share, in_adapter=False))
    if words is None:
        state.owner.warn(state.module)
    return words


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """sdpa with keyed dropout on the CPU, where torch's kernel would hold all the scores as well.

    On a GPU, the fused kernel still draws its own masks.
    """
    if not (dropout_p and query.is_cpu and query.dim() == 4 and in_keyed_pass()):
        return _STOCK_ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    scores = (query.float() * scale) @ key.float().mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill_(~attn_mask, torch.finfo(scores.dtype).min)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return (_dropout(scores.softmax(-1), dropout_p) @ value.float()).to(query.dtype)


def has_dropout(module: nn.Module) -> bool:
    """Whether a module has any dropout, as a layer or as a rate for an attention function."""
    return any(map(has_rate, module.modules()))
