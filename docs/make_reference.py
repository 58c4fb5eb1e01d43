"""Writes docs/reference.md from the code. Run it after changing a key, an option or a hook."""

import ast
import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path

from isotrain import Config
from isotrain.cli.main import COMMANDS, summary
from isotrain.config.convert import from_dict
from isotrain.config.keys import GROUPS, default_member
from isotrain.config.listing import Entry, entries
from isotrain.config.plugins import plugin_of
from isotrain.config.validate import is_section, show, types_of
from isotrain.context import specs
from isotrain.context.hook_checks import CORE_HOOKS, hooks_of

PAGE = Path(__file__).with_name("reference.md")

OPENING = """\
# Reference

<!-- Written by docs/make_reference.py. Edit the code, then run that. -->

Each key has a mark. A *meaning* key changes the result, so a run cannot resume under another
value (it can be made longer). A *layout* key changes speed and memory. *Neither* covers logging
and saving. A *per host* key may differ between the hosts of a run, and is not saved with it.
"""


def key_table(rows: Iterable[Entry]) -> Iterator[str]:
    yield "| key | default | accepts | mark | notes |\n|---|---|---|---|---|"
    for row in rows:
        default = "required" if row.default is None else f"`{row.default or chr(34) * 2}`"
        mark = row.mark.value + ", per host" * row.per_host
        cells = (f"`{row.key}`", default, row.accepts, mark, row.help)
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def group_table(group: str) -> Iterator[str]:
    installed = GROUPS[group].working().items()
    members = {name: kind for name, kind in installed if kind.__module__.startswith("isotrain.")}
    owners: dict[Entry, list[str]] = {}
    for name, member in members.items():
        for row in entries(member, f"{group}."):
            if row.key != f"{group}.name":
                owners.setdefault(row, []).append(f"`{name}`")
    choices = ", ".join(f"`{group}={name}`" for name in members)
    yield f"Choose with {choices}. The default is `{default_member(group)}`."
    if owners:
        yield ""
        yield from key_table(
            row if len(names) == len(members) else only_for(row, names)
            for row, names in owners.items()
        )


def only_for(row: Entry, members: list[str]) -> Entry:
    return dataclasses.replace(row, help=f"{', '.join(members)}: {row.help}")


def keys() -> Iterator[str]:
    for name, kind in types_of(Config).items():
        if is_section(kind):
            yield f"\n### {name}\n"
            yield from group_table(name) if name in GROUPS else key_table(entries(kind, f"{name}."))
    yield "\n### deepspeed\n"
    yield from key_table(row for row in entries(Config, "") if row.key.startswith("deepspeed"))


def plugins() -> Iterator[str]:
    yield "\n`plugins.NAME.enabled` is `true`, `false` or `auto`. Lower orders are called first."
    for name, section in from_dict({}).plugins.items():
        plugin = plugin_of(section)
        yield f"\n### {name}\n"
        yield (inspect.getdoc(plugin.module) or "").partition("\n\n")[0]
        yield f"Default: `{show(plugin.enabled)}`. Mark: {plugin.mark.value}."
        names = ", ".join(f"`{hook}`" for hook in hooks_of(plugin))
        yield f"Order: {plugin.order}. Hooks: {names}."
        if plugin.options:
            yield ""
            yield from key_table(entries(plugin.options, f"plugins.{name}.", plugin.mark))


def hooks() -> Iterator[str]:
    yield "\nAn implementation names only the arguments that it needs."
    for node in ast.parse(inspect.getsource(specs)).body:
        if isinstance(node, ast.FunctionDef) and node.name in CORE_HOOKS:
            result = ast.unparse(node.returns) if node.returns else "None"
            yield f"\n### {node.name}\n"
            yield f"```python\n{node.name}({ast.unparse(node.args)}) -> {result}\n```\n"
            yield ast.get_docstring(node) or ""
            if node.name in specs.CHAINED:
                yield "\nEach plugin gets what the one before it returned."
            elif getattr(specs, node.name).isotrain_spec["firstresult"]:
                yield "\nThe first plugin that returns something decides."


def render() -> str:
    commands = [f"| `{name}` | {summary(name)} |" for name in COMMANDS]
    lines = [OPENING, "## Commands\n\n| command | does |\n|---|---|", *commands]
    lines += [
        "\nExit status: 0 done; 1 failed; 2 a mistake in the input; 75 stopped and resumable."
    ]
    lines += ["\n## Keys", *keys(), "\n## Built-in plugins", *plugins(), "\n## Hooks", *hooks()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
