"""Evaluate a run's model."""

import argparse
import json
import math
import sys

from isotrain.cli.flags import parse_flags
from isotrain.compose.stored import MODEL_KEYS, config_for_use, run_folder
from isotrain.errors import RunFailed, UserError
from isotrain.tables import table

_EXAMPLES = """examples:
  isotrain eval runs/chat
  isotrain eval runs/chat data.eval=other.jsonl --json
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
    flags, overrides = parse_flags(parser, arguments)
    folder = run_folder(flags.run)
    config = config_for_use(folder, overrides, ("data.*", "train.micro_batch", *MODEL_KEYS))
    if not config.data.eval:
        raise UserError(f"{folder} has no evaluation data. Name some, as in data.eval=test.jsonl.")

    # These import torch, which a mistake above should not wait for.
    from isotrain.context.manager import Plugins
    from isotrain.inference.evaluation import evaluate, held_out_data
    from isotrain.inference.loading import open_run
    from isotrain.runs.description import stored_description
    from isotrain.training.model import model_plugins

    plugins = Plugins(config, model_plugins(config))
    data = held_out_data(config, stored_description(folder, config), plugins)
    for note in dict.fromkeys(data.notes):
        print(note, file=sys.stderr)
    results = evaluate(open_run(folder, config, flags.step), data, plugins)
    if not math.isfinite(results["eval_loss"]):
        raise RunFailed("The loss is not finite. Try train.precision=fp32, or an earlier --step.")
    if flags.json:
        print(json.dumps({key: value for key, value in results.items() if math.isfinite(value)}))
    else:
        rows = [[key, str(n) if isinstance(n, int) else f"{n:.6g}"] for key, n in results.items()]
        print(*table(rows, left={0, 1}), sep="\n")
    return 0
