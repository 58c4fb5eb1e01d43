"""Runs a global batch on DeepSpeed's ordinary engine, at any ZeRO stage."""

from collections.abc import Sequence
from typing import Any

import deepspeed
import torch

from isotrain.batches.collate import MicroBatch
from isotrain.engine.interface import StepContext, StepResult
from isotrain.engine.state import EngineState
from isotrain.engine.update import GuardedUpdate
from isotrain.models.holding import Holding
from isotrain.training.loss import Loss
from isotrain.training.run import Run


class PlainEngine:
    def __init__(
        self,
        run: Run,
        holdings: Sequence[Holding],
        optimizer: torch.optim.Optimizer,
        settings: dict[str, Any],
        loss: Loss,
        around_step: StepContext,
    ) -> None:
        self._run, self._loss, self._around_step = run, loss, around_step
        self.deepspeed = deepspeed.initialize(
            model=run.model, optimizer=optimizer, config=settings
        )[0]
        if run.grid.data_ranks == 1 and not self.deepspeed.zero_optimization():
            self.deepspeed.enable_backward_allreduce = False  # it would only copy the gradients
        self._update = GuardedUpdate(self.deepspeed, holdings, run.grid)
        self.state = EngineState(self.deepspeed, holdings, run.grid)

    def train(self, batches: Sequence[MicroBatch], denominator: float) -> StepResult:
        engine, device = self.deepspeed, self._run.device
        if not engine.module.training:
            engine.train()
        # DeepSpeed averages over the data-parallel ranks, where the sum is wanted.
        weight = self._run.grid.data_ranks / denominator
        total = torch.zeros((), dtype=torch.float64, device=device)
        with self._around_step():
            for number, batch in enumerate(batches, 1):
                engine.set_gradient_accumulation_boundary(number == len(batches))
                loss = self._loss(engine, batch.to(device))
                total += loss.detach()
                engine.backward(weighted(loss, weight), scale_wrt_gas=False)
        engine.step()
        return StepResult(total.item(), self._update.norm)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[MicroBatch]) -> float:
        engine = self.deepspeed
        if engine.module.training:
            engine.eval()
        return sum(self._loss(engine, batch.to(self._run.device)).item() for batch in batches)


def weighted(loss: torch.Tensor, weight: float) -> torch.Tensor:
    """The loss to differentiate. One that is not finite gives NaN gradients, so no step is taken."""
    return loss * (loss.detach() * 0 + weight)
