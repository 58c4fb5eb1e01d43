"""A Config as plain values: to save, load and compare."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from isotrain.config.former_keys import without_former_keys
from isotrain.config.keys import build_config, default_member, explain
from isotrain.config.merging import merged
from isotrain.config.options import Mark, info_of, key_fields
from isotrain.config.plugins import plugin_mark, to_plain
from isotrain.config.schema import GROUPS, Config
from isotrain.config.stage_folders import beside_stage
from isotrain.config.user_files import own_input, without_folder
from isotrain.config.validate import Problem, default_of, types_of
from isotrain.config.yaml_file import dump_yaml, read_yaml
from isotrain.support.errors import UserError


def to_dict(config: Config) -> dict[str, Any]:
    values: dict[str, Any] = to_plain(config)
    return values | {"plugins": values["plugins"] or {}}


def from_dict(values: dict[str, Any], saved_in: str = "") -> Config:
    """Check each value's type and range. Keys that are left out take their defaults.

    `saved_in` is the path of a stored run's values, whose plugins may no longer be installed.
    """
    problems: list[Problem] = []
    config = build_config(values, problems, keep_absent_plugins=bool(saved_in))
    if problems:
        where = f"{saved_in}: " if saved_in else ""
        raise UserError(*(where + explain(problem, config) for problem in problems))
    return config


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """The config with other values, which are given by dotted key."""
    values = to_dict(config)
    for key, value in changes.items():
        *path, leaf = key.split(".")
        section = values
        for name in path:
            section = section.setdefault(name, {})
        section[leaf] = value
    return from_dict(values)


def saved_form(config: Config) -> dict[str, Any]:
    """What config.yaml holds: a recipe, without per-host keys or unused plugins."""
    return map_text(shared_values(config), escape)


def saved_text(config: Config) -> str:
    """The text of config.yaml."""
    return dump_yaml(saved_form(config))


def load_saved(path: Path | str, given: Mapping[str, Any] | None = None) -> Config:
    """Read a config.yaml. A plugin that is gone fails only when something calls it.

    A `plugins.NAME.file` in `given` replaces the saved path, whose file may have been edited.
    """
    values = with_current_paths(read_yaml(Path(path)).values, Path(path).parent)
    for name, section in (values.get("plugins") or {}).items():
        if (file := (given or {}).get(f"plugins.{name}.file")) and "file" in section:
            section["file"] = escape(file)
    return from_saved(values, str(path))


def with_current_paths(values: Any, folder: Path) -> Any:
    """A saved config names its run's inputs and other stages' models, which move with the run."""
    return map_text(values, lambda text: beside_stage(own_input(text, folder), folder))


def from_saved(values: dict[str, Any], place: str) -> Config:
    return from_dict(map_text(without_former_keys(values), _unescape), saved_in=place)


def escape(text: str) -> str:
    """Keep a recipe from reading `${` as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def recipe_text(config: Config) -> str:
    """Every key, as a recipe."""
    return dump_yaml(map_text(to_dict(config), escape))


def flatten(config: Config) -> dict[str, Any]:
    """Every value by its dotted key. Mappings are flattened, and lists are not."""
    return flattened(to_dict(config))


def mark_of(config: Config, key: str) -> Mark:
    """A key that this config lacks is looked up among its group's other members."""
    head, *rest = key.split(".")
    section: Any = config
    mark = Mark.MEANING
    if head == "plugins":
        section = (config.plugins or {}).get(rest[0]) if rest else None
        if section is None:
            return mark
        mark, path = plugin_mark(section), rest[1:]
    elif head in GROUPS and rest and not hasattr(getattr(config, head), rest[0]):
        members = GROUPS[head].working().values()
        section, path = next((kind for kind in members if rest[0] in types_of(kind)), None), rest
    else:
        path = [head, *rest]
    for name in path:
        fields = dataclasses.fields(section) if dataclasses.is_dataclass(section) else ()
        for field in fields:
            if field.name == name:
                mark = info_of(field).mark or mark
        section = getattr(section, name, None)
    return mark


def meaning_differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The keys that change the result, as (old, new). A value that one side lacks is None."""
    before, after = flatten(old), flatten(new)
    differences = {}
    for key in before | after:
        values = before.get(key), after.get(key)
        if key.startswith("plugins."):
            switch = f"plugins.{key.split('.')[1]}.enabled"
            states = before.get(switch, False), after.get(switch, False)
            if key == switch:
                values = states
            elif not all(states):
                continue
        is_same = map_text(values[0], without_folder) == map_text(values[1], without_folder)
        is_same = is_same if key.partition(".")[0] in GROUPS else values[0] == values[1]
        if not is_same and mark_of(new if key in after else old, key) is Mark.MEANING:
            differences[key] = values
    return differences


def chosen_meaning(config: Config) -> dict[str, Any]:
    """The keys that change the result and are not at their defaults, as a recipe's values."""
    values: dict[str, Any] = {}
    for key, value in flattened(shared_values(config, without_defaults=True)).items():
        if mark_of(config, key) is Mark.MEANING:
            for name in reversed(key.split(".")):
                value = {name: value}
            values = merged(values, value)
    return values


def run_name(config: Config) -> str:
    model = Path(config.model.name or "").name
    return config.run.name or model or str(config.model.config.get("model_type", "run"))


def shared_values(config: Config, without_defaults: bool = False) -> dict[str, Any]:
    """The values that all hosts of a run have in common."""
    values = _shared_fields(config, without_defaults)
    for group, members in GROUPS.items():
        section = getattr(config, group)
        if any(info_of(f).per_host for f in dataclasses.fields(section) if f.name == "name"):
            # Without its name, the group loads as its default member.
            kept = types_of(members[default_member(group)])
            values[group] = {key: value for key, value in values[group].items() if key in kept}
        elif section.name != default_member(group):
            values[group]["name"] = section.name  # needed even if it is the class's default
    values["plugins"] = {}
    for name, section in (config.plugins or {}).items():
        non_default = _shared_fields(section, without_defaults=True)
        if not section.enabled:
            if "enabled" in non_default and section.file is None:
                values["plugins"][name] = {"enabled": False}
        elif non_default or plugin_mark(section) is Mark.MEANING:
            options = _shared_fields(section, without_defaults)
            if section.file is None:
                options.pop("file", None)
            values["plugins"][name] = options
    return {key: value for key, value in values.items() if value or not without_defaults}


def _shared_fields(section: Any, without_defaults: bool) -> dict[str, Any]:
    values = {}
    for field in key_fields(section):
        value = getattr(section, field.name)
        if info_of(field).per_host:
            continue
        if dataclasses.is_dataclass(value):
            values[field.name] = _shared_fields(value, without_defaults)
        elif not (without_defaults and to_plain(value) == to_plain(default_of(field))):
            values[field.name] = to_plain(value)
    return values


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        path = f"{prefix}{key}"
        flat |= flattened(value, f"{path}.") if type(value) is dict else {path: value}
    return flat


def _unescape(text: str) -> str:
    return type(text)(re.sub(r"(\\*)\1\\\$\{", r"\1${", text))


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to each string in nested mappings and lists."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
