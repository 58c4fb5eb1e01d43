"""A local plugin that plants one fault. It talks to its test through files in the working folder.

Each fault appends a line to the file `struck`. The fault `hold` lasts until the file `go` exists.
"""

import ctypes
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from isotrain import Mark, UserError, hookimpl

MARK = Mark.LAYOUT  # so that a run can resume without it


@dataclass
class Options:
    do: str = "nothing"
    at: str = "after_step"
    rank: int = 0
    step: int = 2
    once: bool = False


def planted(do, **options):
    """The overrides that plant a fault."""
    options = {"file": __file__, "enabled": "true", "do": do, **options}
    return [f"plugins.fault.{key}={value}" for key, value in options.items()]


def _inject(options):
    if options.once and Path("struck").exists():
        return
    with Path("struck").open("a") as file:
        file.write("struck\n")
    match options.do:
        case "hold":
            while not Path("go").exists():
                time.sleep(0.02)
        case "raise":
            raise ValueError("planted fault")
        case "refuse":
            raise UserError("planted refusal")
        case "leak":
            print("my token is", os.environ["HF_TOKEN"])
            raise ValueError(f"bad token {os.environ['HF_TOKEN']}")
        case "exit":
            os._exit(0)
        case "segfault":
            ctypes.string_at(0)
        case "allocate":
            import torch

            torch.empty(1 << 50, dtype=torch.uint8)
        case "spawn":
            subprocess.run(["sleep", "600"])
        case name if name.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, name))


def _inject_if_at(point, run, step):
    options = run.config.plugins.fault
    if (options.at, options.rank, options.step) == (point, run.rank, step):
        _inject(options)


@hookimpl
def check_model(config):
    if config.plugins.fault.at == "preflight":
        _inject(config.plugins.fault)


@hookimpl
def transform_model(model, run):
    options = run.config.plugins.fault
    _inject_if_at("loading", run, options.step)

    def before_forward(module, _):
        if module.training:
            _inject_if_at("forward", run, run.step + 1)
        else:
            _inject_if_at("eval", run, run.step)

    model.get_input_embeddings().register_forward_pre_hook(before_forward)
    if options.at == "save":
        fsync = os.fsync

        def fsync_later(descriptor):
            path = Path(f"/proc/self/fd/{descriptor}").readlink()
            if path.suffix == ".safetensors":  # written, and not yet part of a checkpoint
                _inject_if_at("save", run, int(path.parent.name.split("-")[1]))
            fsync(descriptor)

        os.fsync = fsync_later


@hookimpl
def after_step(run):
    _inject_if_at("after_step", run, run.step)
