"""Writes docs/reference.md from the code. Run it after changing a key, an option or a hook."""

import ast
import dataclasses
import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import isotrain
from isotrain import Config, testing
from isotrain.cli.completion import complete
from isotrain.cli.main import COMMANDS, summary
from isotrain.config.convert import from_dict
from isotrain.config.key_listing import KeyEntry, entries
from isotrain.config.keys import default_member
from isotrain.config.plugins import plugin_of
from isotrain.config.schema import GROUPS
from isotrain.config.suggest import one_of
from isotrain.config.validate import is_section, show, types_of
from isotrain.runtime import hooks as specs
from isotrain.runtime.hook_checks import CORE_HOOKS

PAGE = Path(__file__).with_name("reference.md")

OPENING = """\
# Reference

<!-- Written by docs/make_reference.py. Edit the code, then run that. -->

```console
isotrain COMMAND --help    # explains a command's flags
isotrain train --cfg job   # prints every key's value
isotrain plugins           # lists each plugin's hooks and order
```
"""
ABOUT_KEYS = """
A key takes values of its default's kind, or text if the default is `null`. Parentheses give any
other values and limits.

Each key has a mark. A *meaning* key changes the result, so a run cannot resume under another
value (it can be made longer). A *layout* key changes speed and memory. *Neither* covers logging
and saving. A *per host* key may differ between the hosts of a run, and is not saved with it."""
KINDS = {"true or false", "a whole number", "a number", "text", "a list", "a mapping"}


def mark_of(row: KeyEntry) -> str:
    return f"*{row.mark.value}{', per host' * row.per_host}*"


def other_values(row: KeyEntry) -> str:
    """What a key accepts, beyond what its default shows."""
    kind, _, limits = row.accepts.partition("; ")
    if row.default == "null":
        kind = kind.removesuffix(" or null")
        evident = kind == "text"
        if ", " in kind:
            kind = one_of(kind.split(", "))
    else:
        evident = row.default is not None and kind in KINDS
    limits = re.sub(r"at least (\S+) and at most (\S+)", r"\1 to \2", limits)
    return ", ".join(filter(None, ("" if evident else kind, limits)))


def key_table(listed: Iterable[KeyEntry], usual: str | None = None) -> Iterator[str]:
    """States the commonest mark once, unless the caller has, and any other in its key's row."""
    rows = list(listed)
    if usual is None:
        marks = Counter(map(mark_of, rows))
        usual = marks.most_common(1)[0][0]
        yield f"Mark: {usual}{', unless noted' * (len(marks) > 1)}.\n"
    yield "| key | default | notes |\n|---|---|---|"
    for row in rows:
        default = "required" if row.default is None else f"`{row.default or chr(34) * 2}`"
        notes = row.help
        if values := other_values(row):
            notes += f" ({values})"
        if mark_of(row) != usual:
            notes += f" Mark: {mark_of(row)}."
        cells = (f"`{row.key}`", default, notes)
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def group_table(group: str) -> Iterator[str]:
    installed, ours = GROUPS[group].working().items(), ("isotrain.", "isotrain_plugins.")
    members = {name: kind for name, kind in installed if kind.__module__.startswith(ours)}
    owners: dict[KeyEntry, list[str]] = {}
    for name, member in members.items():
        for row in entries(member, f"{group}."):
            if row.key != f"{group}.name":
                owners.setdefault(row, []).append(name)
    choices = ", ".join(f"`{group}={name}`" for name in members)
    yield f"Choose with {choices}. The default is `{default_member(group)}`."
    shared = {
        row: names for row, names in owners.items() if len(names) > 1 or not many(owners, names)
    }
    if shared:
        yield ""
        yield from key_table(
            row if len(names) == len(members) else only_for(row, names)
            for row, names in shared.items()
        )
    for name in members:
        if own := [row for row, names in owners.items() if names == [name] and row not in shared]:
            yield f"\n#### {group}={name}\n"
            yield from key_table(own)


def many(owners: dict[KeyEntry, list[str]], members: list[str]) -> bool:
    """Whether these members have enough keys of their own for a table."""
    return list(owners.values()).count(members) > 3


def only_for(row: KeyEntry, members: list[str]) -> KeyEntry:
    names = ", ".join(f"`{name}`" for name in members)
    return dataclasses.replace(row, help=f"{names}: {row.help}")


def commands() -> Iterator[str]:
    yield "\n| command | does | flags |\n|---|---|---|"
    for name in COMMANDS:
        flags = [f"`{flag}`" for flag in complete(f"isotrain {name} --") if flag != "--help"]
        yield f"| `{name}` | {summary(name)} | {', '.join(flags)} |"


def keys() -> Iterator[str]:
    yield ABOUT_KEYS
    for name, kind in types_of(Config).items():
        if is_section(kind):
            yield f"\n### {name}\n"
            yield from group_table(name) if name in GROUPS else key_table(entries(kind, f"{name}."))
    yield "\n### deepspeed\n"
    yield from key_table(row for row in entries(Config, "") if row.key.startswith("deepspeed"))


def plugins() -> Iterator[str]:
    yield "\n`plugins.NAME.enabled` is `true`, `false` or `auto`."
    for name, section in from_dict({}).plugins.items():
        plugin = plugin_of(section)
        yield f"\n### {name}\n"
        yield (inspect.getdoc(plugin.module) or "").partition("\n\n")[0]
        mark = f"*{plugin.mark.value}*"
        yield f"Default: `{show(plugin.enabled)}`. Mark: {mark}."
        if plugin.options:
            yield ""
            yield from key_table(entries(plugin.options, f"plugins.{name}.", plugin.mark), mark)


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


def python_names() -> Iterator[str]:
    yield "\nThese are public, and `help()` describes them. Anything deeper may move.\n"
    for module in (isotrain, testing):
        yield f"- `{module.__name__}`: " + ", ".join(f"`{name}`" for name in module.__all__)


def render() -> str:
    lines = [OPENING, "## Commands", *commands(), "\n## Keys", *keys()]
    lines += ["\n## Built-in plugins", *plugins(), "\n## Hooks", *hooks()]
    lines += ["\n## Python names", *python_names()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
