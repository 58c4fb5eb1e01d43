"""Recipes that a program makes, such as a command that converts another tool's file."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.compose.compose import compose
from isotrain.config.convert import escape, map_text
from isotrain.config.schema import Config
from isotrain.config.text import read_untyped
from isotrain.config.yaml_file import dump_yaml, read_yaml
from isotrain.support.errors import UserError


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML file's mapping, read as a recipe is: `2e-5` is a number, and `no` is text."""
    return read_untyped(read_yaml(path).values)


def write_recipe(values: dict[str, Any]) -> str:
    """Nested values as a recipe's text, in which nothing is an interpolation."""
    return dump_yaml(map_text(values, escape))


def compose_recipe(text: str, overrides: Sequence[str] = ()) -> Config:
    """The config of a recipe with this text. A UserError holds all its mistakes."""
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(scratch) / "config.yaml"
        recipe.write_text(text, encoding="utf-8")
        try:
            return compose([f"recipe={recipe}", *overrides])
        except UserError as error:
            messages = (message.replace(str(recipe), "the recipe") for message in error.messages)
            raise UserError(*messages) from None
