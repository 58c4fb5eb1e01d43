"""The feed of stored rows, which the other feeds extend."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from isotrain.data.batches.order import RowOrder
from isotrain.data.rows import Rows
from isotrain.runtime.loader import GlobalBatch, loader_for
from isotrain.runtime.run import Run
from isotrain.support.errors import RunFailed


class RowsUnavailable(RunFailed):
    """The next step's rows cannot be read. The run can save, and resume once that is fixed."""


class Feed:
    """Gives each of its steps a batch. Every rank makes the same calls."""

    def __init__(self, run: Run, name: str, rows: Rows, order: RowOrder, steps: range) -> None:
        self.run, self.name, self.rows, self.order, self.steps = run, name, rows, order, steps

    def batch(self, step: int, save: Callable[[], None] = lambda: None) -> GlobalBatch:
        """Called for each step in turn, after the update of the step before.

        A feed that has to wait for long calls `save` first. It may raise `RowsUnavailable`, and
        `StopSignalled`.
        """
        return next(self._batches)

    def metrics(self, step: int) -> dict[str, Any]:
        return {"epoch": self.order.taken(step) / self.order.steps_per_epoch}

    def state_dict(self) -> dict[str, Any]:
        """The feed's position, for a checkpoint's manifest. For stored rows the step is enough."""
        return {}

    def summary(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        """End any process that the feed has started."""

    @cached_property
    def _batches(self) -> Iterator[GlobalBatch]:
        """Stored rows do not depend on the weights, so they load while the step before runs."""
        return loader_for(self.run, self.rows).ahead(map(self.order.step_rows, self.steps))
