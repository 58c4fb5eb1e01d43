"""List the plugins, with their hooks and options."""

import argparse
import inspect
from collections.abc import Iterator
from importlib import metadata

from isotrain.config import plugin_catalog
from isotrain.config.key_listing import entries
from isotrain.config.options import Mark
from isotrain.config.plugin_catalog import Plugin
from isotrain.config.validate import show
from isotrain.runtime.hook_checks import hooks_of
from isotrain.runtime.plugin_manager import outside_a_run
from isotrain.support.errors import IsotrainError, UserError

_CHANGES = {
    Mark.MEANING: "changes the result",
    Mark.LAYOUT: "layout only",
    Mark.NEITHER: "does not affect training",
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain plugins",
        description="List the installed plugins, with their hooks and options.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME|FILE.py", help="list only these")
    asked = parser.parse_args(arguments).names
    sources = plugin_catalog.installed()
    blocks: list[str] = []
    faults: list[str] = []
    for name in asked or sources:
        file = name if name.endswith(".py") else None
        name = "NAME" if file else name
        try:
            plugin = plugin_catalog.load(plugin_catalog.locate(name, file, sources))
            blocks.append("\n".join(_describe(plugin)))
        except IsotrainError as error:
            faults.append(str(error))
            blocks.append("\n  ".join([f"{name}: BROKEN", *str(error).splitlines()]))
    if asked and faults:
        raise UserError(*faults)
    print("\n\n".join(blocks))
    return 0


def _describe(plugin: Plugin) -> Iterator[str]:
    outside_a_run(plugin)  # refuses hooks that do not fit their specifications
    source = plugin.source
    owner = source.distribution
    origin = f"{owner} {metadata.version(owner)}" if owner else source.file
    yield f"{source.name} ({origin}): {_CHANGES[plugin.mark]}, order {plugin.order}"
    if summary := inspect.getdoc(plugin.module):
        yield f"  {summary.splitlines()[0]}"
    yield f"  hooks: {', '.join(hooks_of(plugin)) or 'none'}"
    prefix = f"plugins.{source.name}."
    yield f"  {prefix}enabled={show(plugin.enabled)}"
    if plugin.options:
        for entry in entries(plugin.options, prefix):
            default = "(required)" if entry.default is None else entry.default
            yield f"  {entry.key}={default}  ({entry.accepts})  {entry.help}".rstrip()
