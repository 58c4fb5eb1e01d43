"""A task's own loss, and the metrics that follow from the other sums that it returns."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from isotrain.data.batches.collate import MicroBatch
from isotrain.runtime.run import Run

_STATE = "isotrain.task_sums"


def task_loss(run: Run, forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
    logits = run.task.logits(forward, batch)
    if batch.rows == 0:
        return logits.float().mean() * 0
    return keep_sums(run, run.task.loss(logits, batch, run))


def keep_sums(run: Run, returned: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return a micro-batch's loss, and keep its other sums for `take_metrics`."""
    sums, kept = dict(returned), run.state(_STATE)
    loss = sums.pop("loss").float()
    if run.grid.counts_loss and run.purpose != "plan":
        add_sums(kept, sums)
    return loss


def add_sums(totals: dict[str, Any], sums: Mapping[str, torch.Tensor]) -> None:
    for name, value in sums.items():
        # They stay tensors, since reading one would wait for a GPU.
        totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach().double()


def take_metrics(run: Run, denominator: float, prefix: str = "") -> dict[str, float]:
    """The task's metrics over all ranks' passes since the last call. Every rank must call this."""
    if not run.task.has_own_loss:
        return {}
    kept = run.state(_STATE)
    own = {name: value.cpu() if value.dim() else value.item() for name, value in kept.items()}
    kept.clear()
    sums: Counter[str] = Counter()
    for one in run.grid.gather_objects(own):  # a rank that computed no loss does not know the names
        sums.update(one)
    return {prefix + name: value for name, value in run.task.metrics(sums, denominator).items()}
