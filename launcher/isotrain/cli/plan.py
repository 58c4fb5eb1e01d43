"""Predict memory and traffic per rank, and propose a layout."""

import argparse
import contextlib
import json
import math
import sys

from isotrain.cli.flags import add_stage_flag, command_parser, parse_recipe_flags
from isotrain.compose.stages import compose_stages, stages_to_show
from isotrain.launch.stages import Stage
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
    add_stage_flag(parser)
    flags, overrides = parse_recipe_flags(parser, arguments)
    for flag, count in (("--top", flags.top), ("--image-tokens", flags.image_tokens)):
        if count < 0:
            raise UserError(f"{flag} {count} must be 0 or more.")
    for stage in stages_to_show(overrides, flags.stage, only_one=flags.json):
        print(("" if flags.json else stage.heading) + _planned(stage, overrides, flags))
    return 0


def _planned(stage: Stage, overrides: list[str], flags: argparse.Namespace) -> str:
    speeds = {name: speed for name in _SPEEDS if (speed := getattr(flags, name))}
    start = f"stages.{stage.name}." if stage.name else ""

    def accepts(more: list[str]) -> bool:
        """Whether a layout's overrides compose. A DeepSpeed file, say, may contradict them."""
        try:
            compose_stages([*overrides, *(start + word for word in more)])
        except UserError:
            return False
        return True

    # DeepSpeed and plugins print to stdout.
    with contextlib.redirect_stdout(sys.stderr):
        # These import torch, which a mistyped key should not wait for.
        from isotrain.preflight.plan.planning import make_plan
        from isotrain.preflight.plan.report import as_json, as_text

        asked = {"top": flags.top, "image_tokens": flags.image_tokens}
        plan = make_plan(stage.config, flags.device, speeds=speeds, accepts=accepts, **asked)
    if flags.json:
        return json.dumps(as_json(plan), indent=2)
    return as_text(plan, start)


def _speed(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (speed := float(text)) < math.inf:
            return speed
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
