"""The objective of a task that needs each token's log-probability."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from isotrain.config.sections.task import TokenScores
from isotrain.data.batches.collate import Loss, MicroBatch, to_device
from isotrain.data.rows import IGNORE
from isotrain.model.attention.dispatch import Forward
from isotrain.model.frozen import REFERENCE
from isotrain.objectives.chunked import next_labels
from isotrain.objectives.cross_entropy import cross_entropies
from isotrain.objectives.frozen_model import labelled_positions
from isotrain.objectives.objective import losses_from_logits
from isotrain.objectives.scores import split_examples
from isotrain.objectives.task_loss import TaskObjective
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run


class FromTokens(TaskObjective):
    sums_positions = can_select_positions = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._collected: list[Tensor] | None = None  # It is a list only within `token_log_probs`.

    def token_log_probs(self, batch: GlobalBatch, reference: bool) -> Sequence[NDArray[Any]]:
        """For each of a batch's rows, on every rank."""
        run, collected = self.run, list[Tensor]()
        self._collected = collected
        if not reference:
            run.engine.evaluate(batch.micro_batches)
        elif REFERENCE in run.frozen_models:
            for micro_batch in batch.micro_batches:
                self._token_loss(self._frozen_losses, run.model, micro_batch.to(run.device))
        else:
            with run.hook.initial_model(run=run):
                run.engine.evaluate(batch.micro_batches)
        self._collected = None
        local = zip(chain(*batch.positions), collected, strict=True)
        found = {position: row.cpu().numpy() for position, row in local}
        for of_rank in run.grid.gather_objects(found):
            found |= of_rank
        lengths = batch.rows.lengths(batch.indices)
        return [found[position][:length] for position, length in enumerate(lengths)]

    def _loss(self, head: dict[str, float] | None) -> Loss:
        return partial(self._token_loss, self._cross_entropy(head))

    def _from_all_logits(self, forward: Forward, batch: MicroBatch) -> Tensor:
        return losses_from_logits(self.run.task, forward, batch)

    @torch.no_grad()
    def _frozen_losses(self, forward: Forward, batch: MicroBatch) -> Tensor:
        output, positions = self.run.frozen_models[REFERENCE](batch), labelled_positions(batch)
        targets = next_labels(batch).flatten()
        head = output.head.at_temperature(self.run.task.logit_temperature)
        layer = output.states, output.weight, output.bias
        losses = cross_entropies(*layer, targets[positions], batch.targets, head, output.shard)
        return losses.new_zeros(len(targets)).index_copy(0, positions, losses)

    def _token_loss(self, losses_of: Loss, forward: Forward, batch: MicroBatch) -> Tensor:
        """`losses_of` gives each position's cross-entropy."""
        losses = losses_of(forward, batch)
        if batch.rows == 0:
            return losses.sum() * 0
        log_probs = -_by_token(losses, batch)
        if self._collected is not None:
            self._collected.extend(log_probs)
            return losses.sum()
        count = batch.token_values[0].shape[1] if batch.token_values else 0
        token_values = np.zeros((*log_probs.shape, count))
        for padded, values in zip(token_values, batch.token_values, strict=False):
            padded[: len(values)] = values
        values = np.array(batch.values, np.float64).reshape(len(log_probs), -1)
        given = (
            to_device(torch.tensor(array), self.run.device) for array in (token_values, values)
        )
        scores = TokenScores(log_probs, _by_token(next_labels(batch) != IGNORE, batch), *given)
        return self._keep_sums(self.run.task.loss_from_tokens(scores))


def _by_token(by_position: Tensor, batch: MicroBatch) -> Tensor:
    """A line for each row, shifted so that a value stands at the token that was predicted."""
    examples = list(split_examples(by_position, batch, batch.labels.shape[1]))
    for number, (_, shared) in enumerate(batch.prefixes):
        examples[number] = F.pad(examples[number], (shared, 0))
    return F.pad(pad_sequence(examples, batch_first=True)[:, :-1], (1, 0))
