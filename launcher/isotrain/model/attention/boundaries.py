"""What attention is given in place of a causal mask."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from isotrain.data.batches.collate import to_device
from isotrain.model.attention.backends import LONG
from isotrain.model.attention.ulysses import ContextGroup


@dataclass(frozen=True, eq=False)
class Boundaries:
    """A micro-batch's examples, with its rows laid end to end. Padding is one more example.

    A token sees itself and the earlier tokens of its example, and at most `window` in all.
    """

    rows: int
    lengths: tuple[int, ...]
    device: torch.device
    varlen: bool = False  # whether torch's kernel for mixed lengths may be used
    window: int | None = None
    context: ContextGroup | None = None  # If it is set, the model holds only a part of each row.
    prefixes: tuple[tuple[int, int], ...] = ()  # as in `MicroBatch`; an example also sees those
    _bands: dict[tuple[int, int], Tensor] = field(default_factory=dict, init=False, repr=False)

    @property
    def packed(self) -> bool:
        return len(self.lengths) > self.rows

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.rows, sum(self.lengths) // self.rows

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def offsets(self) -> Tensor:
        """Where each example starts, and where the last one ends."""
        starts = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
        return to_device(starts, self.device)

    @cached_property
    def earliest(self) -> Tensor:
        """For each token, the position of the first token that it attends to."""
        tokens = sum(self.lengths)
        starts = self.offsets[:-1].repeat_interleave(self.offsets.diff(), output_size=tokens)
        if self.window is None:
            return starts
        positions = torch.arange(tokens, dtype=torch.int32, device=self.device)
        return torch.maximum(starts, positions - (self.window - 1))

    @cached_property
    def split_at_long_examples(self) -> list["Boundaries"]:
        """The examples in order, with each long example alone and adjacent short ones together."""
        groups: list[tuple[int, ...]] = []
        for length in self.lengths:
            if groups and max(length, groups[-1][0]) < LONG:
                groups[-1] += (length,)
            else:
                groups.append((length,))
        return [replace(self, rows=1, lengths=lengths) for lengths in groups]

    def to(self, device: torch.device | str | int, **_: bool) -> "Boundaries":
        """accelerate calls this for a layer on another device."""
        device = torch.device(device)
        return self if device == self.device else replace(self, device=device)

    def windowed(self, window: int) -> "Boundaries":
        return replace(self, window=window) if window < self.longest else self

    def chunked(self, size: int) -> "Boundaries":
        """Each chunk of an example attends only to itself, as a whole example does."""
        chunks = (min(size, n - start) for n in self.lengths for start in range(0, n, size))
        return replace(self, lengths=tuple(chunks))

    def band(self, queries: int, keys: int, dtype: torch.dtype) -> Tensor:
        """An additive mask for the last `queries` of these keys, which all layers share."""
        if (queries, keys) not in self._bands:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=self.device)
            seen = seen.tril(keys - queries).triu(keys - queries - (self.window or keys) + 1)
            mask = torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill(seen, 0)
            self._bands[queries, keys] = mask[None, None]
        return self._bands[queries, keys].to(dtype)
