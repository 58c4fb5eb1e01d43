"""Partial transfers on and off, between two hosts on a slow link, with tensor degree 2.

    python benchmarks/partial_transfer.py [--rate 10mbit] [--steps 6] [overrides]

Each host is a network namespace that holds one stage, so this needs root and iproute2. The bytes
are the link's own counters over a whole run: packet headers, start-up and saving included.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.hosts import Hosts

RUN = [
    "recipe=tiny",
    "model.config.hidden_size=256",
    "model.config.tie_word_embeddings=false",
    "data.seq_len=128",
    "data.eval=null",
    "run.sample=null",
    "train.global_batch=8",
    "train.micro_batch=2",
    "schedule.warmup_steps=0",
    "cluster.devices=2",
    "cluster.threads=1",
    "parallel.pipeline=2",
    "parallel.tensor=2",
]


@dataclass(frozen=True)
class Measured:
    link_bytes: int
    step_seconds: float
    losses: list[float]


def measure(rate: str, overrides: list[str]) -> Measured:
    with Hosts(2, rate=rate) as hosts, tempfile.TemporaryDirectory() as scratch:
        folder, before = Path(scratch) / "run", sum(hosts.bytes_sent())
        for ended in hosts.train(overrides, [folder, folder]):
            if ended.status:
                sys.exit(ended.stderr)
        steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return Measured(
            sum(hosts.bytes_sent()) - before,
            statistics.median(step["step_seconds"] for step in steps[1:]),
            [step["loss"] for step in steps],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="10mbit", help="what each host may send, as tc takes it")
    parser.add_argument("--steps", type=int, default=6)
    flags, overrides = parser.parse_known_args()
    run = [*RUN, f"train.steps={flags.steps}", *overrides]
    off, on = (
        measure(flags.rate, [*run, f"plugins.partial_transfer.enabled={enabled}"])
        for enabled in ("false", "true")
    )
    print(f"{'':20}{'MB on the link':>16}{'seconds a step':>16}")
    for name, result in (("whole tensors", off), ("partial transfers", on)):
        print(f"{name:20}{result.link_bytes / 1e6:16.2f}{result.step_seconds:16.2f}")
    print(f"bytes: {on.link_bytes / off.link_bytes:.3f} of the baseline (target: at most 0.55)")
    print(f"speed: {off.step_seconds / on.step_seconds:.2f} times (target: at least 1.7)")
    print(f"losses: {'identical' if on.losses == off.losses else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
