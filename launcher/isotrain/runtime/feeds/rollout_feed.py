"""The feed of a task that makes each step's rows from the current weights."""

import math
from collections.abc import Callable

import numpy as np

from isotrain.data.batches.listed_rows import ListedRows
from isotrain.data.rows import Row
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.loader import GlobalBatch, loader_for
from isotrain.runtime.policy import Policy
from isotrain.support.errors import PluginError


class RolloutFeed(Feed):
    """It has no state: the rows follow from the weights, the seed and the step."""

    def batch(self, step: int, save: Callable[[], None] = lambda: None) -> GlobalBatch:
        run = self.run
        run.phase(f"step {run.step + 1}, making its rows")
        epoch, indices = self.order.step_rows(step)
        stored = [self.rows.row(int(index), epoch) for index in indices]
        made = run.task.rollout(stored, Policy(run, self.name, step))
        # All ranks use rank 0's rows, because rewards may differ, as when they come from a server.
        made = run.grid.gather_objects(list(made) if run.rank == 0 else None)[0]
        self._check(made, len(stored))
        origin = f"made from the batch that starts at {self.rows.origin(int(indices[0]))}"
        rows = ListedRows(tuple(made), (origin,) * len(made), run.task)
        return loader_for(run, rows).load_now(np.arange(len(made)))

    def _check(self, made: list[Row], given: int) -> None:
        """The memory plan and the range of exact sums assume rows within these limits."""
        task, limit = self.run.task, self.run.config.data.seq_len or math.inf
        start = f"task={task.name}: rollout must return"
        if not all(isinstance(row, Row) for row in made):
            raise PluginError(f"{start} a list of Rows.")
        if len(made) > given * task.rollouts_per_row:
            raise PluginError(
                f"{start} at most rollouts_per_row={task.rollouts_per_row} rows for each of the "
                f"{given} that it is given, and returned {len(made)}."
            )
        if any(max(row.segments or [len(row.input_ids)]) > limit for row in made):
            raise PluginError(f"{start} examples of at most data.seq_len={limit} tokens.")
