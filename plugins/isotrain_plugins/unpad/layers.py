"""Runs each layer of a padded model on the real tokens alone.

An encoder's embeddings and heads count on one line for each text, so only the layers see the lines
joined. A layer finds the padding in its own mask, and so needs no state from the pass around it.
"""

import copy
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from isotrain import (
    Boundaries,
    Check,
    MaskStandIn,
    check_kernel,
    join_lines,
    queries_from,
    transformer_layers,
)

_LEAST_PADDING = 0.03
# What one more call of attention costs, counted in the scores of one head that it could compute.
_CALL_COST = {"cpu": 8_000, "cuda": 2_000_000}
_ATTRIBUTE = "isotrain_joined"


@dataclass(frozen=True)
class _Group:
    """Lines of like length, which share one call of attention."""

    tokens: Tensor  # (lines, width), numbered as they are joined; padding repeats a real token
    mask: Tensor


class _Joined(MaskStandIn):
    def __init__(self, mask: Tensor, real: Tensor) -> None:
        self.shape, self._mask, self._real = real.shape, mask.detach(), real
        self.lengths: list[int] = real.sum(1).tolist()
        self.kept = real.flatten().nonzero()[:, 0]

    def join(self, value: Tensor) -> Tensor:
        """Join a tensor that has something for each position, such as the rotary angles."""
        lines, width = self.shape
        if value.dim() not in (2, 3) or value.shape[:2] not in ((lines, width), (1, width)):
            return value
        by_token = value.expand(lines, *value.shape[1:]).flatten(0, 1)
        return by_token.index_select(0, self.kept)[None]

    def pad(self, hidden: Tensor) -> Tensor:
        padded = hidden.new_zeros(self.shape.numel(), hidden.shape[-1])
        return padded.index_copy_(0, self.kept, hidden[0]).unflatten(0, self.shape)

    @cached_property
    def stand_in(self) -> Any:
        """A plainly causal mask needs no groups, and other fast paths understand `Boundaries`."""
        seen, real = _seen(self._mask)[:, 0], self._real
        causal = seen.new_ones(seen.shape[1:]).tril()
        is_causal = ((seen == causal) | ~real[:, :, None]).all()
        if is_causal and seen.is_cpu:
            return Boundaries(1, tuple(self.lengths), seen.device)
        return self

    def attend(self, stock: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        groups, outputs = self._groups, []
        order = torch.cat([group.tokens.flatten() for group in groups])
        sizes = [group.tokens.numel() for group in groups]
        parts = (
            x[0].transpose(0, 1).index_select(0, order).split(sizes) for x in (query, key, value)
        )
        for group, *inputs in zip(groups, *parts, strict=True):
            by_line = (x.unflatten(0, group.tokens.shape).transpose(1, 2) for x in inputs)
            with queries_from(group.tokens):
                outputs.append(stock(*by_line, group.mask).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._places)[None]

    @cached_property
    def _lines(self) -> list[list[int]]:
        """A line starts a new group once the padding of those that are left would cost more."""
        lengths, cost = self.lengths, _CALL_COST.get(self._mask.device.type, 0)
        groups: list[list[int]] = []
        longest_first = sorted(range(len(lengths)), key=lambda line: -lengths[line])
        for number, line in enumerate(longest_first):
            waste = lengths[groups[-1][0]] ** 2 - lengths[line] ** 2 if groups else 0
            if not groups or waste * min(len(lengths) - number, 2) > cost:
                groups.append([])
            groups[-1].append(line)
        return groups

    @cached_property
    def _groups(self) -> list[_Group]:
        starts, device, groups = [0, *accumulate(self.lengths)], self._mask.device, []
        for lines in self._lines:
            width = self.lengths[lines[0]]
            firsts, lasts = torch.tensor([(starts[n], starts[n + 1] - 1) for n in lines]).T
            tokens = torch.minimum(firsts[:, None] + torch.arange(width), lasts[:, None])
            groups.append(_Group(tokens.to(device), self._mask[:, :, :width, :width][lines]))
        return groups

    @cached_property
    def _places(self) -> Tensor:
        """Where each real token is among the groups' padded lines."""
        firsts, at = {}, 0
        for lines in self._lines:
            for line in lines:
                firsts[line], at = at, at + self.lengths[lines[0]]
        spans = (torch.arange(firsts[n], firsts[n] + size) for n, size in enumerate(self.lengths))
        return torch.cat(list(spans)).to(self._mask.device)


def unpad_layers(model: nn.Module, counts: Counter[str]) -> None:
    """`counts` gets the positions that the first layer is given and runs."""
    for number, layer in enumerate(transformer_layers(model)):
        hooks = _Hooks(None if number else counts)
        layer.register_forward_pre_hook(hooks.join, with_kwargs=True)
        layer.register_forward_hook(hooks.pad, with_kwargs=True)


class _Hooks:
    def __init__(self, counts: Counter[str] | None) -> None:
        self._counts = counts
        self._joined: _Joined | None = None  # during the layer's own call

    def join(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        masks = [value for value in (*args, *kwargs.values()) if _is_mask(value, hidden)]
        self._joined = joined = _joined_by(masks[0]) if len(masks) == 1 else None
        if self._counts is not None and torch.is_grad_enabled():
            padded = hidden.shape[:2].numel()
            real = len(joined.kept) if joined else padded
            self._counts.update(real=real, padded=padded, computed=real)
        if joined is None:
            return None
        join_lines(True)
        return tree_map_only(
            Tensor, lambda x: joined.stand_in if x is masks[0] else joined.join(x), (args, kwargs)
        )

    def pad(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        joined, self._joined = self._joined, None
        if joined is None:
            return None
        join_lines(False)
        if isinstance(output, Tensor):
            return joined.pad(output)
        return (joined.pad(output[0]), *output[1:])


def _is_mask(value: Any, hidden: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(hidden, Tensor) and hidden.dim() == 3):
        return False
    lines, width, _ = hidden.shape
    return lines > 1 and value.shape == (lines, 1, width, width)


def _seen(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask == 0


def _joined_by(mask: Tensor) -> _Joined | None:
    """The layers of a pass share their mask, so it is read only once."""
    if _ATTRIBUTE not in vars(mask):
        real = _seen(mask[:, 0].diagonal(dim1=1, dim2=2))  # Padding does not even see itself.
        on_the_right = real[:, 0].all() & (real[:, 1:] <= real[:, :-1]).all()
        is_worth_it = on_the_right & (real.float().mean() <= 1 - _LEAST_PADDING)
        vars(mask)[_ATTRIBUTE] = _Joined(mask, real) if is_worth_it else None
    joined: _Joined | None = vars(mask)[_ATTRIBUTE]
    return joined


def check_layers(probe: Any) -> Check:
    """Whether a small model's real tokens keep their states, and its layers run on fewer."""
    real = torch.arange(100) < torch.tensor([[7], [100], [1], [23]])
    positions = getattr(probe.config, "max_position_embeddings", None) or 100
    real = real[:, : max(8, positions - 2)]
    ids = (
        3 + 7 * torch.arange(real.numel()).view_as(real)
    ) % probe.config.get_text_config().vocab_size
    changed, counts = copy.deepcopy(probe), Counter[str]()
    unpad_layers(changed, counts)

    def states(model: Any) -> Any:
        inputs = {"input_ids": ids, "attention_mask": real.long(), "use_cache": False}
        return lambda _: model.base_model(**inputs)[0][real]

    check = check_kernel("unpad", states(changed), states(probe), [torch.zeros(())])
    if check.ok and counts["computed"] == counts["padded"]:
        return Check("unpad", False, "its layers get no mask that shows the padding")
    return check
