"""The next-token objective, which is the base class of the other objectives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.config.sections.task import Task
from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.distributed.moe_aux_loss.by_example import balanced_by_example
from isotrain.distributed.splits.collectives import RankGroup
from isotrain.model.attention.dispatch import Forward
from isotrain.model.moe_aux_loss import takes_aux_loss_by_example
from isotrain.objectives.chunked import (
    CheckedOnce,
    ChunkedLoss,
    allows_labelled_loss,
    chunks_refused,
    fallback_note,
    labelled_loss,
    next_labels,
    why_not_chunked,
)
from isotrain.objectives.cross_entropy import Head
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run


class Objective:
    """Turns a step's batch into a summed loss. Every rank must make the same calls on it."""

    sums_positions = True  # If not, the cross-entropy gives a loss for each position.
    can_select_positions = True  # whether the output layer may get the labelled positions alone

    def __init__(self, run: Run) -> None:
        self.run = run
        self.loss_used: Literal["chunked", "labelled", "model", "task", "plugin"] = "model"

    def build_loss(self, head: dict[str, float] | None) -> Loss:
        """Called once the weights are in, before the engine is built."""
        run, loss = self.run, self._loss(head)
        if takes_aux_loss_by_example(run.description.config):
            wrap = balanced_by_example(run.model, RankGroup.of(run.grid))
            return lambda forward, batch: loss(
                wrap(run.with_boundaries(forward, batch), batch), batch
            )
        return lambda forward, batch: loss(run.with_boundaries(forward, batch), batch)

    def load_state_dict(self, state: dict[str, Tensor], identity: dict[str, str]) -> None:
        """`state` is empty for a new run. `identity` has the digests of the run's inputs."""

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def needs_initial_weights(self, feeds: Sequence[Feed]) -> bool:
        """Whether `before_training` has work to do. If so, even a resume loads those weights."""
        return False

    def before_training(self, feeds: Sequence[Feed]) -> None:
        """Called while the engine has the initial weights. It may raise `StopSignalled`."""

    def prepare(self, feed: Feed, batch: GlobalBatch) -> GlobalBatch:
        """The batch, with whatever its loss needs that is worked out before the passes."""
        return batch

    def denominator(self, batch: GlobalBatch) -> float:
        run, rows, tokens = self.run, len(batch.indices), batch.targets
        chosen = run.hook.loss_denominator(rows=rows, tokens=tokens, run=run)
        if chosen is None and batch.rollout:
            chosen = batch.rollout.denominator
        return float(run.task.denominator(rows, tokens) if chosen is None else chosen)

    def take_metrics(self, denominator: float) -> dict[str, float]:
        """What to log of all ranks' passes since the last call."""
        return {}

    def _loss(self, head: dict[str, float] | None) -> Loss:
        if self.run.plugins.implementers("compute_loss"):
            self.loss_used = "plugin"
            return self._plugin_loss
        return self._cross_entropy(head)

    def _cross_entropy(self, head: dict[str, float] | None) -> Loss:
        """The leanest cross-entropy for the model. `head` is None if it cannot be chunked."""
        run = self.run
        if head is None:
            return self._from_all_logits
        if reason := why_not_chunked(run.model):
            may_select = run.task.aligned and self.can_select_positions and not head["auxiliary"]
            if run.config.train.loss == "auto" and may_select and allows_labelled_loss(run.model):
                self.loss_used = "labelled"
                return partial(labelled_loss, run.model, summed=self.sums_positions)
            return self._fall_back(reason)
        self.loss_used = "chunked"
        multiply = run.hook.matrix_product(run=run)
        options = multiply, self.sums_positions, run.task.logit_temperature
        chunked = ChunkedLoss(run.model, run.task, Head(**head), *options)
        if run.purpose == "plan":  # A plan's tensors have no values to check.
            return chunked
        return CheckedOnce(chunked, self._fall_back, run.device)

    def _fall_back(self, reason: str) -> Loss:
        if self.run.config.train.loss == "chunked":
            raise chunks_refused(reason)
        self.run.note(fallback_note(reason))
        self.loss_used = "model"
        return self._from_all_logits

    def _from_all_logits(self, forward: Forward, batch: MicroBatch) -> Tensor:
        # Under parallel.context, the model would shift the labels within this rank's part.
        if self.run.grid.context_ranks > 1:
            return losses_from_logits(self.run.task, forward, batch).sum()
        return model_loss(forward, batch)

    def _plugin_loss(self, forward: Forward, batch: MicroBatch) -> Tensor:
        logits = self.run.task.logits(forward, batch)
        loss = self.run.hook.compute_loss(logits=logits, batch=batch, run=self.run)
        if batch.rows == 0:
            return logits.float().mean() * 0
        return model_loss(forward, batch) if loss is None else loss.float()


def model_loss(forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
    """The model's own mean loss, times the number of labelled tokens."""
    labels = batch.labels
    if batch.targets == 0:
        # The mean of nothing is NaN. One label with weight zero keeps the same graph.
        labels = labels.clone()
        labels[0, -1] = 0
    return forward(**batch.inputs, labels=labels, use_cache=False).loss.float() * batch.targets


def losses_from_logits(task: Task, forward: Forward, batch: MicroBatch) -> Tensor:
    logits = task.logits(forward, batch).float().flatten(0, 1)
    if task.logit_temperature != 1:
        logits = logits / task.logit_temperature
    return F.cross_entropy(logits, next_labels(batch).flatten(), reduction="none")
