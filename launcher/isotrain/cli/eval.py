"""Evaluate a run's model."""

import argparse
import json
import math

from isotrain.cli.flags import parse_flags
from isotrain.compose.stored import MODEL_KEYS, config_for_use, run_folder
from isotrain.config.metrics import SCORING_KEYS
from isotrain.runtime.runs import trust
from isotrain.support.errors import RunFailed, UserError
from isotrain.support.tables import format_table

_EXAMPLES = """examples:
  isotrain eval runs/chat
  isotrain eval runs/chat data.eval=other.jsonl --json
  isotrain eval runs/chat 'eval.metrics=[bleu,rouge]'
"""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain eval",
        usage="%(prog)s RUN [--step N] [--json] [key=value ...]",
        description="Measure a run's loss on its evaluation data, or on another data.eval.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--step", type=int, metavar="N", help="use this step's checkpoint")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--trust", action="store_true", help=trust.FLAG_HELP)
    flags, overrides = parse_flags(parser, arguments)
    folder = run_folder(flags.run)
    trust.check(folder / "config.yaml", flags.trust)
    keys = (
        "data.*",
        "train.micro_batch",
        "task.teacher",
        "eval.metrics",
        *SCORING_KEYS,
        *MODEL_KEYS,
    )
    config = config_for_use(folder, overrides, keys)
    if not config.data.eval:
        raise UserError(f"{folder} has no evaluation data. Name some, as in data.eval=test.jsonl.")

    from isotrain.tools.inference.held_out_loss import (
        evaluate,  # A mistake above does not wait for torch.
    )

    results = evaluate(folder, config, flags.step)
    if not math.isfinite(results["eval_loss"]):
        raise RunFailed("The loss is not finite. Try train.precision=fp32, or an earlier --step.")
    if flags.json:
        print(json.dumps({key: value for key, value in results.items() if math.isfinite(value)}))
    else:
        rows = [[key, str(n) if isinstance(n, int) else f"{n:.6g}"] for key, n in results.items()]
        print(*format_table(rows, left={0, 1}), sep="\n")
    return 0
