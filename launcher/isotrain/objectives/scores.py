"""The loss of a task that needs only each example's log-probability."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.config.sections.task import Scores, Task
from isotrain.data.batches.collate import MicroBatch, to_device
from isotrain.data.rows import IGNORE
from isotrain.distributed.splits.collectives import Peers, exchange
from isotrain.model.attention.dispatch import Forward
from isotrain.objectives.chunked import next_labels
from isotrain.objectives.task_loss import keep_sums
from isotrain.runtime.mesh import Grid
from isotrain.runtime.run import Run

_STATE = "isotrain.scores"


def scored_loss(
    run: Run,
    losses_of: Callable[[Forward, MicroBatch], Tensor],
    forward: Forward,
    batch: MicroBatch,
) -> Tensor:
    """`losses_of` gives each position's cross-entropy."""
    losses, columns = losses_of(forward, batch), run.task.examples_per_row
    if batch.rows == 0:
        return losses.sum() * 0
    log_probs = -_by_example(losses, batch, run.grid).view(-1, columns)
    counted = run.grid.context_rank == 0  # Its peers find the same scores.
    if (collected := run.state(_STATE).get("collected")) is not None:
        collected += [log_probs] * counted
        return log_probs.sum()

    def lines(numbers: tuple[float, ...]) -> Tensor:
        table = to_device(torch.tensor(numbers, dtype=torch.float64), run.device)
        return table.view(len(log_probs), len(numbers) // len(log_probs))

    lengths = _by_example(next_labels(batch) != IGNORE, batch, run.grid).view(-1, columns)
    reference = lines(batch.reference) if batch.reference else torch.zeros_like(lengths)
    scores = Scores(log_probs, lengths, reference, lines(batch.values), batch.baseline)
    sums = run.task.loss_from_scores(scores)
    return keep_sums(run, sums if counted else {"loss": sums["loss"] - sums["loss"].detach()})


@contextmanager
def collecting(run: Run) -> Iterator[list[Tensor]]:
    """Within it, the loss only appends the log-probabilities of each micro-batch that has rows."""
    state = run.state(_STATE)
    try:
        yield state.setdefault("collected", [])
    finally:
        del state["collected"]


def losses_from_logits(task: Task, forward: Forward, batch: MicroBatch) -> Tensor:
    logits = task.logits(forward, batch).float().flatten(0, 1)
    return F.cross_entropy(logits, next_labels(batch).flatten(), reduction="none")


def _by_example(by_position: Tensor, batch: MicroBatch, grid: Grid) -> Tensor:
    """In fp64, since a margin is a small difference of long sums."""
    width, lengths = batch.labels.shape[1], []
    if part := batch.part:
        others = part.rank * width, (part.ranks - part.rank - 1) * width
        by_position, width = F.pad(by_position.view(-1, width), others), width * part.ranks
    for *earlier, _ in batch.segments:  # A line's padding goes with its last example.
        lengths += [*earlier, width - sum(earlier)]
    sums = torch.stack([one.sum() for one in by_position.flatten().double().split(lengths)])
    peers = Peers(grid.context_rank, grid.context_ranks, grid.context_group)
    return exchange(sums, forward=peers.sum) if part else sums
