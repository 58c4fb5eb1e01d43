"""Print a shell's completion script."""

import argparse
import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isotrain.cli.flags import FOLDER_FLAGS
from isotrain.cli.main import COMMANDS
from isotrain.cli.main import main as run_command
from isotrain.compose.library import PARENTS, Library
from isotrain.config import plugin_catalog
from isotrain.config.keys import build_config, known_keys
from isotrain.config.text import read_path
from isotrain.config.validate import choices_of, is_section

_SCRIPTS = {
    "bash": """\
_isotrain() {
    local line=${COMP_LINE:0:COMP_POINT}
    local word=${line##* } candidate
    COMPREPLY=()
    while IFS= read -r candidate; do
        # Bash replaces only what follows the `=`.
        [[ $word == *=* && $COMP_WORDBREAKS == *=* ]] && candidate=${candidate#*=}
        COMPREPLY+=("$candidate")
    done < <(isotrain completion --line "$line" 2>/dev/null)
    [[ ${COMPREPLY[0]} == *[=./] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -F _isotrain isotrain
""",
    "zsh": """\
_isotrain() {
    local -a found=(${(f)"$(isotrain completion --line "${(j: :)words[1,CURRENT]}" 2>/dev/null)"})
    compadd -S '' -- ${(M)found:#*[=./]}
    compadd -- ${found:#*[=./]}
}
compdef _isotrain isotrain
""",
    "fish": """\
complete -c isotrain -f -a '(isotrain completion --line (commandline -cp) 2>/dev/null)'
""",
}
_RECIPE_COMMANDS = ("train", "data", "plan", "verify")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain completion",
        description="Print a shell's completion script.",
        epilog='In ~/.bashrc: eval "$(isotrain completion bash)"',
    )
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("shell", nargs="?", choices=_SCRIPTS)
    wanted.add_argument("--line", help="print the completions of this line's last word")
    flags = parser.parse_args(arguments)
    if flags.shell:
        print(_SCRIPTS[flags.shell], end="")
    else:
        print(*(f"{word}\n" for word in complete(flags.line)), sep="", end="")
    return 0


def complete(line: str) -> list[str]:
    *before, word = re.split(r"\s+", line.lstrip())
    return sorted({found for found in _candidates(before[1:], word) if found.startswith(word)})


def _candidates(before: list[str], word: str) -> Iterable[str]:
    if not before:
        return ["--help", "--version"] if word.startswith("-") else COMMANDS
    command = before[0]
    if word.startswith("-"):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            run_command([command, "--help"])
        return re.findall(r"(?<![\w-])--[a-z][a-z-]*", text.getvalue())
    if before[-1] == "--cfg":
        return ["job"]
    if command in _RECIPE_COMMANDS and before[-1] not in FOLDER_FLAGS:
        pairs = itertools.pairwise(before)
        folders = [Path(folder) for flag, folder in pairs if flag in FOLDER_FLAGS]
        return _settings(word, Library(folders))
    if command == "recipes":
        return Library().recipes
    if command == "plugins":
        return plugin_catalog.installed()
    return _SCRIPTS if command == "completion" else _paths(word)


def _settings(word: str, library: Library) -> Iterable[str]:
    key, equals, value = word.partition("=")
    kinds = _kinds(key)
    if not equals:
        whole = [f"{name}=" for name, kind in kinds.items() if _is_leaf(name, kind)]
        whole += ["recipe=", "deepspeed.", *(f"{group}=" for group in library.groups())]
        # Offer one more level at a time.
        return [key + re.split(r"(?<=\.)", w[len(key) :])[0] for w in whole if w.startswith(key)]
    if key == "recipe":
        names = [name for name in library.recipes if not name.startswith(PARENTS)]
        values = names + [path for path in _paths(value) if path.endswith(("/", ".yaml", ".yml"))]
    elif choices := library.choices(key.removesuffix(".name")):
        values = choices
    else:
        values = list(choices_of(kinds.get(key))) or _paths(value)
    return [f"{key}={value}" for value in values]


def _is_leaf(key: str, kind: Any) -> bool:
    return not is_section(kind) and key not in ("plugins", "deepspeed")


def _kinds(key: str) -> dict[str, Any]:
    """The type of each key. A third party's plugin is imported only if `key` names it."""
    names = plugin_catalog.installed()
    named: dict[str, Any] = {name: {} for name in names if key.startswith(f"plugins.{name}.")}
    switches = {f"plugins.{name}.enabled": plugin_catalog.Enabled for name in names}
    return switches | known_keys(build_config({"plugins": named}, []))


def _paths(start: str) -> list[str]:
    folder = start[: start.rfind("/") + 1]
    try:
        found = list(os.scandir(read_path(folder or ".")))
    except (OSError, RuntimeError):
        return []
    shown = [entry for entry in found if start[len(folder) :] or not entry.name.startswith(".")]
    return [folder + entry.name + ("/" if entry.is_dir() else "") for entry in shown]
