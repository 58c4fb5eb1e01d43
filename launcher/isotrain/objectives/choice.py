"""A micro-batch's summed loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.distributed.splits.collectives import Peers
from isotrain.distributed.splits.moe_aux_loss import balanced_by_example, is_balanced
from isotrain.objectives.chunked import ChunkedLoss, labelled_loss, obstacle, takes_any_positions
from isotrain.objectives.cross_entropy import Head
from isotrain.objectives.distillation import compared_whole, taught_loss
from isotrain.objectives.scores import losses_from_logits, scored_loss
from isotrain.objectives.task_loss import task_loss
from isotrain.runtime.run import Run
from isotrain.support.errors import UserError


def build_loss(run: Run, head: dict[str, float] | None) -> Loss:
    """Called once the weights are in, before the engine is built."""
    loss = _choose_loss(run, head)
    if is_balanced(run.description.config):
        wrap = balanced_by_example(run.model, Peers.of(run.grid))
        return lambda forward, batch: loss(wrap(run.with_boundaries(forward, batch), batch), batch)
    return lambda forward, batch: loss(run.with_boundaries(forward, batch), batch)


def _choose_loss(run: Run, head: dict[str, float] | None) -> Loss:
    if run.task.takes_logits:
        run.loss_used = "task"
        return partial(task_loss, run)
    if run.task.takes_scores:
        return partial(scored_loss, run, _cross_entropy(run, head))
    if run.task.has_teacher:
        return partial(taught_loss, run, _cross_entropy(run, head))
    if run.plugins.implementers("compute_loss"):
        run.loss_used = "plugin"
        return partial(_plugin_loss, run)
    return _cross_entropy(run, head)


def _cross_entropy(run: Run, head: dict[str, float] | None) -> Loss:
    """It is summed, unless the task takes scores. With a teacher, the task's loss replaces it."""
    task, summed = run.task, not run.task.takes_scores
    if head is None:
        return _from_all_logits(run)
    if reason := obstacle(run.model):
        may_select = run.config.train.loss == "auto" and task.aligned and not task.has_teacher
        if may_select and not head["auxiliary"] and takes_any_positions(run.model):
            run.loss_used = "labelled"
            return partial(labelled_loss, run.model, summed=summed)
        return _fall_back(run, reason)
    run.loss_used = "chunked"
    multiply = run.hook.matrix_product(run=run)
    chunked = ChunkedLoss(run.model, task, Head(**head), multiply, summed)
    # A plan's tensors have no values to check.
    return chunked if run.purpose == "plan" else _CheckedOnce(run, chunked)


def refusal(reason: str) -> UserError:
    return UserError(f"train.loss=chunked cannot work here: {reason}. Use auto or model.")


def fallback_note(reason: str) -> str:
    return f"The model's own loss is used, which holds all the logits: {reason}."


def model_loss(forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
    """The model's own mean loss, times the tokens that it is the mean of."""
    labels = batch.labels
    if batch.targets == 0:
        # The mean of nothing is NaN. One label with weight zero keeps the same graph.
        labels = labels.clone()
        labels[0, -1] = 0
    return forward(**batch.inputs, labels=labels, use_cache=False).loss.float() * batch.targets


def _fall_back(run: Run, reason: str) -> Loss:
    if run.config.train.loss == "chunked":
        raise refusal(reason)
    run.note(fallback_note(reason))
    return _from_all_logits(run)


def _from_all_logits(run: Run) -> Loss:
    run.loss_used = "model"
    if run.task.has_teacher:
        return compared_whole
    if run.task.takes_scores:
        return partial(losses_from_logits, run.task)
    if run.grid.context_ranks > 1:  # The model would shift the labels within this rank's part.
        return lambda forward, batch: losses_from_logits(run.task, forward, batch).sum()
    return model_loss


class _CheckedOnce:
    """The chunked loss, if the first micro-batch bears out what the probe found."""

    def __init__(self, run: Run, chunked: ChunkedLoss) -> None:
        self._run, self._chunked = run, chunked
        self._settled: Loss | None = None

    def __call__(self, forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
        if self._settled is None:
            reason = obstacle(self._run.model)  # a plugin may have added hooks since
            if reason is None and (loss := self._try(forward, batch)) is not None:
                self._settled = self._chunked
                return loss
            reason = reason or "the model changes its logits after the output layer"
            self._settled = _fall_back(self._run, reason)
        return self._settled(forward, batch)

    def _try(self, forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor | None:
        """A pass that fails leaves the random state as it was, for the one that replaces it."""
        generators = [torch.default_generator]
        if self._run.device.type == "cuda":
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        states = [generator.get_state() for generator in generators]
        loss = self._chunked.checked(forward, batch)
        if loss is None:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        return loss


def _plugin_loss(run: Run, forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
    logits = run.task.logits(forward, batch)
    loss = run.hook.compute_loss(logits=logits, batch=batch, run=run)
    if batch.rows == 0:
        return logits.float().mean() * 0
    return model_loss(forward, batch) if loss is None else loss.float()
