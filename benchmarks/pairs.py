"""Tries each pair of built-in plugins on each kind of layout, and writes docs/combinations.md.

    python benchmarks/pairs.py

Each try is `isotrain verify` on a tiny run, and the page lists those that fail. The exit status is
1 if any is a mismatch.
"""

import contextlib
import io
import itertools
import os
import re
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
    "pipeline with ZeRO-1": "cluster.devices=4 parallel.pipeline=2 parallel.zero=1",
    "tensor with pipeline": "cluster.devices=4 parallel.tensor=2 parallel.pipeline=2",
}
PAGE = Path(__file__).parent.parent / "docs" / "combinations.md"
INTRODUCTION = """\
# What combines

Look here before you turn on several plugins, to see whether they work together on your layout.

```console
isotrain verify recipe=mine.yaml plugins.lora.enabled=true plugins.recompute.enabled=true
```

That checks your own combination. Every pair of plugins that was tried works on every layout, except
those below, which are refused. With `enabled=auto`, a plugin that does not apply stands down.
"""
METHOD = f"""\
## What was tried

`python benchmarks/pairs.py` writes this page. It runs [`verify`](verify.md) on a tiny Llama on the
CPU, for each pair of plugins with all the others off, on these layouts:
{", ".join(LAYOUTS)}.
The two tensor layouts have only one data-parallel rank.

`int8` is frozen beside `lora`, and trains otherwise. `nf4` without `lora` trains the rest of the
model. The watchers ({", ".join(f"`{name}`" for name in WATCHERS)}) are tried as one plugin.
`wandb` and `mlflow` only read the metrics and are left out.
`liger` and `tiled_mlp` are tested separately.
"""
MISMATCH = "MISMATCH with the plain loop"
Pair = tuple[str, str]
Results = dict[tuple[Pair, str], list[str]]  # why a pair fails on a layout; empty if it works


def overrides(pair: Pair) -> list[str]:
    names = [name for member in pair for name in (WATCHERS if member == "watchers" else [member])]
    words = [f"plugins.{name}.enabled=true" for name in names]
    words += [f"plugins.{name}.enabled=false" for name in PLUGINS[:-1] if name not in names]
    if "int8" in pair:
        words.append(f"plugins.int8.mode={'frozen' if 'lora' in pair else 'train'}")
    return words + [word for member in pair for word in NEEDS.get(member, [])]


def failures(pair: Pair, layout: str) -> list[str]:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            check_layouts(*overrides(pair), layouts=[layout])
    except UserError as error:
        return str(error).splitlines()
    except AssertionError as error:
        print(error, file=sys.stderr)
        return [MISMATCH]
    return []


def row(reason: str, results: Results) -> str:
    """Names one plugin if it fails beside every other on these layouts, and else the pairs."""
    cases = [case for case, reasons in results.items() if reason in reasons]
    pairs = list(dict.fromkeys(pair for pair, _ in cases))
    layouts = [name for name in LAYOUTS if any(layout == name for _, layout in cases)]
    common = [name for name in pairs[0] if all(name in pair for pair in pairs)]
    working = {
        layout
        for (pair, layout), reasons in results.items()
        if not reasons and all(name in pair for name in common)
    }
    groups = [common] if common and working.isdisjoint(layouts) else pairs
    plugins = ", ".join(" + ".join(group) for group in groups)
    where = ", ".join(layouts) if working else "all"
    cause = re.sub(r"^.* cannot work here: ", "", reason).split(". ")[0]
    return f"| {plugins} | {where} | {cause} |"


def page(results: Results) -> str:
    reasons = dict.fromkeys(reason for found in results.values() for reason in found)
    rows = sorted(row(reason, results) for reason in reasons)
    table = ["| plugins | layouts | why |", "|---|---|---|", *rows]
    return "\n".join([INTRODUCTION, *table, "", METHOD])


def main() -> None:
    results: Results = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ISOTRAIN_CACHE"] = scratch
        for pair in itertools.combinations(PLUGINS, 2):
            for name, layout in LAYOUTS.items():
                found = results[pair, name] = failures(pair, layout)
                print(f"{' + '.join(pair)}, {name}:", *found or ["works"], flush=True)
    PAGE.write_text(page(results))
    sys.exit(any(MISMATCH in found for found in results.values()))


if __name__ == "__main__":
    main()
