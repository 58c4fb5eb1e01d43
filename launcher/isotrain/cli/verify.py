"""Compare a few steps of this config with a plain PyTorch loop."""

import functools
import sys

from isotrain.cli.flags import add_stage_flag, command_parser, parse_recipe_flags
from isotrain.support.errors import UserError
from isotrain.tools.verify.request import Request

_EXAMPLES = """examples:
  isotrain verify cluster.devices=2 parallel.zero=3
  isotrain verify cluster.devices=2 plugins.mine.file=mine.py
  isotrain verify cluster.devices=2 train.precision=bf16 --real-precision
"""
_MOST_STEPS = 10  # After more steps, rounding makes even two plain loops drift apart.


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "verify",
        usage="[options] [recipe=NAME|PATH.yaml] [key=value ...]",
        description="Compare a few steps of this config with a plain PyTorch loop. On a mismatch, "
        "find the plugin or setting at fault, and exit 1.",
        examples=_EXAMPLES,
    )
    parser.add_argument(
        "--steps", type=int, default=Request.steps, help="steps to compare (default: %(default)s)"
    )
    parser.add_argument(
        "--ranks",
        type=int,
        default=Request.ranks,
        help="shrink a cluster of more ranks than this (default: %(default)s)",
    )
    parser.add_argument(
        "--full-size", action="store_true", help="keep the model, its weights, the batch and rows"
    )
    parser.add_argument(
        "--real-precision",
        action="store_true",
        help="keep train.precision and the optimizer, at wider tolerances",
    )
    add_stage_flag(parser)
    flags, overrides = parse_recipe_flags(parser, arguments)
    if not 2 <= flags.steps <= _MOST_STEPS:
        raise UserError(f"--steps {flags.steps} is outside what can be judged. Use 2 to 10.")
    if flags.ranks < 1:
        raise UserError(f"--ranks {flags.ranks} is no number of ranks. Use 1 or more.")

    from isotrain.compose.stages import stages_to_show

    stages = stages_to_show(overrides, flags.stage)

    from isotrain.tools.verify.check import check, open_runner

    request = Request(flags.steps, flags.ranks, flags.full_size, flags.real_precision)
    say = functools.partial(print, flush=True)
    with open_runner() as runner:
        for stage in stages:
            say(stage.heading, end="")
            progress = functools.partial(say, file=sys.stderr)
            if not check(stage.config, request, runner, say, progress):
                return 1
    return 0
