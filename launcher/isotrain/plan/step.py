"""Simulates one step of one pipeline stage: the traced passes, beside the engine's buffers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from isotrain.context.cost import Memory, Traffic
from isotrain.plan.engines import EngineFacts, EngineModel, MasterGradients, ShardedOptimizer
from isotrain.plan.ledger import Ledger
from isotrain.plan.trace import Span, Trace, weights_of
from isotrain.plan.zero3 import ShardedWeights


@dataclass(frozen=True)
class Stage:
    number: int
    layers: range
    in_flight: int  # micro-batches whose activations it holds at once


@dataclass(frozen=True)
class SimulatedStep:
    trained: int
    passes: tuple[Memory, ...]  # the moments that may be the peak, once plugins have their say
    update: Memory
    traffic: dict[str, Traffic]
    host_bytes: int


def simulate(
    trace: Trace, stage: Stage, facts: EngineFacts, rows: int, step_rows: float
) -> SimulatedStep:
    """`rows` are a micro-batch's; where they are not the trace's, activations are scaled to them.

    `step_rows` are those that an average copy of the model takes in a step.
    """
    blocks = trace.stage(stage.layers)
    first, last = stage.layers.start == 0, stage.layers.stop == len(trace.layers)
    weights, scale, ledger = weights_of(blocks), rows / trace.rows, Ledger()
    now, hidden = ledger.now, int(trace.hidden_bytes * scale)
    now.weights += sum(block.buffer_bytes for block in blocks)
    engine = _engine_class(facts, any(w.trained for w in weights))(facts, weights, ledger)
    now.buffers += hidden * ((not first) + (not last))  # where the neighbours' tensors land

    forward = [span for block in blocks for span in block.forward.spans]
    backward = [span for block in reversed(blocks) for span in block.backward.spans]
    uses = [span.uses for span in (*forward, *backward) if span.uses]
    others = 0
    # The second micro-batch meets the first one's gradients, and later ones are like it.
    passes = min(2, facts.micro_batches)
    for number in range(1, passes + 1):
        in_flight = min(stage.in_flight, facts.micro_batches - number + 1)
        engine.begin_pass(uses)
        now.activations += 0 if first else hidden
        _follow(forward, engine, scale)
        if number == 1:
            kept = now.activations
        # Older and younger micro-batches wait, each with all that it kept.
        others = (in_flight - 1) * kept
        now.activations += others + (0 if last else hidden)
        _follow(backward, engine, scale)
        now.activations = now.logits = 0
        engine.end_pass(last=number == passes)

    per_step = step_rows / trace.rows
    traffic = engine.traffic()
    sent = sum(block.forward.sent + block.backward.sent for block in blocks)
    traffic["tensor"] = Traffic("tensor", int(sent * per_step))
    if not last:
        traffic["next_stage"] = Traffic("next_stage", int(trace.hidden_bytes * per_step))
    if not first:
        traffic["previous_stage"] = Traffic("previous_stage", int(trace.hidden_bytes * per_step))
    if tied := sum(weight.elements for weight in weights if weight.tied and weight.trained):
        traffic["tied"] = Traffic("end_stages", tied * facts.sum_itemsize)
    moments = (replace(ledger.peak), replace(ledger.peak_apart_from_gradients))
    update = engine.update() if engine.elements else replace(now)
    return SimulatedStep(engine.elements, moments, update, traffic, engine.host_bytes)


def _follow(spans: Iterable[Span], engine: EngineModel, scale: float) -> None:
    ledger, now = engine.ledger, engine.now
    for uses, gradient, high, change in spans:
        if uses:
            engine.use(uses)
        elif gradient:
            engine.gradient(gradient)
        ledger.look(int(high.activations * scale), high.logits, 0, high.new_gradients)
        now.activations += int(change.activations * scale)
        now.logits += change.logits
        now.buffers += change.new_gradients


def _engine_class(facts: EngineFacts, trains: bool) -> type[EngineModel]:
    stage = facts.zero["stage"]
    if stage == 3:
        return ShardedWeights
    bf16_optimizer = facts.sum_itemsize > facts.itemsize if stage == 1 else False
    if bf16_optimizer and trains and not facts.offloads("optimizer"):
        return MasterGradients
    return ShardedOptimizer if stage and trains else EngineModel
