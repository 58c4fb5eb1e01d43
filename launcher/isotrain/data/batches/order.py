"""Which rows each step trains on: a pure function of seed, epoch and position."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from isotrain.config.schema import Config
from isotrain.data.rows import ENDLESS, Ints, PreparedData
from isotrain.support.randomness import permuted

_ROWS_AT_ONCE = 4096  # Shuffling this many positions is as fast as shuffling a few.


@dataclass(frozen=True)
class RowOrder:
    rows: int
    global_batch: int
    seed: int
    shuffle: bool
    repeats: int = 1  # how many steps in a row train on one batch
    # For a branch: after this step, the order goes on from this row, counted over all epochs.
    start: tuple[int, int] = (0, 0)
    dropped: frozenset[int] = frozenset()

    @classmethod
    def for_training(cls, data: PreparedData, config: Config) -> "RowOrder":
        train, start = config.train, config.run.branch_place or (0, 0)
        if data.stream:  # It shuffles its own rows.
            return cls(ENDLESS, train.global_batch, 0, False, start=start)
        shuffled = train.seed, config.data.shuffle, config.task.steps_per_rollout
        return cls(len(data.train), train.global_batch, *shuffled, start, data.dropped)

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_over(self.rows)

    def taken(self, step: int) -> int:
        """How many steps into the data this step ends. Only in a branch is that another number."""
        first_step, first_row = self.start
        epoch, row = divmod(first_row, self.rows)
        at_start = (epoch + 1) * self.steps_per_epoch - self._steps_over(self.rows - row)
        return at_start + step - first_step

    def position(self, step: int) -> int:
        """The rows that are used up after this step, over all epochs."""
        if step == self.start[0]:
            return self.start[1]
        epoch, row = self._first_row(step)
        return epoch * self.rows + min(row + self.global_batch, self.rows)

    def steps_for(self, epochs: float) -> int:
        # Rounding first keeps 0.1 * 30 from becoming 4 steps.
        return max(1, math.ceil(round(epochs * self.steps_per_epoch, 9)) - self.taken(0))

    def is_due(self, step: int, every: int | None, per_epoch: int | None) -> bool:
        """Whether this step is a multiple of `every`, or ends one of an epoch's equal parts."""
        if every and step % every == 0:
            return True
        parts, taken = per_epoch or 0, self.taken(step)
        return parts * taken // self.steps_per_epoch > parts * (taken - 1) // self.steps_per_epoch

    def epoch_rows(self, epoch: int) -> Ints:
        return self._rows_at(epoch, 0, self.rows)

    def step_rows(self, step: int) -> tuple[int, Ints]:
        """The epoch (from 0) and the rows of a step (from 1). An epoch's last may be short."""
        epoch, start = self._first_row(step)
        first, offset = start - start % _ROWS_AT_ONCE, start % _ROWS_AT_ONCE
        stop = min(first + _ROWS_AT_ONCE + self.global_batch, self.rows)
        rows = _cached_rows(self, epoch, first, stop)[offset : offset + self.global_batch]
        return epoch, rows[~np.isin(rows, list(self.dropped))] if self.dropped else rows.copy()

    def _steps_over(self, rows: int) -> int:
        return -(-rows // self.global_batch) * self.repeats

    def _first_row(self, step: int) -> tuple[int, int]:
        epoch, steps = divmod(self.taken(step) - 1, self.steps_per_epoch)
        first_epoch, row = divmod(self.start[1], self.rows)
        if epoch == first_epoch:
            steps = step - 1 - self.start[0]
        else:
            row = 0
        return epoch, row + steps // self.repeats * self.global_batch

    def _rows_at(self, epoch: int, start: int, stop: int) -> Ints:
        positions = np.arange(start, stop, dtype=np.int64)
        if not self.shuffle:
            return positions
        return permuted(positions, self.rows, "order", self.seed, epoch)


_cached_rows = functools.lru_cache(maxsize=2)(RowOrder._rows_at)
