"""What `train.exact` and keyed dropout give, and what they cost.

python benchmarks/exact.py digests            200 steps on four layouts, in fp32 and bf16
python benchmarks/exact.py speed ALPACA.json  SmolLM2-135M, in turns
"""

import argparse
import json
import statistics
import sys
import tempfile

import isotrain

STEPS = 200
JOB = [
    "recipe=tiny",
    "train.exact=true",
    f"train.steps={STEPS}",
    "train.global_batch=7",
    "data.seq_len=32",
    "data.eval=null",
    "model.config.attention_dropout=0.1",
    "model.config.tie_word_embeddings=true",
    "optimizer.weight_decay=0.1",
    "run.sample=null",
]
SHARD_ALL = "deepspeed.zero_optimization.stage3_param_persistence_threshold=0"
LAYOUTS = [
    "",
    "cluster.devices=3 parallel.zero=2 deepspeed.zero_optimization.reduce_bucket_size=1000",
    f"cluster.devices=2 parallel.zero=3 {SHARD_ALL}",
    "cluster.devices=2 parallel.pipeline=2",
]
MORE_LAYOUTS = [
    "plugins.recompute.enabled=true train.micro_batch=auto",
    "cluster.devices=4 parallel.pipeline=2 parallel.zero=1",
    "cluster.devices=2 train.micro_batch=3",
]
SMOL = (
    "model.name=HuggingFaceTB/SmolLM2-135M train.steps=4 train.global_batch=8 data.seq_len=512 "
    "cluster.threads=2 run.tensorboard=false"
)
UNFUSED = "plugins.fused_layers.enabled=false"
LORA = "plugins.lora.enabled=true train.micro_batch=4"
TIMED = {
    "micro-batch 1": "train.micro_batch=1",
    "micro-batch 1, unfused": f"train.micro_batch=1 {UNFUSED}",
    "exact": "train.exact=true",
    "LoRA, unfused": f"{LORA} {UNFUSED}",
    "LoRA, keyed dropout": f"{LORA} plugins.lora.dropout=0.1",
}


def trained(words):
    with tempfile.TemporaryDirectory() as folder:
        run = isotrain.train([*words, f"run.dir={folder}"])
        lines = (run.dir / "metrics.jsonl").read_text().splitlines()
        return run.summary, [json.loads(line) for line in lines]


def digests():
    agree = True
    for precision in ("fp32", "bf16"):
        words = [*JOB, f"train.precision={precision}"]
        curves = [trained([*words, *layout.split()])[1] for layout in LAYOUTS]
        for layout, curve in zip(LAYOUTS, curves, strict=True):
            print(f"{precision} {curve[-1]['digest']} loss {curve[-1]['loss']:.6f} {layout}")
        agree &= len({tuple(line["digest"] for line in curve) for curve in curves}) == 1
    return int(not agree)


def speed(data, rounds, only):
    seconds, peaks = {name: [] for name in TIMED if only in name or only in TIMED[name]}, {}
    for _ in range(rounds):
        for name in seconds:
            summary, _ = trained([f"data.train={data}", *f"{SMOL} {TIMED[name]}".split()])
            seconds[name].append(summary["throughput"]["seconds_per_step"])
            peaks[name] = summary["peak_memory_bytes"] / 2**20
    for name, own in seconds.items():
        each = " ".join(f"{one:.2f}" for one in own)
        print(f"{name}: {statistics.median(own):.2f} s a step ({each}), {peaks[name]:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["digests", "speed"])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the jobs' names or overrides")
    flags = parser.parse_args()
    sys.exit(digests() if flags.what == "digests" else speed(flags.data, flags.rounds, flags.only))
