"""Predicts a layout's memory and traffic."""

import gc
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch

from isotrain.distributed.splits.pipeline_partition import stage_ranges
from isotrain.preflight.host import GIB
from isotrain.preflight.plan.fakes import Fakes
from isotrain.preflight.plan.sampling import while_sampling
from isotrain.preflight.plan.step import StageCost, simulate
from isotrain.preflight.plan.trace import Trace
from isotrain.preflight.plan.traced_model import (
    PlannedRun,
    TracedModel,
    planned_run,
    ties_embeddings,
)
from isotrain.preflight.plan.tracer import Tracer
from isotrain.preflight.plan.traffic import Wire, wire
from isotrain.preflight.plan.workload import Layout, Workload
from isotrain.runtime.cost import Memory
from isotrain.runtime.grid import Grid
from isotrain.runtime.plugin_manager import Plugins
from isotrain.support.errors import UserError
from isotrain.support.out_of_memory import is_out_of_memory

_CPU = torch.device("cpu")
_MOST_REAL_BYTES = GIB // 2  # for a model that cannot run on fake tensors


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    stages: tuple[StageCost, ...]
    usable_bytes: int
    loss: str  # chunked, labelled, model or plugin
    left_out: dict[str, str]  # plugin -> why its transform is not counted
    sampling: Memory | None = None  # if the task samples its rows

    @property
    def peak_bytes(self) -> int:
        return max((self.sampling or Memory()).total, *(stage.peak.total for stage in self.stages))

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.usable_bytes

    @property
    def bubble(self) -> float:
        """The share of a step in which a stage waits for the pipeline to fill and drain."""
        waits = len(self.stages) - 1
        return waits / (waits + self.layout.micro_batches)

    @cached_property
    def wire(self) -> Wire:
        grid = Grid.of(self.layout.config, 0)
        return wire(grid, [stage.cost.traffic.values() for stage in self.stages])


class Planner:
    """Caches traces, which many layouts share. With `real_on`, passes really run on that device."""

    def __init__(
        self, workload: Workload, real_on: torch.device | None = None, rank: int = 0
    ) -> None:
        self.workload, self._real_on, self._rank = workload, real_on, rank
        self._fakes = None if real_on else Fakes()
        self._tracers: dict[Hashable, Tracer] = {}
        self._partition: Callable[[int], list[range]] | None = None
        self._frozen_ranges = [
            cache(partial(stage_ranges, frozen.skeleton)) for frozen in workload.frozen
        ]

    def predict(self, layout: Layout, *, rough: bool = False) -> Prediction:
        """`rough` scales up the trace of one row, and may underestimate the loss's memory."""
        config, facts, usable = layout.config, self.workload.facts, self.workload.usable_bytes
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            trace, traced = self._trace(replace(layout, rows=1) if rough else layout)
        stages, device = [], torch.device(facts.device)
        for number, layers in enumerate(self._stage_ranges(layout, len(trace.layers))):
            grid = Grid.of(config, number * Grid.of(config, 0).stage_ranks)
            # Copy the traced run, so that plugins keep the state from their transforms.
            run = replace(traced, config=config, grid=grid, device=device, plugins=layout.plugins)
            frozen_layers = [ranges(grid.stages)[number] for ranges in self._frozen_ranges]
            stages.append(simulate(trace, layers, layout, run, facts.parameters, frozen_layers))
        if facts.device == "cpu" and not config.cluster.memory_gb:
            # Training goes on beside the copy from which a checkpoint is written.
            usable = max(0, usable - max(stage.checkpoint_bytes for stage in stages))
        loss = traced.objective.loss_used
        sampling = None
        if config.task.has_rollout:
            sampling = while_sampling(self.workload, layout, stages[0].cost.passes, usable)
        return Prediction(layout, tuple(stages), usable, loss, traced.left_out, sampling)

    def _trace(self, layout: Layout) -> tuple[Trace, PlannedRun]:
        tracer = self._tracer(layout)
        if self._real_on:
            return tracer.trace(layout.rows, self.workload.usable_bytes), tracer.traced.run
        limit = math.inf if self._fakes else _MOST_REAL_BYTES
        try:
            return tracer.trace(layout.rows, limit), tracer.traced.run
        except UserError:
            raise
        except Exception as error:
            largest = max(weight.bytes for weight in tracer.traced.weights.values())
            if not self._fakes or largest > _MOST_REAL_BYTES:
                raise _untraceable(error) from error
        self._fakes = None  # the model needs values, so it runs on real tensors from now on
        self._tracers.clear()
        return self._trace(layout)

    def _tracer(self, layout: Layout) -> Tracer:
        key = self._variant(layout)
        if key not in self._tracers:
            if self._real_on:  # Each tracer holds real memory, so only one is kept.
                self._tracers.clear()
                gc.collect()
            bare = replace(layout, plugins=Plugins(layout.config, []))
            frozen = [self._new_tracer(workload, bare, []) for workload in self.workload.frozen]
            self._tracers[key] = self._new_tracer(self.workload, layout, frozen)
        return self._tracers[key]

    def _new_tracer(self, workload: Workload, layout: Layout, frozen: list[Tracer]) -> Tracer:
        traced = TracedModel(workload, layout, self._real_on or _CPU, self._rank)
        return Tracer(workload, traced, self._fakes, frozen)

    def _variant(self, layout: Layout) -> Hashable:
        """All that a trace depends on, besides its rows."""
        parallel, sections = layout.config.parallel, layout.config.plugins
        transforms = layout.plugins.implementers("transform_model")
        untied = parallel.pipeline > 1 and ties_embeddings(self.workload.skeleton)
        options = tuple(repr(sections[name]) for name in transforms)
        gathers = parallel.zero == 3 and bool(transforms)  # a transform may adapt to ZeRO-3
        return (
            parallel.tensor,
            parallel.context,
            parallel.expert,
            parallel.sequence,
            untied,
            gathers,
            options,
        )

    def _stage_ranges(self, layout: Layout, layers: int) -> list[range]:
        stages = layout.config.parallel.pipeline
        if stages == 1:
            return [range(layers)]
        if self._partition is None:
            whole = planned_run(self.workload, layout.config, layout.plugins, Grid(), _CPU).model
            self._partition = cache(partial(stage_ranges, whole))
        return self._partition(stages)


def _untraceable(error: Exception) -> UserError:
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    if is_out_of_memory(error):
        cause = "it needs real values, and is too large to run here"
    return UserError(
        f"This model cannot be traced without its weights ({cause}). Plan a smaller data.seq_len "
        "or model, or train one step and read peak_memory_bytes in summary.json."
    )
