"""Runs a global batch on DeepSpeed's ordinary engine, at any ZeRO stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.distributed.deepspeed.accumulation import add_up_on_the_host
from isotrain.distributed.deepspeed.engine import Engine, StepResult
from isotrain.distributed.deepspeed.guarded_update import weighted
from isotrain.distributed.update import Update
from isotrain.model.parameter_shard import LocalParameter
from isotrain.runtime.grid import Grid
from isotrain.runtime.run import Run


class PlainEngine(Engine):
    def __init__(
        self,
        run: Run,
        local_parameters: Sequence[LocalParameter],
        optimizer: torch.optim.Optimizer,
        settings: dict[str, Any],
        loss: Loss,
        update: Update,
    ) -> None:
        self._loss = loss
        engine = deepspeed.initialize(
            model=run.model, optimizer=optimizer, config=settings, mpu=groups_of(run.grid)
        )[0]
        if run.grid.data_ranks == 1 and not engine.zero_optimization():
            engine.enable_backward_allreduce = False  # it would only copy the gradients
        add_up_on_the_host(engine)
        super().__init__(run, engine, local_parameters, update)

    def train(self, batches: Sequence[MicroBatch], denominator: float) -> StepResult:
        engine, device = self.deepspeed, self._run.device
        if not engine.module.training:
            engine.train()
        weight = self.update.loss_weight(denominator)
        total = torch.zeros((), dtype=torch.float64, device=device)
        widened = len(batches) > 2  # The last one is always added in the model's type.
        with self._around_step():
            if widened:
                self.sums.widen()
            for number, batch in enumerate(batches, 1):
                if widened and number == len(batches):  # DeepSpeed reduces in the last pass.
                    self.sums.narrow()
                engine.set_gradient_accumulation_boundary(number == len(batches))
                self.update.unused.blank_image = batch.blank_image
                loss = self._loss(engine, batch.to(device))
                total += loss.detach()
                engine.backward(weighted(loss, weight), scale_wrt_gas=False)
                self.update.after_pass()
        norm, retry = self.update.finish(engine.step)
        return StepResult(total.item(), norm, retry)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[MicroBatch], dropout: bool = False) -> float:
        """With `dropout`, the passes are those of training, but for their gradients."""
        engine = self.deepspeed
        if engine.module.training != dropout:
            engine.train() if dropout else engine.eval()
        losses = [self._loss(engine, batch.to(self._run.device)) for batch in batches]
        return sum(torch.stack(losses).tolist())


def groups_of(grid: Grid) -> Any:
    return _Groups(grid) if grid.split_ranks > 1 else None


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
        return self.grid.split_group

    def get_model_parallel_rank(self) -> int:
        return self.grid.rank % self.grid.split_ranks

    def get_model_parallel_world_size(self) -> int:
        return self.grid.split_ranks
