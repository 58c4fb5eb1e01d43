"""Train a model. The same command again resumes."""

import argparse

from isotrain.cli.flags import command_parser, parse_recipe_flags
from isotrain.support.errors import UserError

_EXAMPLES = """examples:
  isotrain train
  isotrain train model.name=HuggingFaceTB/SmolLM2-135M data.train=notes.txt
  isotrain train recipe=smollm2-lora data.train=chats.jsonl cluster.devices=2 parallel.zero=2
  isotrain train -m optimizer.lr=1e-3,3e-3 run.dir=runs/rates
"""


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "train",
        usage="[-m] [--cfg job] [recipe=NAME|PATH.yaml] [key=value ...]",
        description="Train a model. The same command again resumes.",
        examples=_EXAMPLES,
    )
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep: a run for each of key=a,b,c"
    )
    parser.add_argument("-c", "--cfg", choices=["job"], help="print every key's value, and stop")
    # Accepted because Hydra has it. --cfg always resolves interpolations.
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    flags, overrides = parse_recipe_flags(parser, arguments)
    if flags.cfg and flags.multirun:
        raise UserError("--cfg prints one job's config. Drop -m, and give each key one value.")
    if flags.cfg:
        from isotrain.compose.stages import compose_stages
        from isotrain.config.convert import recipe_text

        for stage in compose_stages(overrides):
            start = f"--- # {stage.heading}" if stage.name else ""
            print(start + recipe_text(stage.config), end="")
    elif flags.multirun:
        from isotrain.cli.sweep import sweep

        return sweep(overrides)
    else:
        from isotrain.flow import train

        train(overrides)
    return 0
