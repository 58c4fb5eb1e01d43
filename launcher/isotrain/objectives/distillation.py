"""The loss of a task that compares the model's logits with a teacher's, a few at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from isotrain.config.sections.task import Task
from isotrain.data.batches.collate import MicroBatch
from isotrain.data.rows import IGNORE
from isotrain.distributed.splits.calls import forward_replaced
from isotrain.distributed.splits.shares import LayerShare
from isotrain.model.attention.dispatch import Forward
from isotrain.objectives.chunked import next_labels
from isotrain.objectives.cross_entropy import Head, LossInputs, chunk_logits
from isotrain.objectives.products import products_for
from isotrain.objectives.task_loss import add_sums, keep_sums
from isotrain.runtime.run import Run
from isotrain.support.devices import kernel_device

# A task gets a chunk in pieces, since autograd keeps several tensors of the size that it is given.
# A CPU's should stay in its cache, and a GPU's must outlast their launches.
_PIECES = {"cpu": 8, "cuda": 2}


@dataclass(frozen=True)
class TeacherOutput:
    """All that the teacher's logits follow from, at a micro-batch's labelled positions."""

    states: Tensor
    weight: Tensor
    bias: Tensor | None
    head: Head
    shard: LayerShare | None
    vocabulary: int

    def raw(self, part: slice, multiply: Any = None) -> Tensor:
        """The output layer's result, for this rank's share of the vocabulary."""
        states = self.states[part].to(self.weight.device, non_blocking=True)
        raw = products_for(self.weight, len(states), multiply).scores(states)
        return raw if self.bias is None else raw.add_(self.bias)

    def logits(self, raw: Tensor) -> Tensor:
        return self.head.logits(_joined(raw, self.shard, self.vocabulary))


@torch.no_grad()
def teacher_output(model: Any, head: Head, forward: Forward, batch: MicroBatch) -> TeacherOutput:
    """Run the teacher up to its output layer."""
    layer, found = model.get_output_embeddings(), []
    size = model.config.get_text_config().vocab_size

    def keep(hidden: Tensor) -> Tensor:
        states = hidden.flatten(0, 1).index_select(0, _labelled(batch))
        # These outlive ZeRO-3's release of the layer, which empties only its parameters.
        weight, bias = layer.weight.data, None if layer.bias is None else layer.bias.data
        shard = getattr(layer, "vocabulary_shard", None)
        found.append(TeacherOutput(states, weight, bias, head, shard, size))
        return hidden.new_zeros(1, 1, size)

    with forward_replaced(layer, keep):
        forward(**batch.inputs, use_cache=False)
    return found.pop()


@dataclass(frozen=True)
class Comparison:
    """The `Criterion` of one micro-batch. It adds up the task's other sums on the way."""

    task: Task
    teacher: TeacherOutput
    vocabulary: int  # the student's
    sums: dict[str, Any] = field(default_factory=dict)

    def __call__(
        self, raw: Tensor, part: slice, inputs: LossInputs, gradient: Tensor | None
    ) -> Tensor:
        shard, losses, trains = inputs.shard, [], gradient is not None
        pieces = _PIECES[kernel_device(raw.device)]
        rows = max(1, chunk_logits(raw.device) // (pieces * self.vocabulary))
        teacher_raw, labels = self.teacher.raw(part, inputs.multiply), inputs.targets[part]
        for piece in (slice(start, start + rows) for start in range(0, len(raw), rows)):
            whole = _joined(raw[piece], shard, self.vocabulary).detach().requires_grad_(trains)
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


def taught_loss(
    run: Run, summed: Callable[[Forward, MicroBatch], Tensor], forward: Forward, batch: MicroBatch
) -> Tensor:
    """`summed` runs the student, and takes the loss with the batch's `Comparison`."""
    vocabulary = run.description.config.get_text_config().vocab_size
    comparison = Comparison(run.task, run.teacher(batch), vocabulary)
    loss = summed(forward, replace(batch, teacher=comparison))
    return keep_sums(run, comparison.sums | {"loss": loss})


def compared_whole(forward: Forward, batch: MicroBatch) -> Tensor:
    """For a student whose output layer cannot be taken in chunks."""
    comparison, positions = batch.teacher, _labelled(batch)
    comparison.sums.clear()  # The chunks may have been tried on this batch.
    logits = comparison.task.logits(forward, batch).flatten(0, 1).index_select(0, positions)
    teacher_logits = comparison.teacher.logits(comparison.teacher.raw(slice(None)))
    return comparison.loss(logits.float(), teacher_logits, next_labels(batch).flatten()[positions])


def _labelled(batch: MicroBatch) -> Tensor:
    return torch.nonzero_static(next_labels(batch).flatten() != IGNORE, size=batch.targets)[:, 0]


def _joined(raw: Tensor, shard: LayerShare | None, vocabulary: int) -> Tensor:
    return shard.peers.join_features(raw, vocabulary) if shard else raw
