"""Layers of settings, from the weakest to the strongest, each knowing where it was written."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from isotrain.config.keys import GROUPS, default_member
from isotrain.config.options import info_of
from isotrain.config.validate import show
from isotrain.config.yaml_file import KeyPath

_RIVALS = {
    ("train", one): ("train", other)
    for pair in (("steps", "epochs"), ("micro_batch", "micro_tokens"))
    for one, other in (pair, pair[::-1])
}


@dataclass(frozen=True)
class Setting:
    value: Any  # a scalar, a list or an empty mapping
    where: str  # "FILE, line N"; empty on the command line
    by: Literal["default", "recipe", "command line"]  # our own recipes count as defaults


Layer = dict[KeyPath, Setting]


@dataclass
class Layers:
    """No two layers set one key: a later setting removes those that it replaces."""

    layers: list[Layer] = field(default_factory=list)
    hydra: list[str] = field(default_factory=list)  # overrides for Hydra itself
    recipe: Path | None = None

    @property
    def settings(self) -> dict[str, Setting]:
        return {".".join(path): value for layer in self.layers for path, value in layer.items()}

    @property
    def interpolates(self) -> bool:
        return any("${" in show(setting.value) for setting in self.settings.values())

    def member(self, group: str) -> str:
        chosen = self.settings.get(f"{group}.name")
        return show(chosen.value) if chosen else default_member(group)

    def remove(self, path: KeyPath) -> None:
        for layer in self.layers:
            for old in [old for old in layer if old[: len(path)] == path[: len(old)]]:
                del layer[old]

    def forget(self, path: KeyPath) -> None:
        """What a recipe's key used to be no longer matters once a later layer decides the key."""
        if path[0] != "run":
            self.remove(("run", "formerly", *path))

    def add(self, settings: list[tuple[KeyPath, Setting]]) -> None:
        for path, setting in settings:
            if setting.value != {}:
                self.forget(path)
            if path[0] in GROUPS and path[1:] == ("name",):
                self._switch(path[0], show(setting.value))
        self.layers.append({})
        for path, setting in settings:
            if setting.value == {} and any(p[: len(path)] == path for x in self.layers for p in x):
                continue  # mappings merge
            self.remove(path)
            if path in _RIVALS and setting.value is not None:
                self.remove(_RIVALS[path])
            self.layers[-1][path] = setting

    def _switch(self, group: str, name: str) -> None:
        """Drop what earlier layers set for the old member, unless it means the same in the new."""
        old, new = GROUPS[group].get(self.member(group)), GROUPS[group].get(name)
        if old and new:
            kept = {(option.name, info_of(option)) for option in dataclasses.fields(new)}
            for option in dataclasses.fields(old):
                if (option.name, info_of(option)) not in kept:
                    self.remove((group, option.name))


def nest(layer: Layer) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, setting in layer.items():
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = setting.value
    return tree
