"""Tells a command's flags from its overrides."""

import argparse

from isotrain.compose.overrides import CONFIG_DIR, CONFIG_NAME
from isotrain.config.suggest import OTHER_NAMES, nearest
from isotrain.support.errors import UserError


def parse_flags(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """A flag that is like none of the command's is left among the overrides, which refuse it."""
    flags, overrides = parser.parse_known_args(arguments)
    for flag in (word.partition("=")[0] for word in overrides if word.startswith("--")):
        is_setting = flag[2:].replace("-", "_") in OTHER_NAMES or "." in flag
        if not is_setting and (meant := nearest(flag, parser._option_string_actions, cutoff=0.75)):
            raise UserError(f"{flag} is not a flag of this command. Did you mean {meant}?")
    return flags, overrides


def parse_recipe_flags(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """For a command that takes a recipe. Hydra's flags for finding it join the overrides."""
    folders = ("-cd", CONFIG_DIR, "-cp", "--config-path")
    parser.add_argument(
        *folders, action="append", default=[], metavar="DIR", help="a folder of recipes and groups"
    )
    parser.add_argument("-cn", CONFIG_NAME, metavar="NAME", help="its recipe (default: config)")
    flags, overrides = parse_flags(parser, arguments)
    words = [f"{CONFIG_DIR}={folder}" for folder in flags.config_dir]
    if flags.config_name is not None:
        words.append(f"{CONFIG_NAME}={flags.config_name}")
    return flags, words + overrides
