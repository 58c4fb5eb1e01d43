"""What an exact run records: the conditions under which it holds, and its weights' digest."""

import functools
import operator
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrain.distributed.exact.sum_storage import piece_size, pieces
from isotrain.runtime.run import Run
from isotrain.support.errors import UserError
from isotrain.support.randomness import raw, seed_of

_LIBRARIES = ("isotrain", "torch", "transformers", "deepspeed", "peft", "bitsandbytes")


def make_repeatable(run: Run, stored: dict[str, Any] | None) -> None:
    """Fix the thread count, which changes the bits and by default depends on the rank count."""
    threads = stored["conditions"]["threads"] if stored else 1
    torch.set_num_threads(run.config.cluster.threads or threads)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def conditions(run: Run) -> dict[str, Any]:
    """Everything that changes the result's bits, besides the settings that give the run meaning."""
    on_gpu = run.device.type == "cuda"
    cuda = {"CUDA": torch.version.cuda, "cuBLAS workspace": os.getenv("CUBLAS_WORKSPACE_CONFIG")}
    # A pair's examples round differently in one line than in two padded ones.
    pairs = {"joined examples": run.plugins.any_has_trait("JOINS_ROWS")}
    return {
        **(cuda if on_gpu else {}),
        **(pairs if run.task.examples_per_row > 1 else {}),
        "device": torch.cuda.get_device_name(run.device) if on_gpu else _processor(),
        "threads": torch.get_num_threads(),
        **{library: version(library) for library in _LIBRARIES},
        "fused kernels": ", ".join(run.plugins.implementers("matrix_product")) or "none",
        "matrix product": "a plugin's" if run.hook.matrix_product(run=run) else "torch's",
        "train.loss": run.config.train.loss,
        "train.packed_attention": run.attention,
        "model.attention": run.config.model.attention,
    }


def check_conditions(run: Run, stored: dict[str, Any] | None) -> None:
    """Refuse ranks that differ, and warn of changes since the checkpoint. All ranks call it."""
    current, *others = run.grid.gather_objects(conditions(run))
    for rank, other in enumerate(others, 1):
        if differences := _differences(current, other):
            raise UserError(
                f"train.exact=true needs ranks that are alike, and rank {rank} differs from rank 0 "
                f"in {differences}. Make them the same."
            )
    run.note_once(
        "Exact: each row has a pass of its own, whatever train.micro_batch is, with "
        f"cluster.threads={current['threads']}."
    )
    if stored and (differences := _differences(stored["conditions"], current)):
        run.note_once(
            f"Warning: this run has changed in {differences}. From step {run.step + 1} on, its "
            "bits may not be those of an undisturbed run."
        )


def _differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(f"{k} ({old.get(k)} -> {new[k]})" for k in new if old.get(k) != new[k])


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    return f"{name or platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"


def trained_weights_digest(run: Run) -> str:
    """Sum the trained weights' bits, each multiplied by an odd number that its position decides.

    The ranks' parts then add up to one digest, however they are sharded. Every rank must call this.
    """
    size, totals, factors = piece_size(run.device), [], []
    for shard in run.engine.state.shards_to_save():
        bits = shard.view_in(shard.master).view(torch.int32)
        for piece in pieces(shard.start, shard.stop, bits.device):
            values = bits[piece.start - shard.start : piece.stop - shard.start]
            first = piece.start % size
            by_position = _factors(run.device)[first : first + len(values)]
            totals.append(values.long().mul_(by_position).sum())
            factors.append(seed_of(shard.local.name, piece.start // size) | 1)
    local_sum = sum(map(operator.mul, torch.stack(totals).tolist(), factors)) if totals else 0
    return f"{sum(run.grid.gather_objects(local_sum)) % 2**64:016x}"


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(raw(piece_size(device), "digest").view(np.int64) | 1).to(device)
