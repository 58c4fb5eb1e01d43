"""Which rows each step trains on: a pure function of seed, epoch and position."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from isotrain.config.schema import Config
from isotrain.data.rows import Ints
from isotrain.support.randomness import permuted

_ROWS_AT_ONCE = 4096  # Shuffling this many positions is as fast as shuffling a few.


@dataclass(frozen=True)
class RowOrder:
    rows: int
    global_batch: int
    seed: int
    shuffle: bool
    repeats: int = 1  # how many steps in a row train on one batch

    @classmethod
    def for_training(cls, rows: int, config: Config) -> "RowOrder":
        train, repeats = config.train, config.task.steps_per_rollout
        return cls(rows, train.global_batch, train.seed, config.data.shuffle, repeats)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.global_batch) * self.repeats

    def steps_for(self, epochs: float) -> int:
        # Rounding first keeps 0.1 * 30 from becoming 4 steps.
        return max(1, math.ceil(round(epochs * self.steps_per_epoch, 9)))

    def is_due(self, step: int, every: int | None, per_epoch: int | None) -> bool:
        """Whether this step is a multiple of `every`, or ends one of an epoch's equal parts."""
        if every and step % every == 0:
            return True
        parts = per_epoch or 0
        return parts * step // self.steps_per_epoch > parts * (step - 1) // self.steps_per_epoch

    def epoch_rows(self, epoch: int) -> Ints:
        return self._rows_at(epoch, 0, self.rows)

    def step_rows(self, step: int) -> tuple[int, Ints]:
        """The epoch (from 0) and the rows of a step (from 1). An epoch's last may be short."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        start = batch // self.repeats * self.global_batch
        span = math.ceil(_ROWS_AT_ONCE / self.global_batch) * self.global_batch
        first, offset = start - start % span, start % span
        ahead = _cached_rows(self, epoch, first, min(first + span, self.rows))
        return epoch, ahead[offset : offset + self.global_batch].copy()

    def _rows_at(self, epoch: int, start: int, stop: int) -> Ints:
        positions = np.arange(start, stop, dtype=np.int64)
        if not self.shuffle:
            return positions
        return permuted(positions, self.rows, "order", self.seed, epoch)


_cached_rows = functools.lru_cache(maxsize=2)(RowOrder._rows_at)
