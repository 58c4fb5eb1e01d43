"""How long a save holds up training: Isotrain's beside DeepSpeed's `save_checkpoint`.

    python benchmarks/checkpoint_stall.py [overrides]

This file is also the plugin that takes the times, so both saves are of the same engine, in turns.
A stall is the time from a step's end to the next one's start. Steps are then held until the
background write is over, as a real interval between saves would allow, and that time is shown too.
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
EVERY = 2


@isotrain.hookimpl
def after_step(run: Any) -> None:
    times = run.state("stall")
    if run.step % EVERY:
        folder = run.dir / "deepspeed"
        started = time.perf_counter()
        run.engine.deepspeed.save_checkpoint(folder)
        times.setdefault("deepspeed", []).append(time.perf_counter() - started)
        run.grid.add_up(0)
        shutil.rmtree(folder, ignore_errors=True)
    times["step_ended"] = time.perf_counter()


@isotrain.hookimpl
def wrap_step(run: Any) -> None:
    times = run.state("stall")
    if run.step and run.step % EVERY == 0:
        times.setdefault("isotrain", []).append(time.perf_counter() - times["step_ended"])
        while not (run.dir / "checkpoints" / f"step-{run.step:08d}").exists():
            time.sleep(0.02)
        times.setdefault("written", []).append(time.perf_counter() - times["step_ended"])


@isotrain.hookimpl
def report(run: Any) -> dict[str, Any]:
    return run.state("stall")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch) / "text.txt").write_text("Save early, and save often. " * 100)
        _, summary = isotrain.train(
            [
                "model.name=HuggingFaceTB/SmolLM2-135M",
                f"data.train={text}",
                "data.seq_len=8",
                "train.global_batch=2",
                f"train.steps={SAVES * EVERY + 1}",
                f"checkpoint.every={EVERY}",
                "checkpoint.keep=1",
                f"plugins.stall.file={__file__}",
                f"run.dir={scratch}/run",
                *sys.argv[1:],
            ]
        )
    times = summary["plugins"]["stall"]
    ours, theirs, written = (
        statistics.median(times[key]) for key in ("isotrain", "deepspeed", "written")
    )
    print(f"DeepSpeed's save_checkpoint stalls {theirs:.2f} s")
    print(
        f"Isotrain stalls {ours:.2f} s, and has written, checksummed and synced after {written:.2f} s"
    )
    print(f"ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
