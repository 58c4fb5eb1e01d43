"""Evaluate a run, or any model."""

import json
import math

from isotrain.cli.flags import command_parser, parse_flags
from isotrain.compose.stored import EVAL_KEYS, open_target
from isotrain.runtime.runs import trust
from isotrain.support.errors import RunFailed, UserError
from isotrain.support.tables import format_table

_EXAMPLES = """examples:
  isotrain eval runs/chat
  isotrain eval runs/chat data.eval=other.jsonl --json
  isotrain eval runs/chat 'eval.metrics=[bleu,rouge]'
  isotrain eval HuggingFaceTB/SmolLM2-135M-Instruct data.eval=other.jsonl
"""


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "eval",
        usage="RUN|MODEL [--step N] [--json] [key=value ...]",
        description="Measure a run's loss on its evaluation data, or on another data.eval.",
        examples=_EXAMPLES,
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder, a model's, or a Hub id")
    parser.add_argument(
        "--step", type=int, metavar="N", help="a checkpoint's; 0 is before training"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--trust", action="store_true", help=trust.FLAG_HELP)
    flags, overrides = parse_flags(parser, arguments)
    folder, config = open_target(flags.run, overrides, EVAL_KEYS, flags.trust)
    if not config.data.eval:
        raise UserError(
            f"{flags.run} has no evaluation data. Name some, as in data.eval=test.jsonl."
        )

    # This imports torch, which a mistake above should not wait for.
    from isotrain.tools.inference.held_out_loss import evaluate

    results = evaluate(folder, config, flags.step)
    if not math.isfinite(results["eval_loss"]):
        raise RunFailed("The loss is not finite. Try train.precision=fp32, or an earlier --step.")
    if flags.json:
        print(json.dumps({key: value for key, value in results.items() if math.isfinite(value)}))
    else:
        rows = [[key, str(n) if isinstance(n, int) else f"{n:.6g}"] for key, n in results.items()]
        print(*format_table(rows, left={0, 1}), sep="\n")
    return 0
