"""Tries each pair of built-in plugins on each kind of layout, and writes docs/combinations.md.

    python benchmarks/pairs.py

Each cell is `isotrain verify` on a tiny run. The exit status is 1 if any is a mismatch.
"""

import contextlib
import io
import itertools
import os
import sys
import tempfile
from pathlib import Path

from isotrain import UserError
from isotrain.testing import check_layouts

PLUGINS = (
    "host_split",
    "unpad",
    "fused_layers",
    "recompute",
    "deferred_reduce",
    "partial_transfer",
    "lora",
    "int8",
    "nf4",
    "watchers",
)
# These only look on, so they are tried all together.
WATCHERS = ("keep_best", "early_stop", "samples")
NEEDS = {"watchers": ["eval.every=1", "plugins.samples.prompts=[one]"]}
LAYOUTS = {
    "ZeRO-0": "cluster.devices=2",
    "ZeRO-2": "cluster.devices=2 parallel.zero=2",
    "ZeRO-3": "cluster.devices=2 parallel.zero=3",
    "tensor": "cluster.devices=2 parallel.tensor=2",
    "pipeline, ZeRO-1": "cluster.devices=4 parallel.pipeline=2 parallel.zero=1",
    "tensor and pipeline": "cluster.devices=4 parallel.tensor=2 parallel.pipeline=2",
}
PAGE = Path(__file__).parent.parent / "docs" / "combinations.md"
INTRODUCTION = f"""\
# What combines

Each pair of plugins was tried on each kind of layout, on CPU, with [`verify`](verify.md) on a tiny
Llama. "yes" means that the run followed the plain PyTorch loop. A number means that it is refused
before launch, for the reason given below. `python benchmarks/pairs.py` writes this page.

Both plugins have `enabled=true` and all others are off; with `enabled=auto`, a plugin that does not
apply stands down instead. `int8` is frozen beside `lora` and trains otherwise. `nf4` only freezes
weights, so without `lora` the rest of the model trains. "watchers" is
{", ".join(f"`{name}`" for name in WATCHERS)} together. `verify` leaves out `wandb` and `mlflow`,
which only read the metrics. [`liger`](gpus.md#the-liger-plugin) is for GPUs, and is tested apart.
"""


def overrides(pair: tuple[str, str]) -> list[str]:
    names = [name for member in pair for name in (WATCHERS if member == "watchers" else [member])]
    words = [f"plugins.{name}.enabled=true" for name in names]
    words += [f"plugins.{name}.enabled=false" for name in PLUGINS[:-1] if name not in names]
    if "int8" in pair:
        words.append(f"plugins.int8.mode={'frozen' if 'lora' in pair else 'train'}")
    return words + [word for member in pair for word in NEEDS.get(member, [])]


def cell(pair: tuple[str, str], layout: str, reasons: list[str]) -> str:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            check_layouts(*overrides(pair), layouts=[layout])
    except UserError as error:
        found = str(error).splitlines()
        reasons += [reason for reason in found if reason not in reasons]
        return ", ".join(str(reasons.index(reason) + 1) for reason in found)
    except AssertionError as error:
        print(error, file=sys.stderr)
        return "MISMATCH"
    return "yes"


def main() -> None:
    reasons: list[str] = []
    lines = [f"| plugins | {' | '.join(LAYOUTS)} |", "|---" * (len(LAYOUTS) + 1) + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ISOTRAIN_CACHE"] = scratch
        for pair in itertools.combinations(PLUGINS, 2):
            cells = [cell(pair, layout, reasons) for layout in LAYOUTS.values()]
            lines.append(f"| {' + '.join(pair)} | {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    numbered = [f"{number}. {reason}" for number, reason in enumerate(reasons, 1)]
    PAGE.write_text("\n".join([INTRODUCTION, *lines, "", "## Refusals", "", *numbered, ""]))
    sys.exit(any("MISMATCH" in line for line in lines))


if __name__ == "__main__":
    main()
