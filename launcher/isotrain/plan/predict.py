"""Predicts a layout's memory and traffic, with the plugins' amendments."""

import copy
import gc
import math
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any, get_args

import torch

from isotrain.config.plugins import plugin_of
from isotrain.config.schema import Config
from isotrain.config.suggest import one_of
from isotrain.context.cost import Along, Memory, RankCost
from isotrain.context.manager import Plugins
from isotrain.engine.settings import engine_settings
from isotrain.errors import PluginError, UserError
from isotrain.grid import Grid
from isotrain.job import AttentionRoute
from isotrain.loss.choice import loss_used
from isotrain.out_of_memory import is_out_of_memory
from isotrain.parallel.balance import stage_ranges
from isotrain.plan.engines import FP32, EngineFacts
from isotrain.plan.fakes import Fakes
from isotrain.plan.network import Wire, wire
from isotrain.plan.step import SimulatedStep, Stage, simulate
from isotrain.plan.trace import Trace
from isotrain.plan.traced_model import TracedModel, planned_run, ties_embeddings, transform
from isotrain.plan.tracer import Tracer
from isotrain.plan.workload import GIB, Workload
from isotrain.probes.attention import choose_attention
from isotrain.probes.head import choose_head
from isotrain.probes.probe import probe_model

_MOST_REAL_BYTES = GIB // 2  # for a model that cannot run on fake tensors


class Untraceable(UserError):
    """The model runs neither on fake tensors nor, within bounds, on real ones."""


@dataclass(frozen=True)
class Layout:
    """A config, with the plugins that apply to it and the rows of a micro-batch."""

    config: Config
    plugins: Plugins
    rows: int

    @property
    def most_rows(self) -> int:
        """The most rows that a rank takes in a step."""
        return math.ceil(self.config.train.global_batch / self.config.data_parallel)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.most_rows / self.rows)

    def evened(self, micro_batch: int) -> "Layout":
        """This layout, with the rows that a full step's micro-batches have under its limit."""
        count = math.ceil(self.most_rows / micro_batch)
        return replace(self, rows=math.ceil(self.most_rows / count))


@dataclass(frozen=True)
class StageCost:
    """The costliest rank of a pipeline stage."""

    ranks: range
    layers: range
    cost: RankCost
    host_bytes: int  # offloaded
    checkpoint_bytes: int  # the copy in host memory from which a checkpoint is written
    flops: float  # in a step
    operations: int

    @property
    def peak(self) -> Memory:
        return max(self.cost.passes, self.cost.update, key=lambda memory: memory.total)


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    stages: tuple[StageCost, ...]
    usable_bytes: int
    loss: str  # chunked, labelled, model or plugin
    left_out: dict[str, str]  # plugin -> why its transform is not counted

    @property
    def peak_bytes(self) -> int:
        return max(stage.peak.total for stage in self.stages)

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
    """Keeps traces, since many layouts share one. With `real_on`, traces are real passes there."""

    def __init__(
        self, workload: Workload, real_on: torch.device | None = None, rank: int = 0
    ) -> None:
        self.workload, self._real_on, self._rank = workload, real_on, rank
        self._whole: Any = None  # the transformed model before any split
        self._ranges: dict[int, list[range]] = {}
        self._tracers: dict[Hashable, tuple[TracedModel, Tracer]] = {}
        self._traces: dict[tuple[Hashable, int], Trace] = {}
        self._heads: dict[Hashable, dict[str, float] | None] = {}
        self._route = workload.attention
        self._fakes, self._needs_values = Fakes(), False

    def predict(self, layout: Layout, *, rough: bool = False) -> Prediction:
        """A rough prediction scales the trace of one row, and may find too little for the loss."""
        config, plugins = layout.config, layout.plugins
        trace = self.trace(replace(layout, rows=1) if rough else layout)
        traced, _ = self._tracers[self._variant(layout)]
        count, micro_batches = config.parallel.pipeline, layout.micro_batches
        step_rows = config.train.global_batch / config.data_parallel
        per_stage, device = config.cluster.world_size // count, self.workload.facts.device
        stages = []
        for number, layers in enumerate(self._stage_ranges(layout, len(trace.layers))):
            grid = Grid.of(config, number * per_stage)
            # It goes on from the run whose model was transformed, with the plugins' state.
            run = replace(traced.run, config=config, grid=grid, device=torch.device(device))
            run.hook = plugins.hook
            settings = engine_settings(config, layout.rows, self.workload.facts.parameters)
            plugins.hook.configure_deepspeed(settings=settings, run=run)
            facts = EngineFacts.of(config, settings, micro_batches, device)
            stage = Stage(number, layers, in_flight=count - number)
            simulated = simulate(trace, stage, facts, layout.rows, step_rows)
            passes = [p for block in trace.stage(layers) for p in (block.forward, block.backward)]
            stages.append(
                StageCost(
                    ranks=range(grid.rank, grid.rank + per_stage),
                    layers=layers,
                    cost=_amended(simulated, micro_batches, plugins, run),
                    host_bytes=simulated.host_bytes,
                    checkpoint_bytes=simulated.trained
                    * FP32
                    * (1 + config.optimizer.moments)
                    // facts.ranks,
                    flops=sum(p.flops for p in passes) * layout.most_rows / trace.rows,
                    operations=sum(p.operations for p in passes) * micro_batches,
                )
            )
        usable = self.workload.usable_bytes
        if device == "cpu" and not config.cluster.memory_gb:  # training goes on beside the copy
            usable = max(0, usable - max(stage.checkpoint_bytes for stage in stages))
        return Prediction(layout, tuple(stages), usable, loss_used(traced.run), traced.left_out)

    def trace(self, layout: Layout) -> Trace:
        key = (self._variant(layout), layout.rows)
        if key not in self._traces:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                self._traces[key] = self._new_trace(layout)
        return self._traces[key]

    def _new_trace(self, layout: Layout) -> Trace:
        tracer = self._tracer(layout)
        if self._real_on:
            return tracer.trace(layout.rows, self.workload.usable_bytes)
        try:
            return tracer.trace(layout.rows, _MOST_REAL_BYTES if self._needs_values else None)
        except UserError:
            raise
        except Exception as error:
            if self._needs_values or not self._may_run_for_real(layout):
                raise _untraceable(error) from error
        self._needs_values = True
        self._tracers.pop(self._variant(layout))
        return self._new_trace(layout)

    def _may_run_for_real(self, layout: Layout) -> bool:
        weights = self._tracers[self._variant(layout)][0].weights
        return max(weight.bytes for weight in weights.values()) <= _MOST_REAL_BYTES

    def _tracer(self, layout: Layout) -> Tracer:
        key, workload = self._variant(layout), self.workload
        if key not in self._tracers:
            device = self._real_on or torch.device("cpu")
            if self._real_on:  # each holds real memory
                self._tracers.clear()
                self._traces.clear()
                gc.collect()
            traced = TracedModel(workload, layout.config, layout.plugins, device, self._rank)
            traced.run.attention = self._attention(layout.config)
            fakes = None if self._real_on or self._needs_values else self._fakes
            self._tracers[key] = traced, Tracer(workload, traced, self._head(layout), fakes)
        return self._tracers[key][1]

    def _head(self, layout: Layout) -> dict[str, float] | None:
        config, plugins = layout.config, layout.plugins
        key = tuple(plugins.implementers("compute_loss"))
        if key not in self._heads:
            self._heads[key] = choose_head(
                self._probe, self.workload.description.task, config, plugins
            )[0]
        return self._heads[key]

    def _attention(self, config: Config) -> AttentionRoute:
        if self._route is None:
            description, facts = self.workload.description, self.workload.facts
            self._route = choose_attention(self._probe, description, config, facts).route
        return self._route

    @cached_property
    def _probe(self) -> Any:
        return probe_model(self.workload.without_weights)

    def _variant(self, layout: Layout) -> Hashable:
        """All that a trace depends on, besides its rows."""
        parallel, sections = layout.config.parallel, layout.config.plugins
        transforms = layout.plugins.implementers("transform_model")
        untied = parallel.pipeline > 1 and ties_embeddings(self.workload.skeleton)
        options = tuple(repr(sections[name]) for name in transforms)
        gathers = parallel.zero == 3 and bool(transforms)  # a transform may allow for that
        return (parallel.tensor, parallel.sequence, untied, gathers, options)

    def _stage_ranges(self, layout: Layout, layers: int) -> list[range]:
        stages = layout.config.parallel.pipeline
        if stages == 1:
            return [range(layers)]
        if self._whole is None:
            run = planned_run(self.workload, layout.config, Grid(), torch.device("cpu"))
            transform(run, self.workload, layout.plugins)
            self._whole = run.model
        if stages not in self._ranges:
            self._ranges[stages] = stage_ranges(self._whole, stages)
        return self._ranges[stages]


def _amended(simulated: SimulatedStep, micro_batches: int, plugins: Plugins, run: Any) -> RankCost:
    costs, sections = [], run.config.plugins
    names = plugins.implementers("estimate")
    suspects = one_of([n for n in names if not plugin_of(sections[n]).source.built_in] or names)
    for moment in simulated.passes:
        traffic = {key: copy.copy(value) for key, value in simulated.traffic.items()}
        cost = RankCost(
            simulated.trained, micro_batches, moment, replace(simulated.update), traffic
        )
        plugins.hook.estimate(cost=cost, run=run)
        _tidy(cost, suspects)
        costs.append(cost)
    return max(costs, key=lambda cost: cost.passes.total)


def _tidy(cost: RankCost, plugin: str) -> None:
    """Round what a plugin wrote to whole bytes, and refuse what cannot be a size or a group."""
    sizes: list[tuple[Any, str]] = [(traffic, "bytes") for traffic in cost.traffic.values()]
    sizes += [
        (memory, part.name) for memory in (cost.passes, cost.update) for part in fields(Memory)
    ]
    for owner, name in sizes:
        value = getattr(owner, name, None)
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise PluginError(f"Plugin {plugin} failed in estimate: it set {name} to {value!r}.")
        setattr(owner, name, round(float(value)))
    for traffic in cost.traffic.values():
        if traffic.along not in get_args(Along):
            raise PluginError(
                f"Plugin {plugin} failed in estimate: traffic goes along "
                f"{one_of(get_args(Along))}, not {traffic.along!r}."
            )


def _untraceable(error: Exception) -> Untraceable:
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    if is_out_of_memory(error):
        cause = "it needs real values, and is too large to run here"
    return Untraceable(
        f"This model cannot be traced without its weights ({cause}). Plan a smaller data.seq_len "
        "or model, or train one step and read peak_memory_bytes in summary.json."
    )
