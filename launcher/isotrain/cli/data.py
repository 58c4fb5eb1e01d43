"""Prepare the data, and show rows as the model will see them."""

import argparse
import io
import json
import sys
from collections.abc import Sequence

from isotrain.cli.flags import add_stage_flag, command_parser, parse_recipe_flags
from isotrain.compose.stages import stages_to_show
from isotrain.compose.stored import run_folder
from isotrain.config.schema import Config
from isotrain.config.text import read_path
from isotrain.data.rows import Rows
from isotrain.runtime.runs import trust
from isotrain.support.errors import UserError

_EXAMPLES = """examples:
  isotrain data model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
  isotrain data recipe=shakespeare data.train=train.txt --json > rows.jsonl
  isotrain data runs/chat --step 812
"""


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "data",
        usage="[flags] [RUN | recipe=NAME|PATH.yaml] [key=value ...]",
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
    parser.add_argument("--step", type=int, metavar="N", help="show the rows of this step")
    add_stage_flag(parser)
    flags, overrides = parse_recipe_flags(parser, arguments)
    if flags.rows is not None and flags.rows < 0:
        raise UserError(f"--rows {flags.rows} must be 0 or more.")
    if flags.step is not None and (flags.step < 1 or flags.eval):
        raise UserError(
            "--step takes a training step, counted from 1, and does not go with --eval."
        )
    if overrides and "=" not in overrides[0] and read_path(overrides[0]).is_dir():
        recipe = run_folder(overrides[0]) / "config.yaml"
        trust.check(recipe, False, f"give it as recipe={recipe}")
        overrides[0] = f"recipe={recipe}"
    for stage in stages_to_show(overrides, flags.stage, only_one=flags.json):
        print(stage.heading, end="", file=sys.stderr if flags.json else None)
        _show(stage.config, flags)
    return 0


def _show(config: Config, flags: argparse.Namespace) -> None:
    if flags.eval and config.data.eval is None:
        raise UserError("--eval shows evaluation rows, and there are none. Set data.eval.")
    if flags.step and config.run.branch_from:
        _check_step_of_branch(config, flags.step)

    # These import transformers, which a mistyped key should not wait for.
    from isotrain.data.batches.order import RowOrder
    from isotrain.data.display import describe_counts, describe_row
    from isotrain.data.prepare import open_stream
    from isotrain.model.description import describe
    from isotrain.model.survey import surveyed
    from isotrain.runtime.plugin_manager import Plugins

    config = surveyed(config)
    model = describe(config.model, config.task)
    shapes = Plugins(config).data_shapes(config)
    data = model.prepare_data(config, shapes)
    limit = 3 if flags.rows is None and not (flags.json or flags.step) else flags.rows
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    order, epoch = RowOrder.for_training(data, config), 0
    sets: dict[str, Rows] = data.eval
    if not flags.eval:
        sets = {"": open_stream(config, data, model, shapes) if data.stream else data.train}
    for name, rows in sets.items():
        indices: Sequence[int] = range(len(rows))
        if flags.step:
            epoch, of_step = order.step_rows(flags.step)
            indices = of_step.tolist()
        elif data.stream and not flags.eval:
            indices = range(len(data.train) if limit is None else limit)
        elif not flags.eval:
            indices = [index for index in order.epoch_rows(0).tolist() if index not in data.dropped]
        for number, index in enumerate(indices[:limit], 1):
            row = rows.row(index, epoch)
            if flags.json:
                record = {"input_ids": row.input_ids.tolist(), "labels": row.labels.tolist()}
                extras = {"segments": row.segments, "values": row.values, "set": name}
                extras["origin"] = rows.origin(index) if flags.step else ""
                print(json.dumps(record | {key: value for key, value in extras.items() if value}))
            else:
                title = f"{name} row {number}" if name else f"Row {number}"
                print(f"{title} ({rows.origin(index)})")
                print(describe_row(row, model.tokenizer, model.task), end="\n\n")
    print(*data.notes, *describe_counts(data), sep="\n", file=sys.stderr if flags.json else None)


def _check_step_of_branch(config: Config, step: int) -> None:
    run = config.run
    if run.branch_place is None:
        raise UserError("A branch finds its place in the data as it starts. Give its folder then.")
    if step <= (run.branch_step or 0):
        raise UserError(f"Step {step} was the parent's. Give {run.branch_from}, or a later step.")
