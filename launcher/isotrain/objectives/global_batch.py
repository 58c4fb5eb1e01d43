"""The objective of a loss in which each row depends on the whole global batch.

This is gradient caching (Gao et al., 2021). A first pass keeps nothing but each example's output.
Every rank then computes the loss over all of them, and its gradient for each output. The second
pass sends that gradient through the model, one micro-batch at a time.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from isotrain.data.batches.collate import Loss, MicroBatch, to_device
from isotrain.data.rows import Row
from isotrain.distributed.splits.random_streams import seed_torch
from isotrain.model.attention.dispatch import Forward
from isotrain.objectives.objective import Objective
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run
from isotrain.support.errors import PluginError
from isotrain.support.randomness import seed_of


@dataclass(frozen=True)
class _Share:
    """A micro-batch's part of the global batch's loss."""

    loss: Tensor
    gradient: Tensor | None  # for its examples' outputs; None in an evaluation


class FromGlobalBatch(Objective):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._outputs: list[Tensor] | None = None  # It is a list only during a first pass.
        self._sums: Counter[str] = Counter()  # of a step, or of all the batches of an evaluation
        self._trains = False
        self._of_set: list[tuple[Tensor, list[Row]]] = []  # a held-out set's batches so far

    def build_loss(self, head: dict[str, float] | None) -> Loss:
        run, loss = self.run, super().build_loss(head)

        def seeded(forward: Forward, batch: MicroBatch) -> Tensor:
            # A GPU's fused attention draws its own dropout masks, which both passes must share.
            if run.purpose == "train":
                seed_torch(
                    seed_of("pass", run.config.train.seed, run.step, str(batch.examples[:1]))
                )
            return loss(forward, batch)

        return seeded

    def prepare(self, feed: Feed, batch: GlobalBatch) -> GlobalBatch:
        run, trains = self.run, feed.name == "train"
        if trains or self._trains:
            self._sums = Counter()
        self._trains = trains
        if not len(batch.indices):  # `data.skip` has left the step without rows.
            return batch
        rows = [batch.rows.row(int(index), batch.epoch) for index in batch.indices]
        firsts = list(accumulate((len(row.segments) or 1 for row in rows), initial=0))
        places = [[firsts[row] + k for row, k in part.examples] for part in batch.micro_batches]
        outputs = self._all_outputs(batch, places, trains).requires_grad_(trains)
        sums = dict(run.task.loss_from_batch(outputs, rows))
        if (losses := sums.pop("loss")).shape != (len(rows),):
            raise PluginError(f"task={run.task.name}: loss_from_batch must give each row a loss.")
        gradient = torch.autograd.grad(losses.sum(), outputs)[0].cpu() if trains else None
        self._sums.update({name: _on_host(total) for name, total in sums.items()})
        if not trains:
            self._add_to_set(feed, outputs, rows)
        losses, micro_batches = losses.detach().double().cpu(), []
        for part, positions, own in zip(batch.micro_batches, batch.positions, places, strict=True):
            share = _Share(losses[positions].sum(), None if gradient is None else gradient[own])
            micro_batches.append(replace(part, prepared=share))
        return replace(batch, micro_batches=micro_batches)

    def take_metrics(self, denominator: float) -> dict[str, float]:
        """Every rank has the sums of the whole batch. A step that is retried logs them again."""
        metrics = self.run.task.metrics(self._sums, denominator) if self._sums else {}
        if not self._trains:
            self._sums = Counter()
        return metrics

    def _all_outputs(self, batch: GlobalBatch, places: list[list[int]], trains: bool) -> Tensor:
        run, outputs = self.run, list[Tensor]()
        self._outputs = outputs
        run.engine.evaluate(batch.micro_batches, dropout=trains)
        self._outputs = None
        own = [place for of_part in places for place in of_part]
        by_rank = run.grid.gather_objects((own, torch.cat(outputs).cpu()) if own else None)
        numbers, values = zip(*filter(None, by_rank), strict=True)
        order = torch.tensor([number for of_rank in numbers for number in of_rank]).argsort()
        return torch.cat(values)[order].to(run.device)

    def _add_to_set(self, feed: Feed, outputs: Tensor, rows: list[Row]) -> None:
        self._of_set.append((outputs, rows))
        if len(self._of_set) == len(feed.steps):
            batches, self._of_set = self._of_set, []
            whole = torch.cat([part for part, _ in batches])
            sums = self.run.task.sums_over_set(whole, [row for _, rows in batches for row in rows])
            self._sums.update({name: _on_host(total) for name, total in sums.items()})

    def _loss(self, head: dict[str, float] | None) -> Loss:
        self.loss_used = "task"
        return self._pass

    def _pass(self, forward: Forward, batch: MicroBatch) -> Tensor:
        share, device = batch.prepared, batch.labels.device
        if share and share.gradient is None:
            return to_device(share.loss, device)
        outputs = self.run.task.logits(forward, batch).float()
        if self._outputs is not None and batch.rows:
            self._outputs.append(outputs.clone())  # A view would keep all the hidden states.
        if share is None or not batch.rows:
            return outputs.sum() * 0
        pull = (outputs * to_device(share.gradient, device)).sum()
        return (pull - pull.detach()) + to_device(share.loss, device).float()


def _on_host(total: Tensor | float) -> Tensor | float:
    value = torch.as_tensor(total).detach().double().cpu()
    return value if value.dim() else value.item()
