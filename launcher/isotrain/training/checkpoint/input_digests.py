"""Holds a stored run to the content that it was made from. It imports no torch."""

import shlex
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from isotrain.config.content import RunInput, inputs_of
from isotrain.config.convert import changed, flatten
from isotrain.config.schema import Config
from isotrain.runtime.runs.folder import read_summary
from isotrain.support.digests import files_digest
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.catalog import Damaged, checkpoint_paths, read_checkpoint

_COPIES = "plugins"


def stored_digests(folder: Path) -> dict[str, str]:
    """The digests of the run's inputs, from its newest sound manifest or else its summary."""
    for path in checkpoint_paths(folder):
        with suppress(Damaged):
            return dict(read_checkpoint(path).manifest["identity"])
    return read_summary(folder).get("identity", {}) if (folder / "summary.json").is_file() else {}


def keep_plugin_files(folder: Path, config: Config) -> None:
    """A user may edit a plugin for the next run, and this run must still open."""
    for one in filter(_is_plugin_file, inputs_of(config).values()):
        (folder / _COPIES).mkdir(exist_ok=True)
        for file in one.files or ():
            with suppress(shutil.SameFileError):
                shutil.copyfile(file, _copy_of(folder, one))


def with_own_plugin_files(folder: Path, config: Config) -> Config:
    """For the export at a run's end: a plugin that was edited meanwhile gives way to its copy."""
    edited = filter(_is_plugin_file, _changed_files(config, stored_digests(folder)))
    copies = {one.name: str(_copy_of(folder, one)) for one in edited}
    return changed(config, copies) if copies else config


def check_files(folder: Path, config: Config, untrained: bool = False) -> None:
    """Refuses to use a run's model with other files of its plugins than it was trained with.

    Other files matter only where the `untrained` model is built again.
    """
    found = _changed_files(config, stored_digests(folder))
    refuse_changes(folder, config, [one for one in found if untrained or _is_plugin_file(one)])


def refuse_changes(folder: Path, config: Config, inputs: Iterable[RunInput]) -> None:
    if lines := [describe_change(folder, config, one) for one in inputs]:
        advice = "Put back what the run was trained with, or name a copy of that."
        raise UserError(f"{folder} was made from other content:", *lines, advice)


def describe_change(folder: Path, config: Config, one: RunInput) -> str:
    if not one.keys:
        return f"  the {one.name} has changed"
    if one.files is None:
        return f"  {one.keys[0]}: the content of the {one.name} has changed"
    line = f"  {one.name}: the content of {flatten(config)[one.name]} has changed"
    if _is_plugin_file(one) and (copy := _copy_of(folder, one)).is_file():
        line += f". The run's own copy is {one.name}={shlex.quote(str(copy))}"
    return line


def _changed_files(config: Config, stored: Mapping[str, str]) -> list[RunInput]:
    return [
        one
        for one in inputs_of(config).values()
        if one.keys and one.files and stored.get(one.name) not in (None, files_digest(one.files))
    ]


def _is_plugin_file(one: RunInput) -> bool:
    return one.name.startswith("plugins.") and one.name.split(".")[2:] == ["file"]


def _copy_of(folder: Path, one: RunInput) -> Path:
    return folder / _COPIES / f"{one.name.split('.')[1]}.py"
