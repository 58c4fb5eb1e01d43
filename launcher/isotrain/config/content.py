"""The content that a config's keys name: files, folders, and the code of third parties."""

import dataclasses
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.config.convert import mark_of
from isotrain.config.options import Mark, OptionInfo, info_of, key_fields
from isotrain.config.plugins import PluginSections, plugin_of
from isotrain.config.registry import entry_points
from isotrain.config.schema import GROUPS, Config
from isotrain.config.sections.task import Task
from isotrain.config.text import read_path
from isotrain.config.user_files import file_and_name, without_folder
from isotrain.config.user_modules import imported_files
from isotrain.support.digests import files_digest


@dataclass(frozen=True)
class RunInput:
    """Something that a run is made from. Its digest is stored under its name."""

    name: str
    keys: tuple[str, ...]  # These keys only locate the input, so a resume may change them.
    files: tuple[Path, ...] | None = None  # None if the input's loader computes the digest

    @property
    def is_plugin_file(self) -> bool:
        return self.name.startswith("plugins.") and self.name.split(".")[2:] == ["file"]

    @property
    def name_of_imports(self) -> str:
        """The name of the input that holds the user's own modules which this one imports."""
        return f"code imported by {self.name.removeprefix('code of ')}"


def options_of(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, OptionInfo]]:
    """Each key that the hosts of a run share, with its value and its declaration."""
    if isinstance(section, PluginSections):
        for name, plugin in section.items():
            yield from options_of(plugin, f"{prefix}{name}.")
        return
    for field in key_fields(section):
        key, value, info = prefix + field.name, getattr(section, field.name), info_of(field)
        if info.per_host:
            continue
        if isinstance(value, PluginSections) or dataclasses.is_dataclass(value):
            yield from options_of(value, f"{key}.")
        elif isinstance(section, Task) and field.name in section.frozen_models:
            yield key, value, dataclasses.replace(info, part_of=field.name)
        else:
            yield key, value, info


def named_files(value: Any, info: OptionInfo) -> tuple[Path, ...]:
    """The files of a key that is declared with `content`. Missing files are left out."""
    patterns = ["**/*"] if isinstance(info.content, bool) else info.content
    names = value if isinstance(value, list | tuple) else [value]
    files = []
    for name in names:
        path = read_path(str(name))
        inside = sorted(file for pattern in patterns for file in path.glob(pattern))
        files += [file for file in [path, *inside] if _is_content(file, path)]
    return tuple(files)


def _is_content(file: Path, root: Path) -> bool:
    parts = file.relative_to(root).parts
    return file.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts)


def inputs_of(config: Config) -> dict[str, RunInput]:
    """The inputs that can change the result, by name: what keys point to, and installed code."""
    found: dict[str, RunInput] = {}
    for key, value, info in options_of(config):
        if not (info.part_of or info.content) or not _is_in_meaning(config, key):
            continue
        if info.part_of:
            others = found[info.part_of].keys if info.part_of in found else ()
            found[info.part_of] = RunInput(info.part_of, (*others, key))
        elif value:
            found[key] = RunInput(key, (key,), named_files(value, info))
    for key, files in _installed_code(config):
        if files:
            found[f"code of {key}"] = RunInput(f"code of {key}", (), files)
    for item in list(found.values()):
        is_code = item.is_plugin_file or not item.keys
        if is_code and (files := imported_files(item.files or ())):
            found[item.name_of_imports] = RunInput(item.name_of_imports, (), files)
    return found


def file_digests(config: Config) -> dict[str, str]:
    inputs = inputs_of(config).values()
    return {item.name: files_digest(item.files) for item in inputs if item.files is not None}


def _is_in_meaning(config: Config, key: str) -> bool:
    is_off = key.startswith("plugins.") and not config.plugins[key.split(".")[1]].enabled
    return not is_off and mark_of(config, key) is Mark.MEANING


def _installed_code(config: Config) -> Iterator[tuple[str, tuple[Path, ...]]]:
    for group in GROUPS:
        member = getattr(config, group)
        is_built_in = "isotrain" in entry_points(GROUPS[group].group).get(member.name, ())
        if named := file_and_name(member.name):
            yield f"{group}={without_folder(member.name)}", named[:1]
        elif _is_in_meaning(config, f"{group}.name") and not is_built_in:
            yield f"{group}={member.name}", _package_files(type(member).__module__)
    yield f"task={without_folder(config.task.name)}'s functions", tuple(config.task.input_files())
    for name, section in (config.plugins or {}).items():
        if _is_in_meaning(config, f"plugins.{name}.enabled") and not section.file:
            source = plugin_of(section).source
            yield f"plugins.{name}", () if source.built_in else _package_files(str(source.module))
    model = config.model
    if model.trust_remote_code and model.name:
        yield "model.name", tuple(sorted(read_path(model.name).glob("*.py")))


def _package_files(module: str) -> tuple[Path, ...]:
    """The source of the whole package, since an edit to a helper changes the result too."""
    name = module.partition(":")[0].partition(".")[0]
    if name == "isotrain" or not (package := sys.modules.get(name)):
        return ()
    if folders := getattr(package, "__path__", ()):
        return tuple(file for folder in folders for file in sorted(Path(folder).rglob("*.py")))
    file = getattr(package, "__file__", None)
    return (Path(file),) if file else ()
