"""Checks that a stored run's inputs still have the content it was trained on. Imports no torch."""

import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from isotrain.config.content import RunInput, inputs_of
from isotrain.config.convert import changed, flatten
from isotrain.config.schema import Config
from isotrain.config.user_files import file_and_name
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
    if not (folder / "summary.json").is_file():
        return {}
    return read_summary(folder).get("identity", {})


def keep_plugin_files(folder: Path, config: Config) -> None:
    """Copy the plugins' files into the run, so that it still opens after a user edits them."""
    for plugin in _plugin_files(config):
        (folder / _COPIES).mkdir(exist_ok=True)
        for file in plugin.files or ():
            with suppress(shutil.SameFileError):
                shutil.copyfile(file, _copy_of(folder, plugin))


def with_own_plugin_files(folder: Path, config: Config) -> Config:
    """The config with the run's copy of each plugin file that was edited during training."""
    edited = _changed_files(folder, _plugin_files(config))
    copies = {plugin.name: str(_copy_of(folder, plugin)) for plugin in edited}
    return changed(config, copies) if copies else config


def check_files(folder: Path, config: Config, untrained: bool = False) -> None:
    """Refuse to use a run's model if a plugin's or a task's file has changed since training.

    Other input files matter only where the `untrained` model is built again.
    """
    task_file = (file_and_name(config.task.name) or ())[:1]
    inputs, names = inputs_of(config).values(), set()
    for item in inputs:
        if (untrained and item.keys) or item.is_plugin_file or item.files == task_file:
            names |= {item.name, item.name_of_imports}
    used = [item for item in inputs if item.name in names]
    refuse_changes(folder, config, _changed_files(folder, used))


def refuse_changes(folder: Path, config: Config, inputs: Iterable[RunInput]) -> None:
    if lines := [describe_change(folder, config, item) for item in inputs]:
        advice = "Put back what the run was trained with, or name a copy of that."
        raise UserError(f"{folder} was made from other content:", *lines, advice)


def describe_change(folder: Path, config: Config, item: RunInput) -> str:
    if not item.keys:
        return f"  the {item.name} has changed"
    if item.files is None:
        return f"  {item.keys[0]}: the content of the {item.name} has changed"
    line = f"  {item.name}: the content of {flatten(config)[item.name]} has changed"
    if item.is_plugin_file and (copy := _copy_of(folder, item)).is_file():
        line += f". The run's own copy is {item.name}={shlex.quote(str(copy))}"
    return line


def _plugin_files(config: Config) -> list[RunInput]:
    return [item for item in inputs_of(config).values() if item.is_plugin_file]


def _changed_files(folder: Path, inputs: Iterable[RunInput]) -> list[RunInput]:
    stored = stored_digests(folder)
    return [
        item
        for item in inputs
        if item.files and stored.get(item.name) not in (None, files_digest(item.files))
    ]


def _copy_of(folder: Path, plugin: RunInput) -> Path:
    return folder / _COPIES / f"{plugin.name.split('.')[1]}.py"
