"""List the recipes, or print one."""

import argparse
import itertools
from pathlib import Path

from isotrain.compose.library import PARENTS, Library
from isotrain.config.yaml_file import read_text
from isotrain.support.errors import UserError
from isotrain.support.tables import format_table


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain recipes", description="List the recipes, those of plugins included."
    )
    parser.add_argument("name", nargs="?", help="print this recipe")
    name = parser.parse_args(arguments).name
    library = Library()
    if name is not None:
        print(read_text(library.find_recipe(name.removeprefix("recipe="))), end="")
        return 0
    names = sorted(name for name in library.recipes if not name.startswith(PARENTS))
    rows = [[name, _summary(library.recipes[name])] for name in names]
    print(*format_table(rows, left={0, 1}), sep="\n")
    print("\n`isotrain recipes NAME` prints one, with the command that runs it.")
    return 0


def _summary(path: Path) -> str:
    """The first line of the opening comment that is not the command."""
    try:
        lines = read_text(path).splitlines()
    except UserError as error:
        return str(error)
    comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
    texts = (comment.lstrip("# ") for comment in comments)
    return next((text for text in texts if not text.startswith(("isotrain ", "@package"))), "")
