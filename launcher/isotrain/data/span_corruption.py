"""T5's span corruption, drawn as each row is read.

How many tokens and spans are masked follows from a row's length, so the index knows every
length and target count. Where the spans fall is a function of seed, epoch and row.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.task import Task
from isotrain.data.added_tokens import add_tokens_override
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.rows import Ints, Row
from isotrain.data.store import JoinedStore, StoredRows
from isotrain.support.errors import UserError
from isotrain.support.randomness import raw


@dataclass(frozen=True)
class Noise:
    density: float
    span: float
    sentinels: tuple[int, ...]
    input_frame: tuple[list[int], list[int]]  # the special tokens before and after
    target_frame: tuple[list[int], list[int]]

    def amounts(self, tokens: Any) -> tuple[Ints, Ints]:
        """How many tokens are masked in texts of these lengths, and in how many spans."""
        masked = np.maximum(1, np.minimum(np.rint(tokens * self.density), tokens - 1))
        spans = np.maximum(1, np.minimum(np.rint(masked / self.span), tokens - masked))
        return masked.astype(np.int64), spans.astype(np.int64)

    def input_lengths(self, tokens: Any) -> Ints:
        masked, spans = self.amounts(tokens)
        return np.asarray(tokens - masked + spans + sum(map(len, self.input_frame)))

    def target_lengths(self, tokens: Any) -> Ints:
        masked, spans = self.amounts(tokens)
        return masked + spans + sum(map(len, self.target_frame))

    def text_length(self, seq_len: int) -> int:
        """The most tokens of text whose input and target both fit in `seq_len`."""

        def longer_side(tokens: int) -> int:
            return int(max(self.input_lengths(tokens), self.target_lengths(tokens)))

        return bisect_right(range(1, 2 * seq_len + 1), seq_len, key=longer_side)

    def corrupt(self, text: Ints, *key: int) -> Row:
        masked, spans = map(int, self.amounts(len(text)))
        kept_lengths = _partition(len(text) - masked, spans, "kept spans", *key)
        masked_lengths = _partition(masked, spans, "masked spans", *key)
        inputs, targets = list(self.input_frame[0]), list(self.target_frame[0])
        at = 0
        for sentinel, kept, hidden in zip(
            self.sentinels, kept_lengths, masked_lengths, strict=False
        ):
            inputs += [*text[at : at + kept].tolist(), sentinel]
            targets += [sentinel, *text[at + kept : at + kept + hidden].tolist()]
            at += kept + hidden
        return Row(
            np.array(inputs + self.input_frame[1], np.int64),
            np.array(targets + self.target_frame[1], np.int64),
        )


def _partition(total: int, parts: int, *key: int | str) -> list[int]:
    """`parts` lengths that add up to `total`, with each way to cut equally likely."""
    cuts = np.argsort(raw(max(0, total - 1), *key), kind="stable")[: parts - 1] + 1
    return list(np.diff([0, *np.sort(cuts), total]).tolist())


def noise_for(task: Task, data: DataConfig, vocabulary: Vocabulary | None, seq_len: int) -> Any:
    """The task's own noise, which has the public methods of `Noise`, or else T5's."""
    if vocabulary and (own := task.noise(data, vocabulary.tokenizer, vocabulary.input_frame)):
        return own
    if vocabulary is None:
        raise UserError(
            f"task={task.name} needs a tokenizer's special tokens, and the model's folder "
            "holds no tokenizer. Name one with model.tokenizer=ID_OR_FOLDER."
        )
    known = vocabulary.tokenizer.get_vocab()
    ids = (known.get(f"<extra_id_{n}>", known.get(f"▁<extra_id_{n}>")) for n in count())
    sentinels = tuple(takewhile(lambda id_: id_ is not None, ids))
    frames = (vocabulary.input_frame, vocabulary.target_frame)
    noise = Noise(data.noise_density, data.noise_span, sentinels, *frames)
    length = noise.text_length(seq_len)
    if length < 2:
        raise UserError(f"data.seq_len={seq_len} is too short for span corruption. Use 8 or more.")
    needed = int(noise.amounts(np.arange(1, length + 1))[1].max())
    if needed > len(sentinels):
        override = add_tokens_override([f"<extra_id_{{0..{max(needed, 100) - 1}}}>"])
        raise UserError(
            f"Span corruption at data.seq_len={seq_len} needs {needed} tokens named <extra_id_N>, "
            f"and the tokenizer has {len(sentinels)}. Add them with {override}."
        )
    return noise


class CorruptedRows(StoredRows):
    def __init__(
        self, stores: Sequence[JoinedStore], folder: Path, noise: Noise, seed: int
    ) -> None:
        super().__init__(stores, folder)
        self._noise, self._seed = noise, seed

    def lengths(self, indices: Ints) -> Ints:
        return self._noise.input_lengths(super().lengths(indices))

    def targets(self, indices: Ints) -> Ints:
        return self._noise.target_lengths(super().lengths(indices))

    def row(self, index: int, epoch: int = 0) -> Row:
        return self._noise.corrupt(super().row(index).input_ids, self._seed, epoch, index)
