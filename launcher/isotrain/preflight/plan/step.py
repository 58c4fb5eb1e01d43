"""Simulates one step of one pipeline stage: the traced passes, the engine and the plugins."""

import copy
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, get_args

from isotrain.config.plugins import plugin_of
from isotrain.config.schema import Config
from isotrain.config.suggest import one_of
from isotrain.distributed.deepspeed.settings import engine_settings
from isotrain.distributed.exact.sum_storage import exchanged_at_once, shards_sums
from isotrain.preflight.plan.engines import (
    FP32,
    INT64,
    EngineFacts,
    EngineModel,
    MasterGradients,
    ShardedOptimizer,
)
from isotrain.preflight.plan.trace import Block, Interval, Pass, Trace
from isotrain.preflight.plan.workload import Layout
from isotrain.preflight.plan.zero3 import ShardedWeights
from isotrain.runtime.cost import Along, Memory, RankCost, Traffic
from isotrain.runtime.run import Run
from isotrain.support.errors import PluginError


@dataclass(frozen=True)
class StageCost:
    """The costliest rank of a pipeline stage."""

    ranks: range
    layers: range
    cost: RankCost
    checkpoint_bytes: int  # the copy in host memory from which a checkpoint is written
    flops: float  # in a step
    operations: int

    @property
    def peak(self) -> Memory:
        return max(self.cost.passes, self.cost.update, key=lambda memory: memory.total)


@dataclass(frozen=True)
class _FrozenCost:
    """What a frozen model adds to a stage, in bytes."""

    weights: int
    host: int
    peak: Memory  # of its own pass
    output: int  # kept until the trained model's backward pass
    gathered: int  # sent in a step
    passes: tuple[Pass, ...]


def simulate(
    trace: Trace,
    layers: range,
    layout: Layout,
    run: Run,
    parameters: int,
    frozen_layers: list[range],
) -> StageCost:
    """`run` is the stage's first rank. The trace's activations are scaled to the layout's rows."""
    config, grid, blocks = layout.config, run.grid, trace.stage(layers)
    settings = engine_settings(config, layout.rows, parameters)
    run.hook.configure_deepspeed(settings=settings, run=run)
    facts = EngineFacts(config, settings, layout.micro_batches, run.device_type)
    engine, scale = _engine(facts, blocks), layout.rows / trace.rows
    now, hidden = engine.now, int(trace.hidden_bytes * scale)
    first, last = grid.stage == 0, grid.stage == grid.stages - 1
    pairs = zip(trace.frozen, frozen_layers, strict=True)
    frozen = [_frozen_cost(model, stage_layers, facts, scale) for model, stage_layers in pairs]
    now.weights += sum(block.buffer_bytes for block in blocks)
    now.weights += sum(model.weights for model in frozen)
    from_previous = 0 if first else hidden  # the activations that this stage receives
    from_next = 0 if last else hidden  # the gradient that it receives
    now.buffers += from_previous + from_next

    forward = [interval for block in blocks for interval in block.forward.intervals]
    backward = [interval for block in reversed(blocks) for interval in block.backward.intervals]
    uses = [interval.uses for interval in (*forward, *backward) if interval.uses]
    # The second micro-batch runs beside the gradients of the first. Later ones peak the same.
    simulated = min(2, facts.micro_batches)
    for number in range(simulated):
        engine.begin_pass(uses)
        for model in frozen:  # A pipeline runs them before the step, and keeps no output here.
            if number == 0 or grid.stages == 1:
                engine.observe(model.peak.activations, model.peak.logits, 0, model.peak.buffers)
            if grid.stages == 1:
                now.logits += model.output
        now.activations += from_previous
        _replay(forward, engine, scale)
        # The other micro-batches in flight wait, each with all that its forward pass kept.
        now.activations *= min(grid.stages - grid.stage, facts.micro_batches - number)
        now.activations += from_next
        _replay(backward, engine, scale)
        now.activations = now.logits = 0
        engine.end_pass(last=number == simulated - 1)

    passes = [pass_ for block in blocks for pass_ in (block.forward, block.backward)]
    passes += [pass_ for model in frozen for pass_ in model.passes]
    per_step = config.rows_per_step / config.data_parallel / trace.rows
    traffic = engine.traffic()
    if gathered := sum(model.gathered for model in frozen):
        traffic["weights"].bytes += gathered
    sent = sum((pass_.sent for pass_ in passes), Counter[str]())
    traffic["tensor"] = Traffic("tensor", int(sent["tensor"] * per_step))
    for axis in ("context", "expert"):
        if sent[axis]:
            traffic[axis] = Traffic(axis, int(sent[axis] * per_step), ring=False)
    if not last:
        crossing = sum(model.hidden_bytes for model in (trace, *trace.frozen))
        traffic["next_stage"] = Traffic("next_stage", int(crossing * per_step))
    if not first:
        traffic["previous_stage"] = Traffic("previous_stage", int(trace.hidden_bytes * per_step))
    if tied := sum(weight.elements for weight in engine.trained if weight.tied):
        traffic["tied"] = Traffic("end_stages", tied * facts.sum_itemsize)
    cost = RankCost(engine.elements, layout.micro_batches, now, now, traffic)
    cost.host = engine.host_bytes + sum(model.host for model in frozen)
    cost.layers, cost.hidden_bytes = layers, hidden
    cost = _with_estimates(cost, engine, blocks, layout, run)
    return StageCost(
        ranks=range(grid.rank, grid.rank + grid.stage_ranks),
        layers=layers,
        cost=cost,
        checkpoint_bytes=engine.elements * FP32 * (1 + config.optimizer.moments) // facts.ranks,
        flops=sum(pass_.flops for pass_ in passes) * layout.most_rows / trace.rows,
        operations=sum(pass_.operations for pass_ in passes) * facts.micro_batches,
    )


def _frozen_cost(trace: Trace, layers: range, facts: EngineFacts, scale: float) -> _FrozenCost:
    blocks = trace.stage(layers)
    engine, passes = _engine(facts, blocks), tuple(block.forward for block in blocks)
    intervals = [interval for pass_ in passes for interval in pass_.intervals]
    engine.begin_pass([interval.uses for interval in intervals if interval.uses])
    _replay(intervals, engine, scale)
    output, gathered = engine.now.activations + engine.now.logits, 0
    if facts.zero["stage"] == 3:
        if facts.ranks > 1:  # The output layer stays gathered.
            output += sum(weight.bytes for weight in trace.after.weights)
        gathered = engine.traffic()["weights"].bytes
    weights = engine.now.weights + sum(block.buffer_bytes for block in blocks)
    return _FrozenCost(weights, engine.host_bytes, engine.peak, output, gathered, passes)


def _engine(facts: EngineFacts, blocks: list[Block]) -> EngineModel:
    weights = list(dict.fromkeys(weight for block in blocks for weight in block.weights))
    stage = facts.zero["stage"]
    if stage == 3:
        return ShardedWeights(facts, weights)
    if stage == 0 or not any(weight.trained for weight in weights):
        return EngineModel(facts, weights)
    if stage == 1 and facts.sum_itemsize > facts.itemsize and not facts.offloads("optimizer"):
        return MasterGradients(facts, weights)
    return ShardedOptimizer(facts, weights)


def _replay(intervals: Iterable[Interval], engine: EngineModel, scale: float) -> None:
    now = engine.now
    for uses, gradient, high, change in intervals:
        if uses:
            engine.use(uses)
        elif gradient:
            engine.gradient(gradient)
        engine.observe(int(high.activations * scale), high.logits, 0, high.new_gradients)
        # The trace is of the whole model, so a stage may free what another stage allocated.
        now.activations = max(0, now.activations + int(change.activations * scale))
        now.logits = max(0, now.logits + change.logits)
        now.buffers += change.new_gradients


def _with_estimates(
    plain: RankCost, engine: EngineModel, blocks: list[Block], layout: Layout, run: Run
) -> RankCost:
    """Let the plugins amend each moment that may be the peak, and keep the larger result."""
    costs, sections = [], run.config.plugins
    names = layout.plugins.implementers("estimate")
    suspects = one_of([n for n in names if not plugin_of(sections[n]).source.built_in] or names)
    for moment in (engine.peak, engine.peak_apart_from_gradients):
        update = engine.update() if engine.elements else replace(engine.now)
        traffic = {key: copy.copy(value) for key, value in plain.traffic.items()}
        cost = replace(plain, passes=replace(moment), update=update, traffic=traffic)
        if run.config.train.exact:
            _add_exact_sums(cost, engine, blocks, run.config)
        run.config.optimizer.estimate(cost, run)
        run.hook.estimate(cost=cost, run=run)
        _round_and_validate(cost, suspects)
        costs.append(cost)
    return max(costs, key=lambda cost: cost.passes.total)


def _add_exact_sums(
    cost: RankCost, engine: EngineModel, blocks: list[Block], config: Config
) -> None:
    """An exact run keeps sums in 64 bits, in place of DeepSpeed's gradients."""
    facts, sums = engine.facts, engine.elements * INT64
    unused = engine.elements * FP32 if isinstance(engine, MasterGradients) else 0
    for memory in (cost.passes, cost.update):
        memory.gradients, memory.buckets = sums + unused, 0
    if facts.zero["stage"] == 0:
        cost.update.buffers = 0
    cost.traffic["gradients"] = engine.ring(2 * sums)
    bucket = facts.setting("reduce_bucket_size", 0)
    if shards_sums(config, engine.elements, bucket):
        # Gradients leave in a fixed order, so a whole block's gradients may be waiting.
        waiting = max(sum(w.bytes for w in block.weights if w.trained) for block in blocks)
        cost.passes.gradients = sums // facts.ranks + waiting
        exchanged = exchanged_at_once(bucket, "cpu" if facts.gloo else "cuda")
        cost.passes.buckets = 2 * exchanged * facts.itemsize  # going out and coming in
        cost.update.gradients = (sums + engine.elements * FP32) // facts.ranks
        embedding = sum(w.elements for w in blocks[0].weights if w.trained)
        per_pass = (engine.elements - embedding) * facts.itemsize + embedding * INT64
        cost.traffic["gradients"] = engine.ring(
            facts.micro_batches * per_pass + engine.elements * FP32
        )
    if tied := cost.traffic.get("tied"):
        tied.bytes = tied.bytes // facts.sum_itemsize * INT64


def _round_and_validate(cost: RankCost, plugin: str) -> None:
    """Round what a plugin wrote to whole bytes, and refuse what cannot be a size or a group."""
    sizes: list[tuple[Any, str]] = [(traffic, "bytes") for traffic in cost.traffic.values()]
    sizes += [
        (memory, part.name) for memory in (cost.passes, cost.update) for part in fields(Memory)
    ]
    for owner, name in [*sizes, (cost, "host")]:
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
