"""Turns recipes and overrides into layers of settings."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from isotrain.compose.layers import Layers, Setting
from isotrain.compose.library import Library, data_folder
from isotrain.compose.overrides import Override, parse_override
from isotrain.config.keys import GROUPS, core_keys
from isotrain.config.text import MOST_DEPTH, TOO_DEEP, read_brackets, read_word
from isotrain.config.validate import is_section, is_text, show
from isotrain.config.yaml_file import Document, KeyPath, read_yaml
from isotrain.errors import UserError

DEFAULT_RECIPE = "tiny"
_MOST_FILES = 100  # that one command reads through `defaults`, counting each time


def gather(arguments: list[str], messages: list[str]) -> Layers:
    """Mistakes go to `messages`, and what is right is still gathered."""
    overrides: list[Override] = []
    for word in arguments:
        try:
            overrides.append(parse_override(word))
        except UserError as error:
            messages += error.messages
    return _Gatherer(messages).gather(overrides)


def _author(files: tuple[Path, ...]) -> Literal["default", "recipe", "command line"]:
    if not files:
        return "command line"
    return "default" if files[-1].is_relative_to(data_folder() / "recipes") else "recipe"


class _TooManyFiles(UserError):
    """It ends the reading of all files, where another mistake ends that of one."""


class _Gatherer:
    def __init__(self, messages: list[str]) -> None:
        self.messages = messages
        self.library = Library()
        self.kinds = core_keys()
        self.result = Layers()
        self.files = 0

    def gather(self, overrides: list[Override]) -> Layers:
        own = [override for override in overrides if not override.for_hydra]
        choices = [override for override in own if self.is_choice(override)]
        typed = [(o, self.typed(o)) for o in own if o.key != "recipe" and o not in choices]
        recipes = [override.text for override in own if override.key == "recipe"]
        names_model = any(
            path == ("model", "name") and setting.value is not None
            for _, settings in typed
            for path, setting in settings
        )
        if len(set(recipes)) > 1:
            self.messages.append(
                "recipe= is given more than once. To combine recipes, list them under `defaults:`"
                " in a recipe of your own."
            )
        if not recipes and not names_model:
            recipes = [DEFAULT_RECIPE]
        if recipes and recipes[-1] is not None and (name := read_word(recipes[-1])) is not None:
            try:
                self.result.recipe = self.library.find_recipe(str(name))
                self.add_file(self.result.recipe, (), ())
            except UserError as error:
                self.messages += error.messages
        for override in choices:
            try:
                self.add_choice(override.key, show(read_word(str(override.text))), "", ())
            except UserError as error:
                self.messages += error.messages
        self.add_typed(typed)
        self.result.hydra += [override.word for override in overrides if override.for_hydra]
        return self.result

    def add_typed(self, typed: list[tuple[Override, list[tuple[KeyPath, Setting]]]]) -> None:
        pending: list[tuple[KeyPath, Setting]] = []
        for override, settings in typed:
            path = tuple(override.key.split("."))
            if override.text is None:
                pending = [(other, s) for other, s in pending if other[: len(path)] != path]
                if not self.is_set(path) and override.key not in self.kinds:
                    self.messages.append(f"{override.word}: {override.key} is not set. Check it.")
                self.result.remove(path)
                self.result.forget(path)
            pending += settings
        self.result.add(pending)

    def is_set(self, path: KeyPath) -> bool:
        return any(old[: len(path)] == path for layer in self.result.layers for old in layer)

    def is_choice(self, override: Override) -> bool:
        if override.text is None or override.text.startswith("{") or "." in override.key:
            return False
        return override.key in self.library.groups

    def typed(self, override: Override) -> list[tuple[KeyPath, Setting]]:
        if override.text is None:
            return []
        leaves = self.leaves(tuple(override.key.split(".")), read_word(override.text))
        return [(path, Setting(value, "", "command line")) for path, _, value in leaves]

    def leaves(
        self, path: KeyPath, value: Any, written: KeyPath = ()
    ) -> Iterator[tuple[KeyPath, KeyPath, Any]]:
        """Yield each value with its key, and with the keys that lead to it in its file."""
        if len(path) > MOST_DEPTH:
            raise UserError(f"The key {'.'.join(path)[:40]}... {TOO_DEEP}")
        kind = self.kinds.get(".".join(path))
        of_plugin = path[:1] == ("plugins",) and len(path) > 2  # its type is not known yet
        if not of_plugin and not is_text(kind) and isinstance(read_brackets(value), dict):
            value = read_brackets(value)
        if isinstance(value, dict) and (value or not path):
            for name, item in value.items():
                # `train.steps: 5` may stand in a file, but the keys of a free mapping are its own.
                free = path[:1] == ("hydra",) or not (path == () or is_section(kind))
                steps = (name,) if free and path != ("plugins",) else tuple(name.split("."))
                yield from self.leaves((*path, *steps), item, (*written, name))
        elif len(path) == 1 and path[0] in GROUPS and isinstance(value, str):
            yield (*path, "name"), written, value
        elif value is None and (is_section(kind) or path in (("plugins",), ("hydra",))):
            yield path, written, {}  # a heading whose lines are all commented out
        elif path == ("hydra",) and value != {}:
            raise UserError(f"hydra takes settings of its own, and is {show(value)}. Remove it.")
        else:
            yield path, written, value

    def add_choice(self, group: str, choice: str, where: str, parents: tuple[Path, ...]) -> None:
        file = self.library.find_choice(group, choice)
        if choice in GROUPS.get(group, ()):
            self.result.add([((group, "name"), Setting(choice, where, _author(parents)))])
        if file is not None:
            self.add_file(file, (group,) if group in self.kinds else (), parents)

    def add_file(self, file: Path, under: KeyPath, parents: tuple[Path, ...]) -> None:
        if any(file.samefile(parent) for parent in parents):
            circle = " -> ".join(map(str, (*parents, file)))
            raise UserError(f"These recipes extend each other in a circle: {circle}. Break it.")
        self.files += 1
        if self.files > _MOST_FILES:
            raise _TooManyFiles(
                f"The `defaults` of {parents[0] if parents else file} lead to more than "
                f"{_MOST_FILES} files, counting repeats, which is the limit. List each one once."
            )
        document = read_yaml(file)
        if re.search(r"^#\s*@package\s+_global_", document.text, re.MULTILINE):
            under = ()
        entries = document.values.get("defaults") or []
        entries = entries if isinstance(entries, list) else [entries]
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                self.add_document(file, document, under)
                continue
            where = f"{file}, line {document.lines['defaults',]}"
            try:
                self.add_default(entry, where, (*parents, file))
            except _TooManyFiles:
                raise
            except UserError as error:
                self.messages += [f"{where}: {message}" for message in error.messages]

    def add_default(self, entry: Any, where: str, parents: tuple[Path, ...]) -> None:
        """Add one entry of a `defaults:` list."""
        if isinstance(entry, str):
            entry = {"recipe": entry.removesuffix("@_global_").removesuffix("@_here_")}
        if not isinstance(entry, dict) or not all(isinstance(v, str) for v in entry.values()):
            raise UserError(f"{show(entry)} cannot be a default. Use `- NAME` or `- GROUP: NAME`.")
        for key, choice in entry.items():
            group = key.removeprefix("override ").strip().lstrip("/")
            if group.startswith("hydra/"):
                self.result.hydra.append(f"{group}={choice}")
            elif group == "recipe":
                self.add_file(self.library.find_recipe(str(choice), parents[-1]), (), parents)
            else:
                self.add_choice(group, str(choice), where, parents)

    def add_document(self, file: Path, document: Document, under: KeyPath) -> None:
        values = {key: value for key, value in document.values.items() if key != "defaults"}
        settings: dict[KeyPath, Setting] = {}
        for path, written, value in self.leaves(under, values):
            line = document.lines.get(written)
            where = f"{file}, line {line}" if line else str(file)
            if path == ("recipe",):
                self.messages.append(f"{where}: to extend it, write `defaults: [{show(value)}]`.")
            elif path in settings:
                self.messages.append(f"{where}: {'.'.join(path)} is given twice. Keep one.")
            else:
                settings[path] = Setting(value, where, _author((file,)))
        self.result.add(list(settings.items()))
