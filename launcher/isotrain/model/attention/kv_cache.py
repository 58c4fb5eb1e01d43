"""The batch sampler's KV cache, and the attention function that reads and writes it.

A slot holds one prompt, followed by the tokens of the lines that continue it, in the order in which
they came. A mask shows each line the prompt and its own tokens. So a prompt that several lines
share is stored once, and read once for all of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.data.batches.collate import to_device
from isotrain.model.attention.kernels import repeat_kv

_PROMPT, _EMPTY, _NO_LINE = -1, -2, -3  # in place of a line's number
GROWTH = 1.25
_NOT_PLAIN = ("softcap", "s_aux", "position_bias")


class KVCache:
    """A forward pass is one flat sequence: a token of each running line, and then new prompts."""

    def __init__(self, device: torch.device) -> None:
        self.is_plain_attention = True  # False once a layer has asked for more than `attend` does
        self.bytes_per_token = 0
        self._device = device
        self._masks: dict[tuple[int, torch.dtype], Tensor] = {}  # of this pass
        self._used: list[int] = []  # the tokens in each slot
        self._owners = np.empty((0, 0), np.int32)  # the line of each token in each slot
        self._layers: list[list[Tensor]] = []  # keys and values, as (slot, head, token, feature)

    def begin_pass(
        self, lines: Sequence[Sequence[int]], prompts: Sequence[tuple[int, int]]
    ) -> None:
        """`lines` has each slot's line numbers. A prompt is its length and its count of slots."""
        self._running, self._layer = len(lines), 0
        self._width = max(map(len, lines), default=0)
        self._prompts = prompts
        starts = self._used
        self._used = [used + len(numbers) for used, numbers in zip(starts, lines, strict=True)]
        self._length = max(self._used, default=0)
        self._used += [length for length, slots in prompts for _ in range(slots)]
        self._grow()
        for slot in range(self._running, len(self._used)):
            self._owners[slot] = _EMPTY
            self._owners[slot, : self._used[slot]] = _PROMPT
        if not lines:
            return
        readers = np.full((self._running, self._width), _NO_LINE, np.int32)
        for slot, numbers in enumerate(lines):
            readers[slot, : len(numbers)] = numbers
        slots, columns = np.nonzero(readers != _NO_LINE)
        places = np.array(starts)[slots] + columns
        self._owners[slots, places] = readers[slots, columns]
        indices = to_device(torch.from_numpy(np.stack([slots, columns, places])), self._device)
        self._slots, self._columns, self._places = indices
        owners = self._owners[: self._running, None, : self._length]
        visible = (owners == readers[:, :, None]) | (owners == _PROMPT)
        self._visible = to_device(torch.from_numpy(visible), self._device)
        self._masks = {}

    def free(self, slot: int) -> None:
        """The last slot takes this one's place, so that the slots in use stay together."""
        last, used = len(self._used) - 1, self._used.pop()
        if slot == last:
            return
        self._used[slot], self._owners[slot] = used, self._owners[last]
        for tensors in self._layers:
            for tensor in tensors:
                tensor[slot, :, :used] = tensor[last, :, :used]

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """As transformers' attention functions. Each call of a pass is for the next layer."""
        if any(options.get(name) is not None for name in _NOT_PLAIN):
            self.is_plain_attention = False
        if self._layer == len(self._layers):
            self._layers.append([self._allocate(key), self._allocate(value)])
        keys, values = self._layers[self._layer]
        self._layer += 1
        scale, outputs, start, slot = options.get("scaling"), [], 0, self._running
        if self._running:
            self._move_to(query.device)
            start = len(self._slots)
            keys[self._slots, :, self._places] = key[0, :, :start].transpose(0, 1)
            values[self._slots, :, self._places] = value[0, :, :start].transpose(0, 1)
            outputs.append(self._read(query[0, :, :start].transpose(0, 1), keys, values, scale))
        for length, slots in self._prompts:
            q, k, v = (tensor[:, :, start : start + length] for tensor in (query, key, value))
            keys[slot : slot + slots, :, :length], values[slot : slot + slots, :, :length] = k, v
            k, v = repeat_kv(q, k, v)
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
            outputs.append(output[0].transpose(0, 1))
            start, slot = start + length, slot + slots
        return torch.cat(outputs)[None], None

    def _move_to(self, device: torch.device) -> None:
        """A model that is too large for one GPU has its layers on several."""
        if self._slots.device != device:
            indices = self._slots, self._columns, self._places
            self._slots, self._columns, self._places = (index.to(device) for index in indices)
            self._visible, self._masks = self._visible.to(device), {}

    def _read(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """All of a slot's queries that use one key head go through attention as one sequence."""
        slots, width, kv_heads = self._running, self._width, keys.shape[1]
        repeats = query.shape[1] // kv_heads
        grid = query.new_zeros(slots, kv_heads, width, repeats, query.shape[2])
        grid[self._slots, :, self._columns] = query.unflatten(1, (kv_heads, repeats))
        if (kind := (repeats, query.dtype)) not in self._masks:
            hidden = ~self._visible.repeat_interleave(repeats, 1)[:, None]
            self._masks[kind] = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        output = F.scaled_dot_product_attention(
            grid.flatten(2, 3),
            keys[:slots, :, : self._length],
            values[:slots, :, : self._length],
            self._masks[kind],
            scale=scale,
        )
        return output.unflatten(2, (width, repeats))[self._slots, :, self._columns].flatten(1, 2)

    def _allocate(self, like: Tensor) -> Tensor:
        """Zeros, since attention multiplies even the hidden values, by 0."""
        (slots, tokens), (_, heads, _, features) = self._owners.shape, like.shape
        self.bytes_per_token += heads * features * like.itemsize
        return like.new_zeros(slots, heads, tokens, features)

    def _grow(self) -> None:
        slots, tokens = self._owners.shape
        more_slots, longest = max(0, len(self._used) - slots), max(self._used)
        more_tokens = int(GROWTH * longest) + 16 - tokens if longest > tokens else 0
        if not (more_slots or more_tokens):
            return
        padding = ((0, more_slots), (0, more_tokens))
        self._owners = np.pad(self._owners, padding, constant_values=_EMPTY)
        for tensors in self._layers:
            tensors[:] = [
                F.pad(old, (0, 0, 0, more_tokens, 0, 0, 0, more_slots)) for old in tensors
            ]
