"""Layers of settings that override each other. Each setting records where it was written."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from isotrain.compose.interpolated_keys import references
from isotrain.compose.library import Library
from isotrain.compose.overrides import Override
from isotrain.config.keys import core_keys, default_member
from isotrain.config.options import info_of
from isotrain.config.schema import GROUPS, Config
from isotrain.config.text import MOST_DEPTH, TOO_DEEP, read_brackets
from isotrain.config.validate import is_section, is_text, show, types_of
from isotrain.config.yaml_file import KeyPath
from isotrain.support.errors import UserError

Author = Literal["default", "recipe", "command line"]  # our own recipes count as defaults

_EXCLUSIVE_KEYS = (  # Setting one key of a set removes the others.
    (("train", "steps"), ("train", "epochs"), ("train", "tokens")),
    (("train", "micro_batch"), ("train", "micro_tokens")),
    (("schedule", "warmup_steps"), ("schedule", "warmup_ratio")),
)


@dataclass(frozen=True)
class Setting:
    value: Any  # a scalar, a list or an empty mapping
    where: str  # "FILE, line N"; empty on the command line
    by: Author


@dataclass
class Layers:
    """A later setting removes those that it replaces."""

    by_path: dict[KeyPath, Setting] = field(default_factory=dict)
    typed: list[Override] = field(default_factory=list)  # without flags and Hydra's own keys
    hydra: list[str] = field(default_factory=list)  # overrides for Hydra itself
    recipe: Path | None = None
    library: Library = field(default_factory=Library)
    choices: dict[str, Any] = field(default_factory=dict)  # by group
    references: set[str] = field(default_factory=set)  # in `${...}`, even of replaced settings
    stages: dict[str, list[tuple[KeyPath, Setting]]] = field(default_factory=dict)  # in order

    @property
    def settings(self) -> dict[str, Setting]:
        return {".".join(path): setting for path, setting in self.by_path.items()}

    @property
    def values(self) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for path, setting in self.by_path.items():
            branch = tree
            for name in path[:-1]:
                branch = branch.setdefault(name, {})
            branch[path[-1]] = setting.value
        return tree

    def set_by(self, *authors: Author) -> dict[str, Setting]:
        return {key: setting for key, setting in self.settings.items() if setting.by in authors}

    def is_set(self, path: KeyPath) -> bool:
        return any(old[: len(path)] == path for old in self.by_path)

    def remove(self, path: KeyPath) -> None:
        """Remove the settings at `path`, below it and above it."""
        for old in [old for old in self.by_path if old[: len(path)] == path[: len(old)]]:
            del self.by_path[old]

    def add(self, settings: list[tuple[KeyPath, Setting]]) -> None:
        for path, setting in settings:
            if path[0] == "stages" and len(path) > 1:
                self.stages.setdefault(path[1], []).append((path[2:], setting))
        settings = [(path, s) for path, s in settings if path[0] != "stages" or len(path) == 1]
        for path, setting in settings:
            if path[0] in GROUPS and path[1:] == ("name",):
                self._switch_member(path[0], show(setting.value))
            if path == ("run", "branch_from"):  # The recipe may be that of another branch.
                self.remove(("run", "branch_step"))
                self.remove(("run", "branch_place"))
        for path, setting in settings:
            if setting.value == {} and self.is_set(path):
                continue  # mappings merge
            self.remove(path)
            for exclusive in _EXCLUSIVE_KEYS:
                if path in exclusive and setting.value is not None:
                    for other in exclusive:
                        self.remove(other)
            self.by_path[path] = setting
            self.references.update(references(".".join(path), setting.value))

    def _switch_member(self, group: str, name: str) -> None:
        """Drop what earlier layers set for the old member, unless it means the same in the new."""
        if not self.is_set((group,)):
            return
        chosen = self.by_path.get((group, "name"))
        old = GROUPS[group].get(show(chosen.value) if chosen else default_member(group))
        new = GROUPS[group].get(name)
        if old and new:
            kept = {(option.name, info_of(option)) for option in dataclasses.fields(new)}
            for option in dataclasses.fields(old):
                if (option.name, info_of(option)) not in kept:
                    self.remove((group, option.name))


def leaves(
    path: KeyPath, value: Any, written: KeyPath = ()
) -> Iterator[tuple[KeyPath, KeyPath, Any]]:
    """Yield each value with its key, and with the keys that lead to it in its file."""
    if len(path) > MOST_DEPTH:
        raise UserError(f"The key {'.'.join(path)[:40]}... {TOO_DEEP}")
    is_type_unknown = path[:1] in (("plugins",), ("stages",)) and len(path) > 2
    if isinstance(value, str) and not is_type_unknown and isinstance(read_brackets(value), dict):
        kind = core_keys().get(".".join(path)) if path[0] in GROUPS else _type_of(path)
        value = value if is_text(kind) else read_brackets(value)
    if isinstance(value, dict) and (value or not path):
        # `train.steps: 5` may stand in a file, but dots in a free mapping's keys are literal.
        dotted = path in (("plugins",), ("stages",)) or is_section(_type_of(path))
        for name, item in value.items():
            steps = name.split(".") if dotted else [name]
            yield from leaves((*path, *steps), item, (*written, name))
    elif len(path) == 1 and path[0] in GROUPS and isinstance(value, str):
        yield (*path, "name"), written, value
    elif value is None and (path in (("plugins",), ("hydra",)) or is_section(_type_of(path))):
        yield path, written, {}  # a heading whose lines are all commented out
    elif path == ("hydra",) and value != {}:
        raise UserError(f"hydra takes settings of its own, and is {show(value)}. Remove it.")
    else:
        yield path, written, value


def _type_of(path: KeyPath) -> Any:
    kind: Any = Config
    for name in path:
        kind = types_of(kind).get(name) if is_section(kind) else None
    return kind
