"""What keys there are, and how unchecked values become a Config."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from isotrain.config.former_keys import GONE
from isotrain.config.options import info_of
from isotrain.config.plugins import build_plugins
from isotrain.config.schema import GROUPS, Config
from isotrain.config.suggest import OTHER_UNITS, OTHER_WAYS, children, nearest_key, one_of
from isotrain.config.validate import Problem, build, is_section, read_value, show, types_of
from isotrain.support.errors import UserError


def default_member(group: str) -> str:
    return str(getattr(Config(), group).name)


def core_keys() -> dict[str, Any]:
    """The type of every core key, including the keys of each group's members."""
    keys: dict[str, Any] = {}
    for name, kind in types_of(Config).items():
        members = GROUPS[name].working().values() if name in GROUPS else [kind]
        for member in members:
            keys |= dict(_keys_under(name, member))
    return keys


def _keys_under(key: str, kind: Any) -> Iterator[tuple[str, Any]]:
    yield key, kind
    if is_section(kind):
        for name, inner in types_of(kind).items():
            yield from _keys_under(f"{key}.{name}", inner)


def build_config(
    values: dict[str, Any], problems: list[Problem], keep_absent_plugins: bool = False
) -> Config:
    """Return a Config with a default in place of each wrong value, which `problems` names."""
    kinds = types_of(Config)
    settled: dict[str, Any] = {}
    for name in values:
        if name == "stages":
            text = "stages takes a mapping from names to settings, as in {sft: {...}, dpo: {...}}."
            problems.append(Problem(name, text))
        elif name not in kinds:
            problems += [Problem(key, None) for key in _leaves(str(name), values[name])]
    for field in dataclasses.fields(Config):
        name, given = field.name, values.get(field.name)
        if name == "plugins":
            settled[name] = build_plugins(given, problems, keep_absent_plugins)
        elif name in GROUPS:
            settled[name] = _build_member(name, given, problems)
        elif is_section(kinds[name]):
            settled[name] = build(kinds[name], given, name, problems)
        elif name == "deepspeed" and isinstance(given, str):
            problems.append(Problem(name, f"deepspeed is a section. Use deepspeed_file={given}."))
        elif given is not None:
            settled[name] = read_value(kinds[name], given, name, info_of(field), problems)
    return Config(**{name: value for name, value in settled.items() if value is not None})


def _leaves(key: str, value: Any) -> list[str]:
    if isinstance(value, dict) and value:
        return [leaf for name, item in value.items() for leaf in _leaves(f"{key}.{name}", item)]
    return [key]


def _build_member(group: str, given: Any, problems: list[Problem]) -> Any:
    members = GROUPS[group]
    if not isinstance(given, dict):  # A group may be given as its member's name alone.
        given = {"name": given} if given or given == "" else {}
    name = show(given.get("name", default_member(group)))
    try:
        if name not in members:
            raise UserError(f"{group}={name} is unknown. Use {one_of(members)}.")
        member = members[name]
    except UserError as error:
        problems.append(Problem(f"{group}.name", str(error)))
        return None
    options = {"name": name}
    for key, value in given.items():
        others = {} if key in types_of(member) else members.working()
        if owners := [f"{group}={n}" for n, kind in others.items() if key in types_of(kind)]:
            text = f"{group}={name} has no {group}.{key}. Remove it, or use {one_of(owners)}."
            problems.append(Problem(f"{group}.{key}", text))
        else:
            options[key] = value
    return build(member, options, group, problems)


def known_keys(config: Config) -> dict[str, Any]:
    """The type of every key, including the options of this config's plugins."""
    known = core_keys()
    for name, section in (config.plugins or {}).items():
        known |= dict(_keys_under(f"plugins.{name}", type(section)))
    return known


def meant_key(problem: Problem, config: Config) -> str | None:
    return None if problem.text else nearest_key(problem.key, [*known_keys(config), "recipe"])


def explain(problem: Problem, config: Config) -> str:
    if problem.text is not None:
        return problem.text
    former_key = ".".join(problem.key.split(".")[:2])
    if advice := GONE.get(former_key):
        return f"{former_key} is no longer a key. {advice}"
    parent, _, name = problem.key.rpartition(".")
    if match := meant_key(problem, config):
        note = OTHER_UNITS.get(name, "")
        return f"{problem.key} is not a key. Did you mean {match}? {note}".rstrip()
    if advice := OTHER_WAYS.get(name):
        return f"{problem.key} is not a key. {advice}"
    known = known_keys(config)
    parent = parent if parent in known else ""
    listing = f"{parent or 'A config'} has {one_of(children(parent, known), 'and')}."
    more = "" if parent else " `isotrain plugins` lists the plugins' options."
    return f"{problem.key} is not a key. {listing}{more}"
