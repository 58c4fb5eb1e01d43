"""Adds micro-batch gradients locally, then reduces the sum to its owning shard once per step."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import hookimpl, option
from isotrain_plugins.deferred_reduce.applicability import reason_to_stand_down

if TYPE_CHECKING:
    from isotrain import Config, ModelFacts, RankCost, Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 10  # its `wrap_step` encloses the other plugins', so that the reduction comes last
REDUCES_GRADIENTS = True

_WIRE_BYTES = {"fp32": 4, "bf16": 2, "bfp16": 2, "fp16": 2}
_UNUSED_SETTINGS = ("overlap_comm", "contiguous_gradients", "reduce_scatter", "reduce_bucket_size")


@dataclass(frozen=True)
class Options:
    bucket_mb: float = option(
        32.0, "MiB of gradient that a rank puts into one collective.", minimum=0.001
    )


@hookimpl
def stand_down(config: Config, facts: ModelFacts) -> str | None:
    return reason_to_stand_down(config, facts)


@hookimpl
def before_training(run: Run) -> None:
    from isotrain_plugins.deferred_reduce.reducer import Reducer

    run.state("deferred_reduce")["reducer"] = Reducer(run, _bucket_bytes(run))
    given = run.config.deepspeed.get("zero_optimization") or {}
    if run.rank == 0 and (idle := [key for key in _UNUSED_SETTINGS if key in given]):
        run.note(
            f"deferred_reduce replaces DeepSpeed's reduction, so {', '.join(idle)} in "
            "deepspeed.zero_optimization will not apply. To use DeepSpeed's, set "
            "plugins.deferred_reduce.enabled=false."
        )


@hookimpl
def wrap_step(run: Run) -> AbstractContextManager[None]:
    return run.state("deferred_reduce")["reducer"].step()


@hookimpl
def estimate(cost: RankCost, run: Run) -> None:
    from isotrain import Traffic

    config, ranks, on_cpu = run.config, run.grid.data_ranks, run.device.type == "cpu"
    wire_type = config.deepspeed.get("communication_data_type") or config.train.precision
    whole, sent = 4 * cost.trained, _WIRE_BYTES.get(wire_type, 4) * cost.trained
    offloaded = whole // ranks if on_cpu and config.parallel.offloads_optimizer else 0
    bucket = min(sent, _bucket_bytes(run))
    if run.grid.stages == 1:  # a pipeline's stage holds whole fp32 sums without this plugin too
        # With one micro-batch, gradients only take the room that its activations free.
        cost.passes.gradients = offloaded + (whole if cost.micro_batches > 1 else 0)
    cost.passes.buckets = 0
    # The reduction, not the optimizer's step, is now the peak after the passes.
    cost.update.gradients = offloaded + whole + whole // ranks
    cost.update.buckets = bucket + (bucket if on_cpu else bucket // ranks)
    cost.update.buffers = 0  # 16-bit rows are widened only after their larger sums are freed
    cost.traffic["gradients"] = Traffic("data", sent * (ranks - 1) // ranks, ring=False)


@hookimpl
def report(run: Run) -> dict[str, Any]:
    reducer = run.state("deferred_reduce")["reducer"]
    counts, ranks, stage = reducer.counts, run.grid.data_ranks, run.config.parallel.zero
    if not (steps := counts["steps"]):
        return {"note": "No step ran in this process, so nothing was measured."}
    micro_batches = counts["micro_batches"] / steps
    stock_reductions = 1 if stage == 1 else micro_batches
    # Except for ZeRO-3 on GPUs, DeepSpeed all-reduces, which sends twice a reduce-scatter's bytes.
    scatters = stage == 3 and run.device.type == "cuda"
    scatter_bytes = reducer.elements * reducer.wire_dtype.itemsize * (ranks - 1) / ranks
    return {
        "micro_batches_per_step": micro_batches,
        "reductions_per_step": 1,
        "collectives_per_step": counts["collectives"] // steps,
        "bytes_sent_per_step": counts["bytes"] // steps,
        "unsharded_gradient_bytes": reducer.most_held_bytes,
        "baseline": {
            "what": f"DeepSpeed's own reduction at stage {stage}, calculated",
            "reductions_per_step": stock_reductions,
            "bytes_sent_per_step": round(stock_reductions * scatter_bytes * (1 if scatters else 2)),
        },
    }


def _bucket_bytes(run: Run) -> int:
    return int(run.config.plugins.deferred_reduce.bucket_mb * 2**20)
