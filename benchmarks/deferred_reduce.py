"""Bytes and seconds per step between two hosts on a slow link, with and without deferred_reduce.

python benchmarks/deferred_reduce.py

Each host is a network namespace, so this needs `ip`, `tc` and the right to use them. Bytes are the
kernel's counts for both hosts' interfaces, headers included.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.hosts import Hosts

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 3,
}
# ZeRO stage, whether the reduction is deferred, micro-batches.
CASES = [(2, True, 1), *((stage, deferred, 8) for stage in (1, 2, 3) for deferred in (False, True))]

COUNTER = """
from pathlib import Path
from isotrain import hookimpl

@hookimpl
def after_step(metrics, run):
    run.grid.add_up(0)  # once all have arrived, all that they sent has been counted
    counters = Path("/proc/self/net/dev").read_text().split("eth0:")[1].split()
    metrics["link_bytes"] = run.grid.add_up(int(counters[8]))[0]
"""


def measure(
    hosts: Hosts,
    folder: Path,
    steps: int,
    stage: int,
    deferred: bool,
    micro_batches: int,
    *more: str,
) -> tuple[float, float, int]:
    """Bytes and seconds of a step after the first, and the model's bytes."""
    run = Path(tempfile.mkdtemp(dir=folder))
    overrides = [
        *(f"model.config.{key}={value}" for key, value in MODEL.items()),
        *["model.pretrained=false", "model.tokenizer=bytes", "train.micro_batch=1"],
        "train.precision=fp32",
        f"data.train={folder / 'rows.jsonl'}",
        f"train.steps={steps}",
        f"train.global_batch={2 * micro_batches}",
        f"parallel.zero={stage}",
        f"plugins.deferred_reduce.enabled={str(deferred).lower()}",
        f"plugins.counter.file={folder / 'counter.py'}",
        # ZeRO-3 would keep all of so small a model's weights gathered, as it cannot a large one's.
        "deepspeed.zero_optimization.stage3_param_persistence_threshold=0",
        *more,
    ]
    for ended in hosts.train(overrides, [run] * hosts.count, seconds=600):
        if ended.status:
            sys.exit(ended.stderr)
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    sent = records[-1]["link_bytes"] - records[-2]["link_bytes"]
    seconds = statistics.median(record["step_seconds"] for record in records[1:])
    return sent, seconds, 4 * json.loads((run / "summary.json").read_text())["parameters"]


def under_a_pipeline(folder: Path, steps: int) -> None:
    """Each rank is a host. Hidden states are counted too, and short rows keep them small."""
    (folder / "short.jsonl").write_text(64 * (json.dumps({"input_ids": [1, 2, 3, 4]}) + "\n"))
    split = ("parallel.pipeline=2", f"data.train={folder / 'short.jsonl'}", "data.eval=null")
    with Hosts(4) as hosts:
        for deferred in (False, True):
            sent, _, model_bytes = measure(hosts, folder, steps, 1, deferred, 8, *split)
            print(
                f"pipeline 2 x data 2, ZeRO-1, {'deferred' if deferred else 'stock'}: "
                f"{sent / 1e6:.2f} MB a step, {sent / (2 * model_bytes):.3f} times the least"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="50mbit", help="of each host's link, as tc takes it")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    seconds = {}
    with tempfile.TemporaryDirectory() as name, Hosts(2, rate=arguments.rate) as hosts:
        folder, rng = Path(name), random.Random(0)
        rows = ({"input_ids": rng.choices(range(256), k=32)} for _ in range(64))
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "counter.py").write_text(COUNTER)
        print("ZeRO  reduction  micro-batches  MB/step  over the least  s/step")
        for case in CASES:
            stage, deferred, micro_batches = case
            sent, seconds[case], model_bytes = measure(hosts, folder, arguments.steps, *case)
            print(
                f"{stage:>4}  {'deferred' if deferred else 'stock':<9} {micro_batches:>14} "
                f"{sent / 1e6:>8.2f} {sent / (2 * model_bytes):>15.3f} {seconds[case]:>7.2f}",
                flush=True,
            )
        under_a_pipeline(folder, arguments.steps)
    print(f"The model has {model_bytes / 1e6:.2f} MB. Speed over stock DeepSpeed:")
    for ours, stock in ((2, 2), (2, 1), (3, 3)):
        ratio = seconds[stock, False, 8] / seconds[ours, True, 8]
        print(f"deferred ZeRO-{ours} is {ratio:.2f} times as fast as stock ZeRO-{stock}")


if __name__ == "__main__":
    main()
