"""Predict memory and traffic per rank, and propose a layout."""

import argparse
import contextlib
import gc
import json
import math
import sys

from isotrain.cli.flags import command_parser, parse_recipe_flags
from isotrain.compose.compose import compose
from isotrain.support.errors import UserError

_EXAMPLES = """examples:
  isotrain plan recipe=smollm2 cluster.devices=2 parallel.zero=2
  isotrain plan recipe=llama3-70b cluster.hosts=8 cluster.memory_gb=80 --device cuda
"""
_SPEEDS = {
    "tflops": "TFLOP/s that a device sustains",
    "within_gbit": "Gbit/s from a device to the others of its host",
    "between_gbit": "Gbit/s from a host to the others",
}


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "plan",
        usage="[--device cpu|cuda] [--json] [recipe=NAME|PATH.yaml] [key=value ...]",
        description="Predict memory and traffic per rank from the model's config, and propose a "
        "layout. It needs no GPU, weights or data.",
        examples=_EXAMPLES,
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="what to plan for (default: what train would use)"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument(
        "--top", type=int, default=5, metavar="N", help="layouts to list (default: 5; 0 tries none)"
    )
    parser.add_argument(
        "--image-tokens", type=int, default=0, metavar="N", help="in an example, as `data` prints"
    )
    for name, text in _SPEEDS.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=_speed, metavar="X", help=f"for the ranking: {text}")
    flags, overrides = parse_recipe_flags(parser, arguments)
    for flag, count in (("--top", flags.top), ("--image-tokens", flags.image_tokens)):
        if count < 0:
            raise UserError(f"{flag} {count} must be 0 or more.")
    speeds = {name: speed for name in _SPEEDS if (speed := getattr(flags, name))}
    config = compose(overrides)

    def accepts(more: list[str]) -> bool:
        """Whether a layout's overrides compose. A DeepSpeed file, say, may contradict them."""
        try:
            compose([*overrides, *more])
        except UserError:
            return False
        return True

    # DeepSpeed and plugins print to stdout.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        # Imports and copies of the model make many objects, which slow the garbage collector.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(200_000, 50, 50)
        # These import torch, which a mistyped key should not wait for.
        from isotrain.preflight.plan.planning import make_plan
        from isotrain.preflight.plan.report import as_json, as_text

        asked = {"top": flags.top, "image_tokens": flags.image_tokens}
        plan = make_plan(config, flags.device, speeds=speeds, accepts=accepts, **asked)
    print(json.dumps(as_json(plan), indent=2) if flags.json else as_text(plan))
    return 0


def _speed(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (speed := float(text)) < math.inf:
            return speed
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
