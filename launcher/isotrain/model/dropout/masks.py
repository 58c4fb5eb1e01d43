"""One forward pass's dropout masks, as functions of each token's key and of the call site.

Each token and each feature gets a random 32-bit number, and a value is kept if their product, in
32 bits, is high enough. That takes two operations per value, and no state that a layout can change.
`site` is a hash that identifies the dropout call within the model.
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
    """Under tensor parallelism, which slice of the unsplit activations a module sees."""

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
    examples: Sequence[int]  # each example's key, line after line
    segments: Sequence[Sequence[int]]  # each line's examples' lengths
    width: int
    device: torch.device
    # This rank's slice of the sequence under context parallelism.
    local_positions: slice = field(default_factory=lambda: slice(None))
    _tables: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @functools.cached_property
    def joined(self) -> "Masks":
        """The same tokens' masks, for one line that has no padding."""
        lengths = [length for line in self.segments for length in line]
        return Masks(self.examples, [lengths], sum(lengths), self.device)

    def of_features(self, shape: torch.Size, site: int, share: Share) -> Words | None:
        """Random words for lines, positions and features. None for a shape that is unknown."""
        lines, groups = len(self.segments), share.position_group[1]
        tokens = self._local_keys()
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
        return self._words(tokens, site, share.first_feature, shape[-1])

    def of_tile(self, shape: torch.Size, site: int, share: Share, first: int, whole: int) -> Words:
        """For a tile that starts at token `first`, of the `whole` tokens in the flattened lines."""
        tokens = self._local_keys()
        if tokens.numel() != whole:  # A decoder has a length of its own.
            tokens = self._table(whole // len(self.segments))[0]
        tile = tokens.flatten()[first : first + shape[:-1].numel()]
        return self._words(tile, site, share.first_feature, shape[-1])

    def of_routed(
        self, features: int, site: int, share: Share, tokens: Tensor, experts: Tensor
    ) -> Words:
        """For rows that each stand for one of the pass's tokens on its way through an expert."""
        keys = share.positions_of(self._local_keys()).flatten()
        by_expert = keys[tokens] * (2 * experts * _odd_factor(site, "expert") + 1)
        return self._words(by_expert, site, 0, features)

    def of_attention(
        self,
        shape: torch.Size,
        site: int,
        share: Share,
        first_query: int | Tensor | None,
        among: tuple[int, int] | None = None,
    ) -> Words | None:
        """For lines, heads, queries and keys. `first_query` is the token at which a block starts.

        For only some of a module's heads, `among` is the first head and the module's head count.
        """
        lines, heads, queries, keys = shape
        if first_query is None and lines != len(self.segments):
            return None
        if first_query is None:
            tokens, positions = self._table(queries)[0], self._table(keys)[1]
        elif isinstance(first_query, Tensor):
            tokens, positions = (table.flatten()[first_query] for table in self._table(self.width))
        else:  # A block's keys end where its queries do.
            tokens, positions = (table.view(lines, -1) for table in self._table(self.width))
            end = first_query + queries
            tokens, positions = tokens[:, first_query:end], positions[:, end - keys : end]
        skipped, in_module = among or (0, heads)
        first = share.head_group * in_module + skipped
        by_head = tokens[:, None] * (_stream("heads", first + heads, self.device)[first:, None] | 1)
        by_key = _stream("features", max(keys, self.width), self.device)[positions]
        return Words(_hash32(by_head, site, "row"), _hash32(by_key, site, "column")[:, None, None])

    def _words(self, tokens: Tensor, site: int, first: int, count: int) -> Words:
        return Words(_hash32(tokens, site, "row"), _columns(site, first, count, self.device))

    def _local_keys(self) -> Tensor:
        return self._table(self.width)[0][:, self.local_positions]

    def _table(self, width: int) -> tuple[Tensor, Tensor]:
        """Each token's key and position in its example. Padding extends a line's last example."""
        if width not in self._tables:
            keys, lines, offsets = iter(self.examples), [], np.arange(width)
            for lengths in self.segments:
                line_keys = np.array([next(keys) for _ in lengths], np.uint64)
                starts = np.cumsum([0, *lengths[:-1]])
                numbers = np.searchsorted(starts, offsets, "right") - 1
                positions = offsets - starts[numbers]
                lines.append([hashed(line_keys[numbers] + positions.astype(np.uint64)), positions])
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
def _columns(site: int, first: int, count: int, device: torch.device) -> Tensor:
    """The features' numbers, which are the same in every pass."""
    return _hash32(_stream("features", first + count, device)[first:], site, "column")


def _stream(name: str, count: int, device: torch.device) -> Tensor:
    return _whole_stream(name, 1 << count.bit_length(), device)[:count]


@functools.cache
def _whole_stream(name: str, count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(raw(count, "dropout", name).view(np.int64)).to(device)


def _odd_factor(site: int, use: str) -> int:
    return (site * _MULTIPLIERS[use] >> 64) % 2**63 | 1


def _hash32(keys: Tensor, site: int, use: str) -> Tensor:
    """A multiplicative hash: the high 32 bits of the product depend on every bit of the key.

    The result is odd, so that multiplying by it loses no bits of the other factor.
    """
    return (keys * _odd_factor(site, use))[..., None].view(torch.int32)[..., 1] | 1
