"""Compares what `isotrain plan` predicts with real runs: peak tensor memory, and wire bytes.

    python benchmarks/plan_accuracy.py [--only PATTERN] [--json FILE]

It needs Linux and a C++ compiler, and for the layouts on two hosts, the right to make network
namespaces. It exits 1 if any figure is off by more than 10%.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

import isotrain
from isotrain.compose.compose import compose
from isotrain.preflight.plan.planning import make_plan
from isotrain.preflight.plan.report import as_json

HERE = Path(__file__).resolve().parent
TARGET = 0.10
STEPS, GLOBAL_BATCH, LENGTH, VOCABULARY = 3, 8, 96, 2048

_DECODER = {
    "hidden_size": 192,
    "intermediate_size": 576,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 48,
}
MODELS = {
    "llama": _DECODER,
    "gemma2": _DECODER | {"sliding_window": 64},
    "mixtral": _DECODER | {"intermediate_size": 192, "num_local_experts": 4},
    "gpt2": {"n_embd": 192, "n_layer": 5, "n_head": 4, "n_positions": 512},  # with dropout
    "t5": {"d_model": 128, "d_ff": 800, "d_kv": 32, "num_layers": 4, "num_heads": 4},
}

STOCK = "plugins.deferred_reduce.enabled=false"
RECOMPUTE = "plugins.recompute.enabled=true"
_ZERO = "deepspeed.zero_optimization"
# These put a small model where a large one is by default: past a bucket and the reuse distance.
AS_IF_LARGE = (
    f"{_ZERO}.reduce_bucket_size=200000 {_ZERO}.stage3_prefetch_bucket_size=100000 "
    f"{_ZERO}.stage3_max_live_parameters=500000 {_ZERO}.stage3_max_reuse_distance=500000 "
    f"{_ZERO}.stage3_param_persistence_threshold=1000"
)
TWO, FOUR = "cluster.devices=2", "cluster.devices=4"
SUMMED = "train.precision=bf16 train.micro_batch=1"  # 16-bit gradients, which add up in fp32
LAYOUTS = [
    ("llama", "1 rank", "train.micro_batch=8"),
    ("llama", "1 rank, model's loss, eager", "train.loss=model model.attention=eager"),
    ("llama", "ZeRO-0 x 2", TWO),
    ("llama", "ZeRO-0 x 2, bf16", f"{TWO} train.precision=bf16"),
    ("llama", "ZeRO-0 x 2, bf16, 4 micro-batches", f"{TWO} {SUMMED}"),
    ("llama", "ZeRO-1 x 2, bf16, stock", f"{TWO} parallel.zero=1 {SUMMED} {STOCK}"),
    ("llama", "ZeRO-2 x 2, bf16, stock", f"{TWO} parallel.zero=2 {SUMMED} {STOCK}"),
    ("llama", "ZeRO-3 x 2, bf16, stock", f"{TWO} parallel.zero=3 {SUMMED} {STOCK}"),
    ("llama", "pipeline 2, bf16", f"{TWO} parallel.pipeline=2 {SUMMED}"),
    (
        "llama",
        "pipeline 2 x ZeRO-1 x 2, bf16",
        f"{FOUR} parallel.pipeline=2 parallel.zero=1 {SUMMED}",
    ),
    ("llama", "ZeRO-1 x 2, stock", f"{TWO} parallel.zero=1 {STOCK}"),
    ("llama", "ZeRO-2 x 2, stock", f"{TWO} parallel.zero=2 {STOCK}"),
    ("llama", "ZeRO-2 x 3, deferred", "cluster.devices=3 parallel.zero=2 train.micro_batch=1"),
    ("llama", "ZeRO-2 x 2, bf16, deferred", f"{TWO} parallel.zero=2 train.precision=bf16"),
    ("llama", "ZeRO-2 x 2, offload", f"{TWO} parallel.zero=2 parallel.offload=optimizer {STOCK}"),
    ("llama", "ZeRO-3 x 2, stock", f"{TWO} parallel.zero=3 {STOCK}"),
    ("llama", "ZeRO-3 x 2, deferred", f"{TWO} parallel.zero=3"),
    (
        "llama",
        "ZeRO-3 x 4, small buffers, recompute",
        f"{FOUR} parallel.zero=3 train.micro_batch=1 {STOCK} {AS_IF_LARGE} {RECOMPUTE}",
    ),
    ("llama", "tensor 2", f"{TWO} parallel.tensor=2"),
    ("llama", "tensor 2, sequence", f"{TWO} parallel.tensor=2 parallel.sequence=true"),
    ("llama", "pipeline 3", "cluster.devices=3 parallel.pipeline=3"),
    (
        "llama",
        "2 hosts: pipeline 2 x tensor 2",
        f"cluster.hosts=2 {TWO} parallel.pipeline=2 parallel.tensor=2",
    ),
    ("llama", "2 hosts: ZeRO-1 x 4", f"cluster.hosts=2 {TWO} parallel.zero=1 train.micro_batch=1"),
    ("llama", "LoRA over int8 x 2", f"{TWO} plugins.lora.enabled=true plugins.int8.enabled=true"),
    (
        "llama",
        "int8, tensor 2",
        f"{TWO} parallel.tensor=2 plugins.int8.enabled=true plugins.int8.mode=train",
    ),
    ("gpt2", "1 rank, recompute attention", f"{RECOMPUTE} plugins.recompute.scope=attention"),
    ("llama", "exact, ZeRO-0 x 2", f"{TWO} train.exact=true"),
    (
        "llama",
        "exact, ZeRO-2 x 2, bf16",
        f"{TWO} parallel.zero=2 train.exact=true train.precision=bf16",
    ),
    (
        "llama",
        "exact, ZeRO-2 x 2, small buffers",
        f"{TWO} parallel.zero=2 train.exact=true {AS_IF_LARGE}",
    ),
    (
        "llama",
        "exact, ZeRO-3 x 2, small buffers",
        f"{TWO} parallel.zero=3 train.exact=true {AS_IF_LARGE}",
    ),
    ("llama", "context 2", f"{TWO} parallel.context=2"),
    ("llama", "context 3 x ZeRO-3", "cluster.devices=3 parallel.context=3 parallel.zero=3"),
    ("mixtral", "expert 2", f"{TWO} parallel.expert=2"),
    ("mixtral", "expert 2 x ZeRO-1 x 2", f"{FOUR} parallel.expert=2 parallel.zero=1"),
    ("llama", "Muon, ZeRO-0 x 2", f"{TWO} optimizer=muon"),
    ("llama", "Muon, ZeRO-1 x 2", f"{TWO} optimizer=muon parallel.zero=1"),
    ("llama", "Muon, ZeRO-3 x 2", f"{TWO} optimizer=muon parallel.zero=3"),
    ("gpt2", "exact, pipeline 2", f"{TWO} parallel.pipeline=2 train.exact=true"),
    ("gpt2", "ZeRO-1 x 2, 8-bit Adam", f"{TWO} parallel.zero=1 optimizer=adamw_8bit"),
    ("gpt2", "pipeline 2 x ZeRO-1 x 2", f"{FOUR} parallel.pipeline=2 parallel.zero=1"),
    ("gemma2", "tensor 2 x ZeRO-2 x 2, stock", f"{FOUR} parallel.tensor=2 parallel.zero=2 {STOCK}"),
    (
        "gemma2",
        "pipeline 2, every 2nd recomputed",
        f"{TWO} parallel.pipeline=2 {RECOMPUTE} plugins.recompute.every=2",
    ),
    ("mixtral", "ZeRO-2 x 2, stock, SGD", f"{TWO} parallel.zero=2 optimizer=sgd {STOCK}"),
    ("t5", "ZeRO-0 x 2", TWO),
    ("t5", "ZeRO-3 x 2, recompute", f"{TWO} parallel.zero=3 {RECOMPUTE}"),
]


def build_meter(folder):
    """The overrides that make a run measure itself."""
    root, library = Path(torch.__file__).parent, folder / "allocator.so"
    compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC"]
    paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}"]
    source = HERE / "meter" / "allocator.cpp"
    subprocess.run([*compiler, *paths, source, "-lc10", "-o", library], check=True)
    plugin = HERE / "meter" / "plugin.py"
    return [f"plugins.meter.file={plugin}", f"plugins.meter.allocator={library}"]


def write_rows(path, length=LENGTH, vocabulary=VOCABULARY):
    """Rows at the full length, or a token short, so that batches hold padding."""
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(STEPS * GLOBAL_BATCH):
            ids = [rng.randrange(3, vocabulary) for _ in range(length - (number % 8 == 7))]
            print(json.dumps({"input_ids": ids, "labels": ids}), file=file)
    return path


def overrides_for(model_type, sizes, data, length=LENGTH, vocabulary=VOCABULARY):
    """The model is a folder beside the data, with a config and nothing else."""
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    folder = data.parent / model_type
    AutoConfig.for_model(model_type, vocab_size=vocabulary, **ids, **sizes).save_pretrained(folder)
    return [
        *(f"model.name={folder}", "model.pretrained=false"),
        *(f"data.train={data}", f"data.seq_len={length}", "data.shuffle=false"),
        *(f"train.steps={STEPS}", f"train.global_batch={GLOBAL_BATCH}", "run.tensorboard=false"),
    ]


def predicted(overrides):
    return as_json(make_plan(compose(overrides), top=0))


def measured(overrides, folder, plan):
    """None for a layout on two hosts, where namespaces cannot be made."""
    if "fused_layers" in plan["layout"]["plugins"]:  # it would stand down beside the meter
        overrides = [*overrides, "plugins.fused_layers.enabled=true"]
    if "cluster.hosts=2" not in overrides:
        return isotrain.train([*overrides, f"run.dir={folder}"]).summary["plugins"]["meter"]
    sys.path.append(str(HERE.parent / "tests"))
    from support.hosts import Hosts

    with Hosts(2) as hosts:
        if not hosts.isolated:
            return None
        for ended in hosts.train(overrides, [folder, folder]):
            if ended.status:
                raise RuntimeError(ended.stderr)
    return json.loads((folder / "summary.json").read_text())["plugins"]["meter"]


def compare(plan, run):
    """Each figure as (predicted, measured)."""
    keys = ["peak_bytes"]
    keys += ["wire_bytes_per_step"] * (plan["layout"]["hosts"] * plan["layout"]["devices"] > 1)
    keys += ["wire_bytes_between_hosts"] * (plan["layout"]["hosts"] > 1)
    return {key: (plan[key], run[key]) for key in keys}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a pattern for 'MODEL LAYOUT'")
    parser.add_argument("--json", type=Path, help="also write every plan and measurement here")
    flags = parser.parse_args()
    lines, records, errors = [], [], []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["ISOTRAIN_CACHE"] = str(folder / "cache")
        meter, data = build_meter(folder), write_rows(folder / "rows.jsonl")
        for number, (model, name, layout) in enumerate(LAYOUTS):
            if not re.search(flags.only, f"{model} {name}"):
                continue
            overrides = [*overrides_for(model, MODELS[model], data), *layout.split()]
            plan = predicted(overrides)
            run = measured([*overrides, *meter], folder / str(number), plan)
            if run is None:
                lines.append(f"| {model} | {name} | skipped: no network namespaces | | |")
                continue
            pairs = list(compare(plan, run).values())
            errors += [abs(guess / truth - 1) for guess, truth in pairs]
            cells = [f"{truth / 2**20:.1f} ({guess / truth - 1:+.1%})" for guess, truth in pairs]
            lines.append(f"| {' | '.join([model, name, *cells, *[''] * (3 - len(cells))])} |")
            records.append({"model": model, "layout": name, "plan": plan, "measured": run})
            print(lines[-1], file=sys.stderr)
    if not errors:
        parser.error(f"--only {flags.only} leaves nothing to measure")
    if flags.json:
        flags.json.write_text(json.dumps(records, indent=2))
    print("\nMeasured MiB, with the plan's error.\n")
    print("| model | layout | peak tensors | wire per step | between hosts |\n" + "|---" * 5 + "|")
    print(*lines, sep="\n")
    print(f"\nLargest error: {max(errors):.1%}; the target is {TARGET:.0%}.")
    return int(max(errors) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
