"""The objective of a task that compares the model's logits with a teacher's, chunk by chunk."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isotrain.config.sections.task import Task
from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.model.attention.dispatch import Forward
from isotrain.objectives.chunked import next_labels
from isotrain.objectives.cross_entropy import LossInputs, chunk_logits
from isotrain.objectives.frozen_model import FrozenOutput, labelled_positions, whole_vocabulary
from isotrain.objectives.task_loss import TaskObjective, add_sums
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.loader import GlobalBatch
from isotrain.support.devices import kernel_device

# A task gets a chunk in pieces, since autograd keeps several tensors of the size that it is given.
# On a CPU a piece should fit the cache. On a GPU it must be large enough to hide kernel launches.
_PIECES = {"cpu": 8, "cuda": 2}


class FromTeacher(TaskObjective):
    can_select_positions = False

    def prepare(self, feed: Feed, batch: GlobalBatch) -> GlobalBatch:
        if self.run.grid.stages == 1:  # The teacher then runs just before each of the passes.
            return batch
        teacher = self.run.frozen_models["teacher"]
        micro_batches = [
            replace(micro_batch, prepared=teacher.pass_through_stages(micro_batch))
            for micro_batch in batch.micro_batches
        ]
        return replace(batch, micro_batches=micro_batches)

    def _loss(self, head: dict[str, float] | None) -> Loss:
        return partial(self._distillation_loss, self._cross_entropy(head))

    def _distillation_loss(self, summed: Loss, forward: Forward, batch: MicroBatch) -> Tensor:
        """`summed` runs the student, and takes the loss with the batch's criterion."""
        output = batch.prepared or self.run.frozen_models["teacher"](batch)
        vocabulary = self.run.description.config.get_text_config().vocab_size
        criterion = TeacherCriterion(self.run.task, output, vocabulary)
        loss = summed(forward, replace(batch, criterion=criterion))
        return self._keep_sums(criterion.sums | {"loss": loss})

    def _from_all_logits(self, forward: Forward, batch: MicroBatch) -> Tensor:
        criterion, positions = batch.criterion, labelled_positions(batch)
        criterion.sums.clear()  # A failed try of the chunked loss may have added to them.
        logits = self.run.task.logits(forward, batch).flatten(0, 1).index_select(0, positions)
        teacher_logits = criterion.teacher.logits(criterion.teacher.raw(slice(None)))
        return criterion.loss(
            logits.float(), teacher_logits, next_labels(batch).flatten()[positions]
        )


@dataclass(frozen=True)
class TeacherCriterion:
    """The `Criterion` of one micro-batch. It adds up the task's other sums on the way."""

    task: Task
    teacher: FrozenOutput
    vocabulary: int  # the student's
    sums: dict[str, Any] = field(default_factory=dict)

    def __call__(
        self, raw: Tensor, part: slice, inputs: LossInputs, gradient: Tensor | None
    ) -> Tensor:
        shard, losses, trains = inputs.shard, [], gradient is not None
        pieces = _PIECES[kernel_device(raw.device)]
        rows = max(1, chunk_logits(raw.device) // (pieces * self.vocabulary))
        teacher_raw, labels = self.teacher.raw(part, inputs.multiply), inputs.targets[part]
        for start in range(0, len(raw), rows):
            piece = slice(start, start + rows)
            whole = whole_vocabulary(raw[piece], shard, self.vocabulary)
            whole = whole.detach().requires_grad_(trains)
            teacher_logits = self.teacher.logits(teacher_raw[piece])
            with torch.set_grad_enabled(trains):
                loss = self.loss(inputs.head.logits(whole), teacher_logits, labels[piece])
            if gradient is not None:
                (slope,) = torch.autograd.grad(loss, whole)
                gradient[piece] = slope[:, shard.start : shard.stop] if shard else slope
            losses.append(loss.detach())
        return torch.stack(losses)

    def loss(self, logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensor:
        sums = dict(self.task.loss_from_teacher(logits, teacher_logits, labels))
        loss = sums.pop("loss").float()
        add_sums(self.sums, sums)
        return loss
