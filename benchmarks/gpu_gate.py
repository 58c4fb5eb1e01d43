"""A plugin for gpu.py: it holds a run until its turn, and records its steps and its peak."""

import json
import time
from dataclasses import dataclass

from isotrain import Mark, hookimpl

MARK = Mark.NEITHER


@dataclass(frozen=True)
class Options:
    steps: int = 1


@hookimpl
def before_training(run):
    (run.dir / "ready").touch()
    while not (run.dir / "go").exists():
        time.sleep(0.1)
    run.state("gate").update(steps=[], since=time.perf_counter())


@hookimpl
def after_step(metrics, run):
    import torch

    from isotrain.training.summary import peak_memory

    torch.get_device_module(run.device).synchronize()
    state, now = run.state("gate"), time.perf_counter()
    step = {"loss": metrics["loss"], "tokens": metrics["input_tokens"]}
    state["steps"].append(step | {"seconds": now - state["since"]})
    state["since"] = now
    if run.step == run.config.plugins.gate.steps:
        fused = "with" if run.state("liger") else "without"
        recomputed = len(run.state("recompute")["chosen"])
        settings = f"{run.attention} attention, {fused} Liger, {recomputed} layers recomputed"
        result = {"steps": state["steps"], "peak": peak_memory(run.device), "settings": settings}
        (run.dir / "partial.json").write_text(json.dumps(result))
        (run.dir / "partial.json").rename(run.dir / "result.json")
        time.sleep(600)  # until gpu.py ends it
