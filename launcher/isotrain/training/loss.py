"""A micro-batch's summed loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from isotrain.batches.collate import MicroBatch
from isotrain.hooks.manager import Plugins
from isotrain.training.run import Run

# Takes the callable that runs the model (it may be an engine around it), and a micro-batch.
Loss = Callable[[Callable[..., Any], MicroBatch], torch.Tensor]


def build_loss(run: Run, plugins: Plugins, head: dict[str, float] | None) -> Loss:
    """Called once the weights are in, before the engine is built."""
    if plugins.implementers("compute_loss"):
        return _PluginLoss(run, plugins)
    return model_loss


def model_loss(forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
    """The model's own mean loss, times the tokens that it is the mean of."""
    labels = batch.labels
    if batch.targets == 0:
        # The mean of nothing is NaN. One label with weight zero keeps the same graph.
        labels = labels.clone()
        labels[0, -1] = 0
    return forward(**batch.inputs, labels=labels, use_cache=False).loss.float() * batch.targets


@dataclass(frozen=True)
class _PluginLoss:
    run: Run
    plugins: Plugins

    def __call__(self, forward: Callable[..., Any], batch: MicroBatch) -> torch.Tensor:
        # An encoder-decoder makes its decoder's input from the labels.
        labels = {"labels": batch.labels} if self.run.collator.encoder_decoder else {}
        logits = forward(**batch.inputs, **labels, use_cache=False).logits
        if batch.rows == 0:
            self.plugins.first("compute_loss", logits=logits, batch=batch, run=self.run)
            return logits.float().mean() * 0
        loss = self.plugins.first("compute_loss", logits=logits, batch=batch, run=self.run)
        return model_loss(forward, batch) if loss is None else loss.float()
