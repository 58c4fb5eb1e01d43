"""What a rank keeps in memory when SmolLM2-135M is split, beside the whole model on one rank.

    python benchmarks/model_split.py [overrides]

This file is also the plugin that measures. As each optimizer step ends, weights, gradients and
optimizer state are all alive and no activation is; it then adds up every tensor in the process.
"""

import gc
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import isotrain

MARK = isotrain.Mark.NEITHER
LAYOUTS = {
    "whole": [],
    "pipeline 2": ["cluster.devices=2", "parallel.pipeline=2"],
    "tensor 3": ["cluster.devices=3", "parallel.tensor=3"],
}
MIB = 2**20


def live_tensor_bytes() -> int:
    import torch

    gc.unfreeze()  # or the collector would not list the model
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@isotrain.hookimpl
def before_training(run: Any) -> None:
    peaks = run.state("held").setdefault("peaks", [])
    run.engine.state.optimizer.register_step_post_hook(lambda *_: peaks.append(live_tensor_bytes()))


@isotrain.hookimpl
def report(run: Any) -> dict[str, Any]:
    def by_rank(value: int) -> list[float]:
        return run.grid.add_up(*(value * (rank == run.rank) for rank in range(run.world_size)))

    trained = sum(p.numel() for p in run.model.parameters() if p.requires_grad)
    return {"parameters": by_rank(trained), "bytes": by_rank(max(run.state("held")["peaks"]))}


def measure(layout: list[str]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch) / "text.txt").write_text("Many hands make light work. " * 100)
        folder, summary = isotrain.train(
            [
                "model.name=HuggingFaceTB/SmolLM2-135M",
                f"data.train={text}",
                "data.seq_len=16",
                "train.global_batch=2",
                "train.micro_batch=1",
                "train.steps=2",
                f"plugins.held.file={__file__}",
                f"run.dir={scratch}/run",
                *layout,
                *sys.argv[1:],
            ]
        )
        return summary, list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def main() -> None:
    results = {name: measure(layout) for name, layout in LAYOUTS.items()}
    whole = results["whole"][0]["plugins"]["held"]
    columns = ("rank", "share", "tensor MiB", "of whole", "process MiB", "last loss", "last norm")
    print(f"{'':12}" + "".join(f"{column:>12}" for column in columns))
    for name, (summary, steps) in results.items():
        held = summary["plugins"]["held"]
        for rank, (parameters, size) in enumerate(zip(*held.values(), strict=True)):
            print(
                f"{name:12}{rank:12}{parameters / whole['parameters'][0]:12.3f}{size / MIB:12.0f}"
                f"{size / whole['bytes'][0]:12.3f}"
                f"{summary['peak_memory_bytes_by_rank'][rank] / MIB:12.0f}"
                f"{steps[-1]['loss']:12.5f}{steps[-1]['grad_norm']:12.4f}"
            )


if __name__ == "__main__":
    main()
