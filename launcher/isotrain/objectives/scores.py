"""The objective of a task that needs only each example's log-probability."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.config.sections.task import Scores
from isotrain.data.batches.collate import Loss, MicroBatch, to_device
from isotrain.data.rows import IGNORE
from isotrain.distributed.splits.collectives import RankGroup, exchange
from isotrain.model.attention.dispatch import Forward
from isotrain.objectives.chunked import next_labels
from isotrain.objectives.objective import losses_from_logits
from isotrain.objectives.task_loss import TaskObjective
from isotrain.runtime.grid import Grid
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run


class FromScores(TaskObjective):
    sums_positions = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._collected: list[Tensor] | None = None  # It is a list only within `log_probs`.

    def log_probs(self, batch: GlobalBatch) -> Tensor:
        """The present model's log-probabilities of a batch's examples, on every rank."""
        run, collected = self.run, list[Tensor]()
        self._collected = collected
        run.engine.evaluate(batch.micro_batches)
        self._collected = None
        scores = torch.zeros(len(batch.indices), run.task.examples_per_row, dtype=torch.float64)
        if run.grid.counts_loss and collected:
            local_rows = [position for positions in batch.positions for position in positions]
            scores[local_rows] = torch.cat(collected).cpu()
        return scores.new_tensor(run.grid.add_up(*scores.flatten().tolist())).view_as(scores)

    def _loss(self, head: dict[str, float] | None) -> Loss:
        return partial(self._scored_loss, self._cross_entropy(head))

    def _from_all_logits(self, forward: Forward, batch: MicroBatch) -> Tensor:
        return losses_from_logits(self.run.task, forward, batch)

    def _scored_loss(self, losses_of: Loss, forward: Forward, batch: MicroBatch) -> Tensor:
        """`losses_of` gives each position's cross-entropy."""
        run = self.run
        losses, columns = losses_of(forward, batch), run.task.examples_per_row
        if batch.rows == 0:
            return losses.sum() * 0
        log_probs = -_by_example(losses, batch, run.grid).view(-1, columns)
        # The ranks of a context group all find the same scores, so only the first counts them.
        is_counted = run.grid.context_rank == 0
        if self._collected is not None:
            if is_counted:
                self._collected.append(log_probs)
            return log_probs.sum()

        def by_row(numbers: Sequence[float]) -> Tensor:
            table = to_device(torch.tensor(numbers, dtype=torch.float64), run.device)
            return table.view(len(log_probs), len(numbers) // len(log_probs))

        lengths = _by_example(next_labels(batch) != IGNORE, batch, run.grid).view(-1, columns)
        untrained, baseline = batch.prepared or ((), 0.0)
        reference = by_row(untrained) if untrained else torch.zeros_like(lengths)
        scores = Scores(log_probs, lengths, reference, by_row(batch.values), baseline)
        sums = run.task.loss_from_scores(scores)
        if not is_counted:  # The loss is then zero, but still has its gradient.
            sums = {"loss": sums["loss"] - sums["loss"].detach()}
        return self._keep_sums(sums)


def split_examples(by_position: Tensor, batch: MicroBatch, width: int) -> Sequence[Tensor]:
    """Each example's values, in fp64. A line's padding goes with its last example."""
    lengths = []
    for *earlier, _ in batch.segments:
        lengths += [*earlier, width - sum(earlier)]
    return by_position.flatten().double().split(lengths)


def _by_example(by_position: Tensor, batch: MicroBatch, grid: Grid) -> Tensor:
    """Each example's sum. It is in fp64, since a margin is a small difference of long sums."""
    width = batch.labels.shape[1]
    if part := batch.part:
        padding = part.rank * width, (part.ranks - part.rank - 1) * width
        by_position, width = F.pad(by_position.view(-1, width), padding), width * part.ranks
    sums = torch.stack([example.sum() for example in split_examples(by_position, batch, width)])
    peers = RankGroup(grid.context_rank, grid.context_ranks, grid.context_group)
    return exchange(sums, forward=peers.sum) if part else sums
