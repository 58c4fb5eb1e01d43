"""Runs a global batch on DeepSpeed's pipeline engine, one stage of the model on each rank."""

import contextlib
import io
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.schedule import InferenceSchedule, ReduceTiedGrads, TrainSchedule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn

from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.distributed.deepspeed.engine import Engine, StepResult
from isotrain.distributed.deepspeed.guarded_update import pad_groups, weighted
from isotrain.distributed.deepspeed.stage_messages import Headers, pack, unpack
from isotrain.distributed.moe_aux_loss.router_logits import RouterLogitsRelay
from isotrain.distributed.splits.stage import Stage, place_stand_ins
from isotrain.distributed.update import Update
from isotrain.model.moe_aux_loss import takes_aux_loss_by_example
from isotrain.model.parameter_shard import LocalParameter
from isotrain.runtime.grid import Grid
from isotrain.runtime.run import Run


class PipelineEngine(Engine):
    def __init__(
        self,
        run: Run,
        stage: Stage,
        local_parameters: Sequence[LocalParameter],
        optimizer: torch.optim.Optimizer,
        settings: dict[str, Any],
        loss: Loss,
        update: Update,
    ) -> None:
        grid = run.grid
        place_stand_ins(stage, run.device)
        parameters = [local.parameter for local in local_parameters]
        parameters += pad_groups(optimizer, grid, run.dtype, run.device)
        self._pass = _StagePass(run, stage, parameters, loss)
        # DeepSpeed's partitioned transfers between stages crash or hang once lengths vary.
        unpartitioned = {"pipe_partitioned": False, "grad_partitioned": False}
        engine = deepspeed.initialize(
            model=_pipeline_module(self._pass, grid),
            optimizer=optimizer,
            config={**settings, "pipeline": unpartitioned},
        )[0]
        if grid.data_ranks == 1 and run.config.parallel.zero == 0:
            engine.pipeline_enable_backward_allreduce = False  # it would only copy the gradients
        self._stage = stage
        self._headers = Headers(engine, grid)
        self._tied_group = _tied_weights_group(grid)
        super().__init__(run, engine, local_parameters, update)

    def train(self, batches: Sequence[MicroBatch], denominator: float) -> StepResult:
        grid = self._run.grid
        schedule = TrainSchedule(len(batches), grid.stages, grid.stage)
        commands = _commands(schedule)
        tied_at = [type(command) for command in commands].index(ReduceTiedGrads)
        self._start(batches, training=True)
        self._pass.weight = self.update.loss_weight(denominator)
        with self._around_step():
            self.sums.widen()
            self._execute(commands[:tied_at], schedule)
            self.sums.narrow()
            self.update.join_stages(self.shared, self._tied_group)
        norm, retry = self.update.finish(partial(self._execute, commands[tied_at + 1 :], schedule))
        return StepResult(self._pass.loss_sum.item(), norm, retry)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[MicroBatch]) -> float:
        grid = self._run.grid
        schedule = InferenceSchedule(len(batches), grid.stages, grid.stage)
        self._start(batches, training=False)
        self._execute(_commands(schedule), schedule)
        return self._pass.loss_sum.item()

    def stored_buffers(self) -> dict[str, torch.Tensor]:
        """A layer may change its buffers, and only the stage that runs it has those changes."""
        buffers, grid = super().stored_buffers(), self._run.grid
        if not self._run.own_buffers:
            return buffers
        of_layers = set(self._stage.own_layers.buffers())
        own = {name: b.cpu() for name, b in buffers.items() if b in of_layers}
        for of_stage in grid.gather_objects(own if grid.rank % grid.stage_ranks == 0 else {}):
            buffers |= of_stage
        return buffers

    def _start(self, batches: Sequence[MicroBatch], training: bool) -> None:
        """Set the engine up as `train_batch` would.

        That method fixes the number of micro-batches, and sends the loss to all stages.
        """
        engine, model = self.deepspeed, self._run.model
        if model.training != training:
            model.train(training)
        engine.module.train(training)
        self._pass.start(batches)
        nothing = torch.empty(0, device=self._run.device)  # each stage reads the batch itself
        engine.set_dataiterator(itertools.repeat((nothing, nothing)))
        engine.total_loss, engine._compute_loss = None, False

    def _execute(self, commands: list[Any], schedule: Any) -> None:
        self.deepspeed._exec_schedule(_PartialSchedule(commands, schedule.num_pipe_buffers()))
        self._headers.finish()
        if self._pass.relay:
            self._pass.relay.finish()
        for buffers in self.deepspeed.pipe_buffers.values():
            buffers[:] = [None] * len(buffers)


class _StagePass(nn.Module):
    """All that DeepSpeed sees of the model: this stage's parameters, and one function."""

    def __init__(
        self, run: Run, stage: Stage, parameters: Sequence[nn.Parameter], loss: Loss
    ) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)
        self._run, self._stage, self._loss = run, stage, loss
        self._transfer = run.hook.stage_transfer(run=run)
        has_aux_loss = takes_aux_loss_by_example(run.description.config)
        self.relay = RouterLogitsRelay(stage, run.grid) if has_aux_loss else None
        self.weight = 1.0
        self.start([])

    def start(self, batches: Sequence[MicroBatch]) -> None:
        self._batches = deque(batches)
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=self._run.device)

    def forward(self, received: torch.Tensor) -> torch.Tensor:
        stage, batch = self._stage, self._batches.popleft().to(self._run.device)
        if self.relay:
            received = self.relay.receive(received, stage.first)
        receive = None if stage.first else partial(unpack, self._transfer, received)
        forward = partial(stage.forward, receive)
        if stage.last:
            loss = self._loss(forward, batch)
            self.loss_sum += loss.detach()
            return weighted(loss, self.weight)
        hidden = self._run.with_boundaries(forward, batch)(**batch.inputs, use_cache=False)
        packed = pack(self._transfer, hidden)
        # DeepSpeed runs a backward pass even through a stage in which everything is frozen.
        if not packed.requires_grad:
            packed.requires_grad_(self.training)
        return self.relay.send(packed) if self.relay else packed


@dataclass(frozen=True)
class _PartialSchedule:
    """A slice of a schedule's commands, with the interface that DeepSpeed needs of a schedule."""

    commands: list[Any]
    buffers: int

    def __iter__(self) -> Iterator[list[Any]]:
        yield self.commands

    def num_pipe_buffers(self) -> int:
        return self.buffers


def _commands(schedule: Any) -> list[Any]:
    return [command for step in schedule.steps() for command in step]


def _pipeline_module(stage: nn.Module, grid: Grid) -> PipelineModule:
    topology = PipeModelDataParallelTopology(
        num_pp=grid.stages, num_mp=grid.split_ranks, num_dp=grid.data_ranks
    )
    layers = [stage if number == grid.stage else nn.Identity() for number in range(grid.stages)]
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its layers
        return PipelineModule(
            layers, topology=topology, partition_method="uniform", dynamic_shape=True
        )


def _tied_weights_group(grid: Grid) -> Any:
    """Pair each rank of the first stage with one of the last. Every rank must call this."""
    return dist.new_subgroups_by_enumeration(grid.groups("pipeline")[:, [0, -1]].tolist())[0]
