"""What a rank holds under `parallel.context` and `parallel.expert`, beside one process.

    python benchmarks/context_experts.py tinyshakespeare.txt

This file is also the plugin that counts.
"""

import sys
import tempfile
from contextlib import contextmanager

import isotrain

LAYOUT_ONLY = True
COMMON = "data.eval=null train.steps=2 train.micro_batch=1 run.sample=null run.tensorboard=false"
LONG_ROWS = (
    "model.name=HuggingFaceTB/SmolLM2-135M data.seq_len=4096 train.global_batch=1 "
    "data.shuffle=false plugins.fused_layers.enabled=false"
)
MIXTURE = "recipe=tiny train.global_batch=2 data.seq_len=256 " + " ".join(
    f"model.config.{size}"
    for size in (
        *("model_type=qwen3_moe", "num_hidden_layers=4", "hidden_size=512"),
        *("num_experts=32", "num_experts_per_tok=4", "moe_intermediate_size=384"),
    )
)


@isotrain.hookimpl
@contextmanager
def wrap_step(run):
    import torch

    weights, kept = {p.untyped_storage().data_ptr() for p in run.model.parameters()}, {}

    def count(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield
    run.state("counter")["activations"] = max(run.grid.gather(sum(kept.values())))


@isotrain.hookimpl
def after_step(run):
    states = run.engine.state.optimizer.state
    own = [p for name, p in run.model.named_parameters() if ".experts." in name]
    held = sum(tensor.nbytes for p in own for tensor in (p, *states[p].values()))
    run.state("counter")["expert state"] = max(run.grid.gather(held))


@isotrain.hookimpl
def report(run):
    return run.state("counter")


def main():
    counter = f"plugins.counter.file={__file__} plugins.counter.enabled=true"
    for job, axis, what in (
        (LONG_ROWS, "context", "activations"),
        (MIXTURE, "expert", "expert state"),
    ):
        for degree in (1, 2):
            words = f"{job} {COMMON} {counter} cluster.devices={degree} parallel.{axis}={degree}"
            with tempfile.TemporaryDirectory() as folder:
                files = [f"data.train={sys.argv[1]}", f"run.dir={folder}"]
                summary = isotrain.train([*words.split(), *files]).summary
            counted, process = summary["plugins"]["counter"][what], summary["peak_memory_bytes"]
            print(
                f"{axis} {degree}: {what} {counted / 2**20:,.0f} MiB, process "
                f"{process / 2**20:,.0f} MiB, loss at step 2 {summary['loss']:.5f}"
            )


if __name__ == "__main__":
    main()
