"""For plugin authors' tests: a tiny run, and the layout check. Neither needs a download."""

import atexit
import functools
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.compose.compose import compose
from isotrain.support.errors import UserError
from isotrain.tools.scripting.result import RunResult
from isotrain.tools.scripting.training import train
from isotrain.tools.verify.check import check, open_runner
from isotrain.tools.verify.request import Request

__all__ = ["LAYOUTS", "check_layouts", "tiny_run"]

LAYOUTS = (
    "cluster.devices=2",
    "cluster.devices=2 parallel.zero=2",
    "cluster.devices=2 parallel.zero=3 "
    "deepspeed.zero_optimization.stage3_param_persistence_threshold=0",
    "cluster.devices=2 parallel.tensor=2",
    "cluster.devices=2 parallel.pipeline=2",
)

_MODEL: dict[str, Any] = {
    "pretrained": False,
    "tokenizer": "bytes",
    "config": {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4},
}
_LLAMA = {"model_type": "llama", "intermediate_size": 72, "num_key_value_heads": 2}


def tiny_run(*overrides: str) -> RunResult:
    """Train a 2-layer Llama for 3 steps on a few prompts and completions, with these overrides.

    Unless `run.dir` is given, the run's folder is temporary, and is removed when Python exits.
    """
    folder = Path(tempfile.mkdtemp(dir=_scratch()))
    return train([f"run.dir={folder}", *_arguments(overrides)])


def check_layouts(*overrides: str, layouts: Sequence[str] = LAYOUTS) -> dict[str, str]:
    """Run `isotrain verify` on the tiny run in each layout: overrides joined by spaces.

    A mismatch raises AssertionError with verify's report. A layout may be refused, so this returns
    each layout's result: "matches", or "refused: " and why. If every layout is refused, the first
    UserError is raised.
    """
    __tracebackhide__ = True
    if isinstance(layouts, str) or not layouts:
        raise TypeError('layouts takes a list, such as ["cluster.devices=2 parallel.zero=3"]')
    results, refusals = {}, []
    with open_runner() as runner:
        for layout in layouts:
            report = [f"With {layout}:"]
            try:
                config = compose(_arguments([*overrides, *layout.split()]))
                matches = check(config, Request(steps=3), runner, report.append, report.append)
            except UserError as error:
                refusals.append(error)
                results[layout] = f"refused: {error}"
            else:
                if not matches:
                    raise AssertionError("\n".join(report))
                results[layout] = "matches"
            print(f"{layout}: {results[layout]}")
    if len(refusals) == len(layouts):
        raise refusals[0]
    return results


def _arguments(overrides: Sequence[str]) -> list[str]:
    """The overrides on top of a tiny recipe, which omits the model or data if they name one."""
    if not all(isinstance(word, str) for word in overrides):
        raise TypeError('Give each override as its own argument: "a=1", "b=2".')
    keys = {word.lstrip("+").partition("=")[0] for word in overrides}
    if "recipe" in keys:
        return ["train.steps=3", *overrides]
    recipe: dict[str, dict[str, object]] = {
        "train": {"steps": 3, "global_batch": 7, "micro_batch": 2},
        "optimizer": {"lr": 1e-3},
        "cluster": {"threads": 1},
        "run": {"name": "tiny", "tensorboard": False},
    }
    if "model.name" not in keys:
        architecture = {} if "model.config.model_type" in keys else _LLAMA
        recipe["model"] = {**_MODEL, "config": _MODEL["config"] | architecture}
    if "data.train" not in keys:
        recipe["data"] = {"train": _counting_file(range(24)), "eval": _counting_file(range(24, 29))}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=_scratch(), delete=False) as file:
        json.dump(recipe, file)
    return [f"recipe={file.name}", *overrides]


@functools.cache
def _counting_file(starts: range) -> str:
    """A file whose rows differ in length, and in how much of each is trained."""
    path = _scratch() / f"counting-{starts.start}.jsonl"
    with path.open("w") as file:
        for start in starts:
            numbers = [str(start + n) for n in range(3 + start * 5 % 11)]
            given = 1 + start % 2
            sides = {"prompt": numbers[:given], "completion": ["", *numbers[given:]]}
            print(json.dumps({key: " ".join(side) for key, side in sides.items()}), file=file)
    return str(path)


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="isotrain-testing-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
