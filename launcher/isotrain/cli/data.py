"""Prepare the data, and show rows as the model will see them."""

import io
import json
import sys
from collections.abc import Sequence

from isotrain.cli.flags import command_parser, parse_recipe_flags
from isotrain.compose.compose import compose
from isotrain.config.schema import Config
from isotrain.data.rows import PreparedData, Rows
from isotrain.support.errors import UserError

_EXAMPLES = """examples:
  isotrain data model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
  isotrain data recipe=shakespeare data.train=train.txt --json > rows.jsonl
"""


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "data",
        usage="[--rows N] [--json] [--eval] [recipe=NAME|PATH.yaml] [key=value ...]",
        description="Prepare the data, and show rows as the model will see them.",
        examples=_EXAMPLES,
    )
    parser.add_argument(
        "--rows", type=int, metavar="N", help="how many to show (default: 3, or all with --json)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print rows of token ids, in the first epoch's order"
    )
    parser.add_argument("--eval", action="store_true", help="show the evaluation rows instead")
    flags, overrides = parse_recipe_flags(parser, arguments)
    if flags.rows is not None and flags.rows < 0:
        raise UserError(f"--rows {flags.rows} must be 0 or more.")
    config = compose(overrides)
    if flags.eval and config.data.eval is None:
        raise UserError("--eval shows evaluation rows, and there are none. Set data.eval.")

    # These import transformers, which a mistyped key should not wait for.
    from isotrain.data.display import describe_counts, describe_row
    from isotrain.data.prepare import open_stream
    from isotrain.data.survey import surveyed
    from isotrain.model.description import describe
    from isotrain.runtime.plugin_manager import Plugins

    config = surveyed(config)
    model = describe(config.model, config.task)
    shapes = Plugins(config).data_shapes(config)
    data = model.prepare_data(config, shapes)
    limit = 3 if flags.rows is None and not flags.json else flags.rows
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sets = _sets(config, data, flags.eval)
    if data.stream and not flags.eval:
        shown = len(data.train) if limit is None else limit
        sets = [("", open_stream(config, data, model, shapes), range(shown))]
    for name, rows, order in sets:
        for number, index in enumerate(order[:limit], 1):
            row = rows.row(index)
            if flags.json:
                record = {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
                extras = {"segments": row.segments, "values": row.values, "set": name}
                print(json.dumps(record | {key: value for key, value in extras.items() if value}))
            else:
                title = f"{name} row {number}" if name else f"Row {number}"
                print(f"{title} ({rows.origin(index)})")
                print(describe_row(row, model.tokenizer, model.task), end="\n\n")
    print(*data.notes, *describe_counts(data), sep="\n", file=sys.stderr if flags.json else None)
    return 0


def _sets(
    config: Config, data: PreparedData, held_out: bool
) -> list[tuple[str, Rows, Sequence[int]]]:
    from isotrain.data.batches.order import RowOrder

    if held_out:
        return [(name, rows, range(len(rows))) for name, rows in data.eval.items()]
    order = RowOrder.for_training(len(data.train), config)
    return [("", data.train, order.epoch_rows(0).tolist())]
