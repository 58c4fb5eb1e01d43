"""The `plugins` section: for each plugin, its `Options` with `enabled` and `file` added."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from isotrain.config import plugin_catalog
from isotrain.config.options import Mark, key_fields, option
from isotrain.config.plugin_catalog import Enabled, Plugin, PluginSource
from isotrain.config.text import read_untyped
from isotrain.config.validate import Problem, build, default_of, show, types_of
from isotrain.support.errors import UserError


class PluginSections(Mapping[str, Any]):
    """Gives a plugin's section as `plugins.NAME` and as `plugins["NAME"]`."""

    def __init__(self, sections: Mapping[str, Any]) -> None:
        self._sections = dict(sorted(sections.items()))

    def __getitem__(self, name: str) -> Any:
        return self._sections[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sections)

    def __len__(self) -> int:
        return len(self._sections)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._sections:
            raise AttributeError(f"the config names no plugin {name!r}")
        return self._sections[name]

    def __repr__(self) -> str:
        return f"PluginSections({self._sections!r})"


def to_plain(value: Any) -> Any:
    """Return a value as JSON and YAML can hold it."""
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in key_fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    return str(value) if isinstance(value, PurePath) else value


def plugin_of(section: Any) -> Plugin:
    """The section's plugin. Raises a UserError if a saved run's plugin can no longer be loaded."""
    if section._plugin is None:
        raise UserError(section._absence)
    return section._plugin


def plugin_mark(section: Any) -> Mark:
    return Mark.MEANING if section._plugin is None else plugin_of(section).mark


@functools.cache
def section_class(plugin: Plugin) -> type:
    base = plugin.options
    fields = [
        ("enabled", Enabled, option(plugin.enabled, "`auto` stands down where it does not apply.")),
        (
            "file",
            str | None,
            option(None, "The Python file that holds a local plugin.", content=True),
        ),
    ]
    return dataclasses.make_dataclass(
        f"{plugin.source.name}_options",
        fields,
        bases=(base,) if base else (),
        namespace={"_plugin": plugin, "__reduce__": _reduce},
        frozen=base.__dataclass_params__.frozen if base else True,
        kw_only=True,
    )


def build_plugins(values: Any, problems: list[Problem], keep_absent: bool) -> PluginSections:
    """Build the sections of the built-in plugins and of those that `values` names."""
    if not isinstance(values, dict | None):
        text = f"plugins={show(values)}: plugins is a section. Use plugins.NAME.enabled=true."
        problems.append(Problem("plugins", text))
        values = None
    values, sources, sections = values or {}, plugin_catalog.installed(), {}
    for name, claims in sources.items():
        for source in claims:
            if source.built_in and name not in values:
                # A broken plugin fails only the runs that name it.
                with contextlib.suppress(UserError):
                    sections[name] = _build_section(plugin_catalog.load(source), {}, [])
    for name, given in values.items():
        at = f"plugins.{name}"
        if not isinstance(given, dict | None):
            text = f"{at}={show(given)}: {at} is a section. Use {at}.enabled={show(given)}."
            problems.append(Problem(at, text))
            continue
        given = given or {}
        file = None if given.get("file") is None else str(given["file"])
        try:
            plugin = plugin_catalog.load(plugin_catalog.locate(name, file, sources))
        except UserError as error:
            is_known = name in sources or bool(file)  # A misspelt name is refused even if off.
            if keep_absent:
                sections[name] = _absent_section(read_untyped(given), str(error))
            elif not (is_known and _is_off(given)):
                problems += [Problem(at, message) for message in error.messages]
        else:
            sections[name] = _build_section(plugin, given, problems)
    return PluginSections({name: s for name, s in sections.items() if s is not None})


def _is_off(given: dict[str, Any]) -> bool:
    return show(given.get("enabled")).lower() in ("false", "no", "off")


def _build_section(plugin: Plugin, given: dict[str, Any], problems: list[Problem]) -> Any:
    section, at = section_class(plugin), f"plugins.{plugin.source.name}"
    required = [f.name for f in dataclasses.fields(section) if default_of(f) is dataclasses.MISSING]
    if _is_off({"enabled": plugin.enabled} | given) and not set(required) <= set(given):
        problems += [Problem(f"{at}.{key}", None) for key in given if key not in types_of(section)]
        return None  # a plugin that is off needs no values
    return build(section, given, at, problems)


def _absent_section(values: dict[str, Any], absence: str) -> Any:
    values = {"enabled": False, "file": None} | values
    namespace = {
        "_plugin": None,
        "_absence": absence,
        "__reduce__": lambda self: (_absent_section, (to_plain(self), absence)),
    }
    return dataclasses.make_dataclass("absent", values, namespace=namespace, frozen=True)(**values)


def _reduce(section: Any) -> tuple[Any, ...]:
    # The class is made at run time, so a pickle holds the way to make it again.
    return _restore, (plugin_of(section).source, to_plain(section))


def _restore(source: PluginSource, values: dict[str, Any]) -> Any:
    problems: list[Problem] = []
    try:
        plugin = plugin_catalog.load(source)
        section = build(section_class(plugin), values, f"plugins.{source.name}", problems)
        if problems:
            keys = ", ".join(problem.key for problem in problems)
            raise UserError(f"Plugin {source} changed, and no longer accepts {keys}. Start again.")
    except UserError as error:
        if values["enabled"]:
            raise
        return _absent_section(values, str(error))  # a plugin that is off fails no run
    return section
