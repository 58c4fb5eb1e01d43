"""`isotrain train`."""

import argparse


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="isotrain train", allow_abbrev=False)
    parser.add_argument("--cfg", choices=["job"], help="print the composed config and stop")
    flags, overrides = parser.parse_known_args(arguments)

    from isotrain.api import train
    from isotrain.config.compose import compose
    from isotrain.config.convert import recipe_text

    if flags.cfg:
        print(recipe_text(compose(overrides)), end="")
    else:
        train(overrides)
    return 0
