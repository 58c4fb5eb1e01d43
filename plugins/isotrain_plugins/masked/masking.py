"""BERT's masks, drawn as each row is read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from isotrain import IGNORE, Row, UserError

_MASKED, _REPLACED = 0.8, 0.1  # of the chosen tokens; the others stay as they are


@dataclass(frozen=True)
class Masking:
    """How many tokens are chosen follows from the length, so the index knows each row's count."""

    density: float
    mask_id: int
    vocabulary: int
    special_ids: tuple[int, ...]
    frame: tuple[list[int], list[int]]

    def text_length(self, seq_len: int) -> int:
        if (length := seq_len - sum(map(len, self.frame))) < 2:
            raise UserError(f"data.seq_len={seq_len} is too short for task=masked. Use 8 or more.")
        return length

    def input_lengths(self, tokens: Any) -> Any:
        return tokens + sum(map(len, self.frame))

    def target_lengths(self, tokens: Any) -> Any:
        return np.maximum(1, np.rint(tokens * self.density)).astype(np.int64)

    def corrupt(self, text: Any, seed: int, epoch: int, index: int) -> Row:
        from isotrain import seeded_uniform  # It imports torch, and the launcher loads this class.

        count, (before, after) = int(self.target_lengths(len(text))), self.frame
        order, fate, other = seeded_uniform((3, len(text)), seed, f"masks {epoch} {index}").numpy()
        # A special token, such as the one for unknown text, is chosen only if nothing else is left.
        chosen = np.argsort(order + np.isin(text, self.special_ids), kind="stable")[:count]
        replacements = self._plain_ids[
            (other * len(self._plain_ids)).astype(int) % len(self._plain_ids)
        ]
        shown = np.select(
            [fate < _MASKED, fate < _MASKED + _REPLACED], [self.mask_id, replacements], text
        )
        ids = np.array([*before, *text, *after], np.int64)
        labels = np.full_like(ids, IGNORE)
        ids[chosen + len(before)], labels[chosen + len(before)] = shown[chosen], text[chosen]
        return Row(ids, labels)

    @cached_property
    def _plain_ids(self) -> Any:
        return np.setdiff1d(np.arange(self.vocabulary), self.special_ids)
