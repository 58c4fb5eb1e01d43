"""The untrained model's log-probabilities, for the tasks that compare with it.

The run's own model computes them before its first update, on the run's layout, so there is no
second model. They are tables in `run.reference`, which every rank holds and checkpoints keep.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from isotrain.data.batches.order import Order
from isotrain.data.rows import IGNORE, Ints, Row, Rows
from isotrain.objectives.reference_file import ReferenceFile
from isotrain.objectives.scores import collecting
from isotrain.runtime.feeds import (
    Interrupted,
    SummedLoss,
    evaluation_order,
    loader,
    training_order,
)
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run
from isotrain.support.quantities import counted


@dataclass(frozen=True)
class Reference:
    """That of one set of rows. Every rank makes the same calls."""

    run: Run
    key: str
    rows: Rows
    order: Order
    steps: range  # those still to come
    micro_batch: int

    @classmethod
    def for_training(cls, run: Run, rows: Rows, micro_batch: int) -> "Reference":
        steps = range(run.step + 1, run.steps + 1)
        return cls(run, "train", rows, training_order(run, rows), steps, micro_batch)

    @classmethod
    def for_evaluation(cls, run: Run, name: str, rows: Rows, micro_batch: int) -> "Reference":
        order = evaluation_order(run, rows)
        steps = range(1, order.steps_per_epoch + 1)
        return cls(run, f"eval/{name}", rows, order, steps, micro_batch)

    def missing(self) -> Iterator[Ints]:
        """The rows that lack their scores, batch by batch as the steps will take them."""
        if not self.run.task.needs_reference:
            return
        lacking = self._table(self.key)[:, 0].isnan().numpy()
        # Twice an epoch's steps hold a whole epoch.
        for step in self.steps[: 2 * self.order.steps_per_epoch]:
            _, indices = self.order.step_rows(step)
            if len(indices := indices[lacking[indices]]):
                lacking[indices] = False
                yield indices

    def compute(self, indices: Ints, summed_loss: SummedLoss) -> None:
        """The model must still have its initial weights."""
        self._table(self.key)[indices] = self._scores(self.rows, indices, summed_loss)
        if self.run.task.has_baseline:
            scores = self._scores(self._baseline_rows, indices, summed_loss)
            self._table(f"baseline/{self.key}")[indices] = scores

    def attached(self, batch: GlobalBatch, summed_loss: SummedLoss) -> GlobalBatch:
        """The batch, whose micro-batches now carry their examples' reference and the baseline."""
        if not self.run.task.needs_reference:
            return batch
        baseline, table = 0.0, self._table(self.key)[batch.indices]
        if self.run.task.has_baseline:
            scores = self._scores(self._baseline_rows, batch.indices, summed_loss)
            baseline = (scores - self._table(f"baseline/{self.key}")[batch.indices]).mean().item()
        micro_batches = [
            replace(one, reference=tuple(table[positions].flatten().tolist()), baseline=baseline)
            for one, positions in zip(batch.micro_batches, batch.positions, strict=True)
        ]
        return replace(batch, micro_batches=micro_batches)

    def _table(self, key: str) -> Tensor:
        if key not in self.run.reference:
            shape = (len(self.rows), self.run.task.examples_per_row)
            self.run.reference[key] = torch.full(shape, torch.nan, dtype=torch.float64)
        return self.run.reference[key]

    def _scores(self, rows: Rows, indices: Ints, summed_loss: SummedLoss) -> Tensor:
        """The present model's log-probabilities of these rows, on every rank."""
        run = self.run
        (batch,) = loader(run, rows, self.micro_batch).ahead([(0, indices)])
        with collecting(run) as collected:
            summed_loss(batch.micro_batches)
        scores = torch.zeros(len(indices), run.task.examples_per_row, dtype=torch.float64)
        if run.grid.counts_loss and collected:
            own = [position for positions in batch.positions for position in positions]
            scores[own] = torch.cat(collected).cpu()
        return scores.new_tensor(run.grid.add_up(*scores.flatten().tolist())).view_as(scores)

    @cached_property
    def _baseline_rows(self) -> Rows:
        return _BaselineRows(self.run, self.rows, self.order)


def references(
    run: Run, train: Rows | None, sets: Mapping[str, Rows], size: int
) -> list[Reference]:
    held_out = [Reference.for_evaluation(run, name, rows, size) for name, rows in sets.items()]
    return [Reference.for_training(run, train, size), *held_out] if train else held_out


def compute_missing(
    run: Run,
    wanted: list[Reference],
    summed_loss: SummedLoss,
    stop_requested: Callable[[], bool] = lambda: False,
    file: ReferenceFile | None = None,
) -> None:
    batches = [(reference, indices) for reference in wanted for indices in reference.missing()]
    if batches and run.rank == 0:
        rows = sum(len(indices) for _, indices in batches)
        run.note(f"Computing the reference's log-probabilities for {counted(rows, 'row')}.")
    for number, (reference, indices) in enumerate(batches, 1):
        run.phase(f"reference batch {number} of {len(batches)}")
        reference.compute(indices, summed_loss)
        (stopped,) = run.grid.any(stop_requested())
        if file:
            file.save(only_if_due=not stopped and number < len(batches))
        if stopped:
            raise Interrupted


class _BaselineRows:
    """The task's baseline row for each row. A row keeps its neighbour, and so its reference."""

    def __init__(self, run: Run, rows: Rows, order: Order) -> None:
        self._task, self._rows = run.task, rows
        self._limit = run.data.seq_len if run.data else None
        self._neighbours = np.empty(len(rows), np.int64)
        for step in range(1, order.steps_per_epoch + 1):
            _, indices = order.step_rows(step)
            self._neighbours[indices] = np.roll(indices, 1)

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int, epoch: int = 0) -> Row:
        neighbour = self._rows.row(int(self._neighbours[index]))
        row = self._task.baseline_row(self._rows.row(index), neighbour)
        return Row(row.input_ids[: self._limit], row.labels[: self._limit])

    def lengths(self, indices: Ints) -> Ints:
        return np.array([len(self.row(index).input_ids) for index in indices])

    def targets(self, indices: Ints) -> Ints:
        return np.array([(self.row(index).labels[1:] != IGNORE).sum() for index in indices])

    def origin(self, index: int) -> str:
        return self._rows.origin(index)
