"""One forward pass's masks, as functions of each token's key and of the place that draws them.

A value is kept if the product of its token's number and its feature's, in 32 bits, is high enough.
That takes two operations for each value, and no state that a layout could change.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotrain.support.randomness import hashed, raw

_MULTIPLIERS = {
    use: int.from_bytes(raw(2, "dropout", use).astype("<u8").tobytes(), "little")
    for use in ("row", "column", "expert")
}


@dataclass(frozen=True)
class Share:
    """Where the tensors that a module sees lie in the whole model's, under a tensor split."""

    first_feature: int = 0
    head_group: int = 0  # which of the equal groups of heads
    position_group: tuple[int, int] = (0, 1)  # which of how many equal runs of positions

    def positions_of(self, lines: Tensor) -> Tensor:
        group, groups = self.position_group
        return lines.chunk(groups, 1)[group]


class Words(NamedTuple):
    """A value's random word is the product of its row's number and its column's, in 32 bits."""

    rows: Tensor
    columns: Tensor


@dataclass(eq=False)
class Masks:
    examples: Sequence[int]  # a key for each, line after line
    segments: Sequence[Sequence[int]]  # each line's examples' lengths
    width: int
    device: torch.device
    own: slice = field(default_factory=lambda: slice(None))  # a context rank's positions
    _tables: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def of_features(self, shape: torch.Size, place: int, share: Share) -> Words | None:
        """Random words for lines, positions and features. None for a shape that is unknown."""
        lines, groups = len(self.segments), share.position_group[1]
        tokens = self._table(self.width)[0][:, self.own]
        if len(shape) == 3 and shape[0] == lines:
            if shape[1] * groups == tokens.shape[1]:
                tokens = share.positions_of(tokens)
            elif shape[1] != tokens.shape[1]:  # A decoder has a length of its own.
                tokens = self._table(shape[1])[0]
        elif len(shape) == 2 and shape[0] == tokens.numel():
            tokens = tokens.flatten()
        elif len(shape) == 2 and shape[0] * groups == tokens.numel():
            tokens = share.positions_of(tokens).flatten()
        elif len(shape) == 2 and shape[0] == lines:  # A classifier has pooled the positions.
            tokens = tokens[:, 0]
        else:
            return None
        return self._words(tokens, place, share.first_feature, shape[-1])

    def of_tile(self, shape: torch.Size, place: int, share: Share, first: int, whole: int) -> Words:
        """For some of the `whole` tokens that the lines hold when they are laid end to end."""
        tokens = self._table(self.width)[0][:, self.own]
        if tokens.numel() != whole:  # A decoder has a length of its own.
            tokens = self._table(whole // len(self.segments))[0]
        own = tokens.flatten()[first : first + shape[:-1].numel()]
        return self._words(own, place, share.first_feature, shape[-1])

    def of_routed(
        self, features: int, place: int, share: Share, tokens: Tensor, experts: Tensor
    ) -> Words:
        """For rows that each stand for one of the pass's tokens on its way through an expert."""
        keys = share.positions_of(self._table(self.width)[0][:, self.own]).flatten()
        return self._words(
            keys[tokens] * (2 * experts * _odd(place, "expert") + 1), place, 0, features
        )

    def of_attention(
        self,
        shape: torch.Size,
        place: int,
        share: Share,
        first_query: int | None,
        among: tuple[int, int] | None = None,
    ) -> Words | None:
        """For lines, heads, queries and keys. `first_query` places a block among all the tokens.

        `among` has the first of these heads and the count of their module's, if it has more.
        """
        lines, heads, queries, keys = shape
        if first_query is None and lines != len(self.segments):
            return None
        if first_query is None:
            tokens, positions = self._table(queries)[0], self._table(keys)[1]
        else:  # Its keys end where its queries do.
            tokens, positions = (table.view(lines, -1) for table in self._table(self.width))
            end = first_query + queries
            tokens, positions = tokens[:, first_query:end], positions[:, end - keys : end]
        skipped, in_module = among or (0, heads)
        first = share.head_group * in_module + skipped
        by_head = tokens[:, None] * (_stream("heads", first + heads, self.device)[first:, None] | 1)
        by_key = _stream("features", max(keys, self.width), self.device)[positions]
        return Words(_half(by_head, place, "row"), _half(by_key, place, "column")[:, None, None])

    def _words(self, tokens: Tensor, place: int, first: int, count: int) -> Words:
        return Words(_half(tokens, place, "row"), _columns(place, first, count, self.device))

    def _table(self, width: int) -> tuple[Tensor, Tensor]:
        """Each token's key, and its position in its example. Padding goes with the last one."""
        if width not in self._tables:
            keys, lines, places = iter(self.examples), [], np.arange(width)
            for lengths in self.segments:
                own = np.array([next(keys) for _ in lengths], np.uint64)
                starts = np.cumsum([0, *lengths[:-1]])
                numbers = np.searchsorted(starts, places, "right") - 1
                positions = places - starts[numbers]
                lines.append([hashed(own[numbers] + positions.astype(np.uint64)), positions])
            tokens, positions = (
                torch.from_numpy(np.stack(part).astype(np.int64)).to(self.device, non_blocking=True)
                for part in zip(*lines, strict=True)
            )
            self._tables[width] = tokens, positions
        return self._tables[width]


def kept(words: Words, rate: float) -> Tensor:
    return words.rows[..., None] * words.columns >= threshold(rate)


def threshold(rate: float) -> int:
    """The lowest word that is kept."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


@functools.lru_cache(maxsize=4096)
def _columns(place: int, first: int, count: int, device: torch.device) -> Tensor:
    """They are the same in every pass."""
    return _half(_stream("features", first + count, device)[first:], place, "column")


def _stream(name: str, count: int, device: torch.device) -> Tensor:
    return _whole_stream(name, 1 << count.bit_length(), device)[:count]


@functools.cache
def _whole_stream(name: str, count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(raw(count, "dropout", name).view(np.int64)).to(device)


def _odd(place: int, use: str) -> int:
    return (place * _MULTIPLIERS[use] >> 64) % 2**63 | 1


def _half(keys: Tensor, place: int, use: str) -> Tensor:
    """The high half of a product, which every bit of the key reaches. An odd factor loses none."""
    return (keys * _odd(place, use))[..., None].view(torch.int32)[..., 1] | 1
