"""A plan as text, and as JSON."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from isotrain.preflight.plan.planning import Plan
from isotrain.preflight.plan.predict import Prediction
from isotrain.preflight.plan.ranking import Ranked
from isotrain.preflight.plan.step import StageCost
from isotrain.runtime.cost import Memory
from isotrain.support.quantities import counted, format_size
from isotrain.support.tables import format_table

FORMAT_VERSION = 1
_PARTS = [part.name for part in dataclasses.fields(Memory)]

_RARE_AXES = ("context", "expert")  # shown only where their degree is above 1


def as_json(plan: Plan) -> dict[str, Any]:
    given, workload, ranked = plan.given, plan.workload, plan.ranked or []
    return {
        "format_version": FORMAT_VERSION,
        **_outcome(given),
        "device": workload.facts.device,
        "precision": given.layout.config.train.precision,
        "parameters": workload.facts.parameters,
        "seq_len": workload.length,
        "device_bytes": workload.facts.device_bytes,
        "usable_bytes": given.usable_bytes,
        "stages": [_stage(stage) for stage in given.stages],
        "sampling": given.sampling and dataclasses.asdict(given.sampling),
        "assumed_speeds": dataclasses.asdict(plan.speeds),
        "best_overrides": ranked[0].overrides if ranked else None,
        "ranking": [
            {
                "overrides": found.overrides,
                "relative_step_time": found.seconds / ranked[0].seconds,
                **_outcome(found.prediction),
            }
            for found in ranked
        ],
        "chosen": plan.chosen,
        "notes": plan.notes,
    }


def _outcome(prediction: Prediction) -> dict[str, Any]:
    layout, wire = prediction.layout, prediction.wire
    config = layout.config
    return {
        "fits": prediction.fits,
        "peak_bytes": prediction.peak_bytes,
        "wire_bytes_per_step": wire.total,
        "wire_bytes_within_hosts": wire.within_hosts,
        "wire_bytes_between_hosts": wire.between_hosts,
        "pipeline_bubble": prediction.bubble,
        "layout": {
            "hosts": config.cluster.hosts,
            "devices": config.cluster.devices,
            "data": config.degrees["data"],
            **dataclasses.asdict(config.parallel),
            "micro_batch": layout.rows,
            "micro_batches": layout.micro_batches,
            "loss": prediction.loss,
            "plugins": list(layout.plugins.names),
        },
    }


def _stage(stage: StageCost) -> dict[str, Any]:
    cost = stage.cost
    return {
        "ranks": list(stage.ranks),
        "layers": list(stage.layers),
        "peak_bytes": stage.peak.total,
        "passes": dataclasses.asdict(cost.passes),
        "update": dataclasses.asdict(cost.update),
        "offloaded_bytes": stage.cost.host,
        "checkpoint_bytes": stage.checkpoint_bytes,
        "sent_bytes": {name: sent.bytes for name, sent in cost.traffic.items() if sent.bytes},
    }


def as_text(plan: Plan, key_start: str = "") -> str:
    """`key_start` goes before each key that is proposed."""
    ranking = _ranking(plan, key_start)
    sections = [_heading(plan), _memory(plan.given), _summary(plan), plan.notes, ranking]
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def _heading(plan: Plan) -> Iterator[str]:
    layout, workload = plan.given.layout, plan.workload
    config, facts = layout.config, workload.facts
    cluster, parallel = config.cluster, config.parallel
    shown = {k: n for k, n in config.degrees.items() if n > 1 or k not in _RARE_AXES}
    devices = counted(cluster.devices, f"{facts.device} device")
    sequence = ", sequence" if parallel.sequence else ""
    yield (
        f"{facts.parameters / 1e6:,.1f}M parameters in {config.train.precision}, on "
        f"{counted(cluster.hosts, 'host')} of {devices} "
        f"with {format_size(facts.device_bytes)} each."
        + (" For GPUs, add --device cuda." if facts.device == "cpu" else "")
    )
    yield (
        f"{' x '.join(f'{key} {degree}' for key, degree in shown.items()).capitalize()}, "
        f"ZeRO-{parallel.zero}{sequence}. A rank's step is "
        f"{layout.micro_batches} x {counted(layout.rows, 'row')} of {workload.length:,} tokens."
    )
    yield f"Plugins: {', '.join(layout.plugins.names) or 'none'}."
    for key, value in plan.chosen.items():
        yield f"{key}=auto is {value}."


def _memory(prediction: Prediction) -> list[str]:
    rows = [["ranks", "during", *_PARTS, "total"]]
    for stage in prediction.stages:
        first, last = stage.ranks[0], stage.ranks[-1]
        ranks = f"{first}-{last}" if last > first else str(first)
        moments = {"sampling": prediction.sampling} if prediction.sampling else {}
        moments |= {"passes": stage.cost.passes, "update": stage.cost.update}
        for moment, memory in moments.items():
            sizes = [getattr(memory, part) for part in _PARTS]
            rows.append([ranks, moment, *map(format_size, sizes), format_size(memory.total)])
            ranks = ""
    return format_table(rows, left={0, 1})


def _summary(plan: Plan) -> Iterator[str]:
    given, wire = plan.given, plan.given.wire
    yield (
        f"Traffic per step: {format_size(wire.within_hosts)} within hosts, "
        f"{format_size(wire.between_hosts)} between hosts."
    )
    yield f"Pipeline bubble: {given.bubble:.0%}."
    saving = max(stage.checkpoint_bytes for stage in given.stages)
    offloaded = max(stage.cost.host for stage in given.stages)
    always = f"{format_size(offloaded)} offloaded, and " if offloaded else ""
    yield f"Host memory for each rank: {always}{format_size(saving)} while a checkpoint is written."
    yield (
        f"It {'fits' if given.fits else 'does not fit'}: "
        f"the peak is {format_size(given.peak_bytes)}, "
        f"and a device has {format_size(given.usable_bytes)} for tensors."
    )


def _ranking(plan: Plan, key_start: str) -> Iterator[str]:
    if plan.ranked is None:
        return
    if not plan.ranked:
        yield (
            "No layout fits. Add devices or memory, or change the run: a lower data.seq_len, "
            "train.precision=bf16, optimizer=adamw_8bit, or a plugin that trains fewer weights."
        )
        return
    best, speeds = plan.ranked[0], plan.speeds
    yield (
        f"Layouts that fit, fastest first, assuming {speeds.tflops:g} TFLOP/s a device, "
        f"{speeds.within_gbit:g} Gbit/s within a host and {speeds.between_gbit:g} between hosts:"
    )
    names = ["data", "tensor", "pipeline", "zero", "micro", "peak", "within", "between", "bubble"]
    rows = [[*names, "time", "with"], *(_ranking_row(found, best) for found in plan.ranked)]
    yield from format_table(rows, left={len(names) + 1})
    yield f"\nFor the best, add:\n  {' '.join(key_start + word for word in best.overrides)}"


def _ranking_row(found: Ranked, best: Ranked) -> list[str]:
    prediction, layout = found.prediction, found.prediction.layout
    parallel, wire, plugins = layout.config.parallel, prediction.wire, layout.plugins
    degrees = layout.config.degrees
    extras = [f"{key}={degrees[key]}" for key in _RARE_AXES if degrees[key] > 1]
    if parallel.sequence:
        extras.append("sequence")
    if parallel.offload != "none":
        extras.append(f"offload={parallel.offload}")
    modelled = {*plugins.implementers("transform_model"), *plugins.implementers("estimate")}
    extras += [name for name in plugins.names if name in modelled]
    numbers = [degrees["data"], parallel.tensor, parallel.pipeline, parallel.zero, layout.rows]
    return [
        *map(str, numbers),
        *map(format_size, [prediction.peak_bytes, wire.within_hosts, wire.between_hosts]),
        f"{prediction.bubble:.0%}",
        f"{found.seconds / best.seconds:.2f}",
        ", ".join(extras),
    ]
