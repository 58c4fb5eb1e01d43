"""Runs a global batch on DeepSpeed's ordinary engine, at any ZeRO stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from isotrain.batches.collate import MicroBatch
from isotrain.context.run import Run
from isotrain.engine.accumulation import GradientSums, add_up_on_the_host
from isotrain.engine.buckets import reduce_in_buckets
from isotrain.engine.interface import StepContext, StepResult
from isotrain.engine.state import EngineState
from isotrain.engine.update import GuardedUpdate, weighted
from isotrain.grid import Grid
from isotrain.loss.choice import Loss
from isotrain.models.local import LocalParameter


class PlainEngine:
    def __init__(
        self,
        run: Run,
        local_parameters: Sequence[LocalParameter],
        optimizer: torch.optim.Optimizer,
        settings: dict[str, Any],
        loss: Loss,
        around_step: StepContext,
    ) -> None:
        self._run, self._loss, self._around_step = run, loss, around_step
        groups = _Groups(run.grid) if run.grid.tensor_ranks > 1 else None
        self.deepspeed = deepspeed.initialize(
            model=run.model, optimizer=optimizer, config=settings, mpu=groups
        )[0]
        reduce_in_buckets(self.deepspeed)
        if run.grid.data_ranks == 1 and not self.deepspeed.zero_optimization():
            self.deepspeed.enable_backward_allreduce = False  # it would only copy the gradients
        add_up_on_the_host(self.deepspeed)
        self.sums = GradientSums(self.deepspeed, (local.parameter for local in local_parameters))
        self.shared: list[nn.Parameter] = []
        self._update = GuardedUpdate(self.deepspeed, local_parameters, run.grid)
        self.state = EngineState(self.deepspeed, local_parameters, run.grid)

    def train(self, batches: Sequence[MicroBatch], denominator: float) -> StepResult:
        engine, device = self.deepspeed, self._run.device
        if not engine.module.training:
            engine.train()
        weight = self._update.loss_weight(denominator)
        total = torch.zeros((), dtype=torch.float64, device=device)
        with self._around_step():
            if len(batches) > 2:
                self.sums.widen()
            for number, batch in enumerate(batches, 1):
                if number == len(batches) > 2:  # DeepSpeed reduces during the last backward pass
                    self.sums.narrow()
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
        losses = [self._loss(engine, batch.to(self._run.device)) for batch in batches]
        return sum(torch.stack(losses).tolist())


@dataclass(frozen=True)
class _Groups:
    """The grid under the names that DeepSpeed asks a "model parallel unit" for."""

    grid: Grid

    def get_data_parallel_group(self) -> Any:
        return self.grid.data_group

    def get_data_parallel_group_ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.grid.data_group)

    def get_data_parallel_rank(self) -> int:
        return self.grid.data_rank

    def get_data_parallel_world_size(self) -> int:
        return self.grid.data_ranks

    def get_model_parallel_group(self) -> Any:
        return self.grid.tensor_group

    def get_model_parallel_rank(self) -> int:
        return self.grid.tensor_rank

    def get_model_parallel_world_size(self) -> int:
        return self.grid.tensor_ranks
