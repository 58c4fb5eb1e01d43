"""From a command line to a checked Config."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from isotrain.config import hydra_door
from isotrain.config.checks import check_combinations, check_plugins
from isotrain.config.convert import run_name, to_dict
from isotrain.config.keys import GROUPS, build_config, explain
from isotrain.config.layers import Layers, Setting, gather, nest
from isotrain.config.plugins import to_plain
from isotrain.config.schema import Config
from isotrain.config.validate import Problem
from isotrain.errors import UserError


def compose(arguments: list[str]) -> Config:
    """Merge defaults, the recipe and overrides. A UserError holds all the mistakes found."""
    messages: list[str] = []
    layers = gather(arguments, messages)
    settings = layers.settings
    problems: list[Problem] = []
    values = hydra_door.merge(layer_trees(layers), layers.hydra, problems)
    config = build_config(values, problems)
    messages += [_where(problem, settings) + explain(problem, config) for problem in problems]
    # A wrong value was replaced by its default, which would make the checks below mislead.
    sound = not messages
    messages += _idle_options(config, settings)
    if sound:
        name = config.run.name or (layers.recipe.stem if layers.recipe else run_name(config))
        config = dataclasses.replace(config, run=dataclasses.replace(config.run, name=name))
        messages += check_combinations(config) + check_plugins(config)
    if messages:
        raise UserError(*dict.fromkeys(messages))
    return config


def layer_trees(layers: Layers) -> list[dict[str, Any]]:
    """The layers as Hydra takes them, over the defaults, to which interpolations may refer."""
    defaults = to_dict(Config())
    for group, members in GROUPS.items():
        name = layers.member(group)
        defaults[group] = to_plain(members[name](name=name)) if name in members else {}
    trees = [nest({path: s.value for path, s in layer.items()}) for layer in layers.layers if layer]
    for tree in trees:
        _make_room(defaults, tree)
    return [defaults, *trees]


def _make_room(defaults: dict[str, Any], tree: dict[str, Any]) -> None:
    """Remove the defaults that `tree` replaces, since Hydra merges no list with a mapping."""
    for key, value in tree.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            _make_room(defaults[key], value)
        else:
            defaults.pop(key, None)


def _where(problem: Problem, settings: dict[str, Setting]) -> str:
    for key, setting in reversed(settings.items()):
        if f"{key}.".startswith(f"{problem.key}.") or problem.key.startswith(f"{key}."):
            return f"{setting.where}: " if setting.where else ""
    return ""


def _idle_options(config: Config, settings: dict[str, Setting]) -> Iterator[str]:
    """Refuse a command line that sets an option of a plugin that is off."""
    typed = [key for key, setting in settings.items() if setting.by == "command line"]
    for key in (key for key in typed if key.startswith("plugins.") and key.count(".") > 1):
        name = key.split(".")[1]
        section, switch = config.plugins.get(name), f"plugins.{name}.enabled"
        if section is not None and not section.enabled and switch not in typed:
            yield f"{key} has no effect, because {name} is off. Add {switch}=true."
