"""The feed of a task that makes each step's rows from the current weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from isotrain.data.batches.listed_rows import ListedRows
from isotrain.data.batches.order import RowOrder
from isotrain.data.rows import Rollout, Row, Rows
from isotrain.runtime.feeds.feed import Feed, RowsUnavailable
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.policy import Policy
from isotrain.runtime.run import Run
from isotrain.runtime.shared_prompts import load_made_rows
from isotrain.support.errors import PluginError, UserError


class RolloutFeed(Feed):
    """The rows follow from the weights, the seed and the step.

    So it has a state only between steps that train on one rollout, whose weights are gone.
    """

    def __init__(
        self, run: Run, name: str, rows: Rows, order: RowOrder, steps: range, saved: Any = None
    ) -> None:
        super().__init__(run, name, rows, order, steps)
        self._rollout = _loaded(saved) if saved else Rollout([])

    def batch(self, step: int, save: Callable[[], None] = lambda: None) -> GlobalBatch:
        epoch, indices = self.order.step_rows(step)
        origins = [self.rows.origin(int(index)) for index in indices]
        if not origins:  # `data.skip` has taken the whole batch.
            self._rollout = Rollout([])
        elif (self.order.taken(step) - 1) % self.order.repeats == 0:
            stored = [self.rows.row(int(index), epoch) for index in indices]
            self._rollout = self._made(stored, Policy(self.run, self.name, step, origins))
        made = tuple(self._rollout.rows)
        named = (row.origin or f"made from the batch that starts at {origins[0]}" for row in made)
        rows = ListedRows(made, tuple(named), self.run.task)
        return replace(load_made_rows(self.run, rows), rollout=self._rollout)

    def state_dict(self) -> dict[str, Any]:
        is_midway = self.order.taken(self.run.step) % self.order.repeats
        return {"rollout": _saved(self._rollout)} if is_midway else {}

    def _made(self, stored: list[Row], policy: Policy) -> Rollout:
        run = self.run
        run.phase(f"step {run.step + 1}, making its rows")
        try:
            rollout = policy.rollout(stored)
        except UserError as error:
            raise RowsUnavailable(str(error)) from error
        # All ranks use rank 0's rows, because rewards may differ, as when they come from a server.
        rollout = run.grid.gather_objects(rollout if run.rank == 0 else None)[0]
        self._check(list(rollout.rows), len(stored))
        return rollout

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


def _saved(rollout: Rollout) -> dict[str, Any]:
    rows = [
        {
            "input_ids": row.input_ids.tolist(),
            "labels": row.labels.tolist(),
            "origin": row.origin,
            "segments": list(map(int, row.segments)),
            "values": list(map(float, row.values)),
            "token_values": None if row.token_values is None else row.token_values.tolist(),
        }
        for row in rollout.rows
    ]
    metrics = {name: list(map(float, values)) for name, values in rollout.metrics.items()}
    return {"rows": rows, "denominator": rollout.denominator, "metrics": metrics}


def _loaded(saved: dict[str, Any]) -> Rollout:
    rows = [
        Row(
            np.array(row["input_ids"]),
            np.array(row["labels"]),
            tuple(row["segments"]),
            tuple(row["values"]),
            origin=row["origin"],
            token_values=None if row["token_values"] is None else np.array(row["token_values"]),
        )
        for row in saved["rows"]
    ]
    return Rollout(rows, saved["denominator"], saved["metrics"])
