"""How long a save holds up training: Isotrain's beside DeepSpeed's `save_checkpoint`.

    python benchmarks/checkpoint_stall.py [overrides]

This file is also the plugin that takes the times, so both saves are of the same engine, in turns.
Each round is a plain step, DeepSpeed's save, a step, Isotrain's save, and two steps while it is
written. Beside the time for which training is blocked, it shows how much longer those two steps
take than plain ones, which counts the cores that the writing thread takes from them.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import isotrain

MARK = isotrain.Mark.NEITHER
SAVES = 3
ROUND = 4  # steps


@isotrain.hookimpl
def after_step(run: Any) -> None:
    times = run.state("stall")
    if run.step > 1:
        times.setdefault("steps", []).append([run.step, time.perf_counter() - times["resumed"]])
    if run.step > ROUND and run.step % ROUND == 2:
        while not (run.dir / "checkpoints" / f"step-{run.step - 2:08d}").exists():
            time.sleep(0.02)  # as a real interval between saves would allow
    if run.step % ROUND == ROUND - 1 and run.step < run.steps:
        started = time.perf_counter()
        run.engine.deepspeed.save_checkpoint(run.dir / "deepspeed")
        times.setdefault("deepspeed", []).append(time.perf_counter() - started)
        run.grid.add_up(0)
        shutil.rmtree(run.dir / "deepspeed", ignore_errors=True)
    times["resumed"] = time.perf_counter()


@isotrain.hookimpl
def report(run: Any) -> dict[str, Any]:
    return run.state("stall")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch) / "text.txt").write_text("Save early, and save often. " * 2000)
        _, summary = isotrain.train(
            [
                "model.name=HuggingFaceTB/SmolLM2-135M",
                f"data.train={text}",
                "data.seq_len=128",
                "train.global_batch=2",
                f"train.steps={SAVES * ROUND + 2}",
                f"checkpoint.every={ROUND}",
                "checkpoint.keep=1",
                f"plugins.stall.file={__file__}",
                f"run.dir={scratch}/run",
                *sys.argv[1:],
            ]
        )
    times = summary["plugins"]["stall"]
    seconds = dict(times["steps"])
    plain = statistics.median(took for step, took in seconds.items() if step % ROUND in (0, 3))
    saves = range(ROUND, SAVES * ROUND + 1, ROUND)
    delay = statistics.median(seconds[step + 1] + seconds[step + 2] - 2 * plain for step in saves)
    ours, theirs = summary["checkpoint_stall_seconds"], statistics.median(times["deepspeed"])
    print(f"A plain step takes {plain:.2f} s, and DeepSpeed's save blocks for {theirs:.2f} s.")
    print(f"Isotrain's blocks for {ours:.2f} s: {ours / theirs:.2f} of that.")
    print(f"It delays the next two steps by {delay:.2f} s in all: {delay / theirs:.2f} of that.")


if __name__ == "__main__":
    main()
