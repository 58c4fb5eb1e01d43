"""The objectives whose loss is a task's own, and the metrics from its other sums."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.model.attention.dispatch import Forward
from isotrain.objectives.objective import Objective
from isotrain.runtime.run import Run


class TaskObjective(Objective):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sums: dict[str, Any] = {}
        self._has_rows = False  # `data.skip` may leave a step without any.

    def take_metrics(self, denominator: float) -> dict[str, float]:
        local_sums = {
            name: total.cpu() if total.dim() else total.item() for name, total in self._sums.items()
        }
        self._sums = {}
        sums: Counter[str] = Counter()
        # They are gathered by name, since a rank that computed no loss does not know the names.
        by_rank = self.run.grid.gather_objects(local_sums if self._has_rows else None)
        self._has_rows = False
        for of_rank in by_rank:
            sums.update(of_rank)
        return self.run.task.metrics(sums, denominator) if by_rank != [None] * len(by_rank) else {}

    def _keep_sums(self, returned: Mapping[str, Tensor]) -> Tensor:
        """Return a micro-batch's loss, and keep its other sums for `take_metrics`."""
        sums = dict(returned)
        loss = sums.pop("loss").float()
        if self.run.grid.counts_loss and self.run.purpose != "plan":
            add_sums(self._sums, sums)
            self._has_rows = True
        return loss


class FromLogits(TaskObjective):
    def _loss(self, head: dict[str, float] | None) -> Loss:
        self.loss_used = "task"
        return self._task_loss

    def _task_loss(self, forward: Forward, batch: MicroBatch) -> Tensor:
        logits = self.run.task.logits(forward, batch)
        if batch.rows == 0:
            return logits.float().mean() * 0
        return self._keep_sums(self.run.task.loss(logits, batch, self.run))


def add_sums(totals: dict[str, Any], sums: Mapping[str, torch.Tensor]) -> None:
    for name, value in sums.items():
        # The sums stay tensors, since reading a value would wait for the GPU.
        totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach().double()
