"""Builds a command's parser, and separates its flags from its overrides."""

import argparse

from isotrain.compose.overrides import CONFIG_DIR, CONFIG_NAME
from isotrain.config.suggest import OTHER_NAMES, nearest
from isotrain.support.errors import UserError

FOLDER_FLAGS = ("-cd", CONFIG_DIR, "-cp", "--config-path")


def command_parser(
    command: str, usage: str, description: str, examples: str
) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"isotrain {command}",
        usage=f"%(prog)s {usage}",
        description=description,
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def parse_flags(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """An unknown flag that resembles no known one stays in the overrides, and is refused there."""
    flags, overrides = parser.parse_known_args(arguments)
    unknown_flags = [word.partition("=")[0] for word in overrides if word.startswith("--")]
    for flag in unknown_flags:
        is_setting = flag[2:].replace("-", "_") in OTHER_NAMES or "." in flag
        if not is_setting and (meant := nearest(flag, parser._option_string_actions, cutoff=0.75)):
            raise UserError(f"{flag} is not a flag of this command. Did you mean {meant}?")
    return flags, overrides


def add_stage_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stage", metavar="NAME", help="only this stage of the recipe")


def parse_recipe_flags(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """For a command that takes a recipe. Hydra's flags for finding it join the overrides."""
    text = "a folder of recipes and groups"
    parser.add_argument(*FOLDER_FLAGS, action="append", default=[], metavar="DIR", help=text)
    parser.add_argument("-cn", CONFIG_NAME, metavar="NAME", help="its recipe (default: config)")
    flags, overrides = parse_flags(parser, arguments)
    words = [f"{CONFIG_DIR}={folder}" for folder in flags.config_dir]
    if flags.config_name is not None:
        words.append(f"{CONFIG_NAME}={flags.config_name}")
    return flags, words + overrides
