"""Runs a recipe's stages in turn, and moves aside those that an edit has outdated."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from isotrain.config.convert import escape, flatten, map_text
from isotrain.config.schema import Config
from isotrain.config.stage_folders import REPLACED, STAGES, beside_stage
from isotrain.config.text import read_path, read_untyped
from isotrain.config.yaml_file import dump_yaml, read_yaml
from isotrain.launch import worker_calls, workers
from isotrain.runtime.runs import folder as run_folder
from isotrain.support.errors import OtherMeaning, UserError
from isotrain.support.files import replacing

Result = tuple[Path, dict[str, Any]]  # a run's folder and its summary


@dataclass(frozen=True)
class Stage:
    name: str  # empty if the recipe has no stages
    config: Config
    stand_in: Config  # with a model of the same shape and tokens, which exists before any training

    @property
    def heading(self) -> str:
        return f"Stage {self.name}\n" if self.name else ""


def run_stages(stages: Sequence[Stage], launch: Callable[[Config], Result]) -> Result:
    """Returns the last stage's result, or that of a stage which was only queued."""
    if not stages[0].name:
        return launch(stages[0].config)
    folder = read_path(str(stages[0].config.run.dir)).parent
    _check_folder(folder)
    try:
        for stage in stages[1:]:
            _check_ahead(stage, folder)
    except UserError:
        # Later stages are checked on the first one's model, so the mistake may be the first's.
        _check_ahead(stages[0], folder)
        raise
    for number, stage in enumerate(stages, 1):
        print(f"Stage {number} of {len(stages)}: {stage.name}", file=sys.stderr, flush=True)
        try:
            result = _launch_stage(stage, folder, launch)
        finally:
            if run_folder.has_run_files(folder / stage.name):
                _record(folder, stages)
        if not result[1]:
            break
    return result


def _launch_stage(stage: Stage, folder: Path, launch: Callable[[Config], Result]) -> Result:
    try:
        return launch(stage.config)
    except OtherMeaning as error:
        if stage.config.cluster.host_rank == 0:
            if not run_folder.has_run_files(folder / stage.name):
                raise  # It is on a disk that this machine does not see.
            changes = [line for line in str(error).splitlines() if line.startswith("  ")]
            kept = f"The earlier run is kept in {_set_aside(folder, stage.name)}."
            print(f"Stage {stage.name} has changed.", *changes, kept, sep="\n", file=sys.stderr)
    return launch(stage.config)


def _check_folder(folder: Path) -> None:
    if (folder / STAGES).is_file() or not folder.exists():
        return
    if not folder.is_dir() or any(path.is_file() for path in folder.glob("[!.]*")):
        raise UserError(
            f"run.dir={folder} holds files that are not those of a run with stages. Nothing was "
            "changed. Name a new or empty folder."
        )


def _check_ahead(stage: Stage, folder: Path) -> None:
    """A stage that takes an earlier one's model as its teacher or its reward has to wait."""
    values = flatten(stage.stand_in)
    del values["run.dir"]
    if any(f"{folder}/" in text and "/model" in text for text in map(str, values.values())):
        return
    try:
        workers.call(worker_calls.check_ahead, stage.stand_in, stdout=2)
    except UserError as error:
        raise UserError(*(f"Stage {stage.name}: {text}" for text in error.messages)) from None


def _record(folder: Path, stages: Sequence[Stage]) -> None:
    if stages[0].config.cluster.host_rank == 0:
        with replacing(folder / STAGES) as path:
            path.write_text(json.dumps({"stages": [stage.name for stage in stages]}) + "\n")


def _set_aside(folder: Path, name: str) -> Path:
    """The runs that started from its model may need that model again, so they follow it."""
    places = (folder / REPLACED / f"{name}-{number}" for number in count(1))
    target = next(place for place in places if not place.exists())
    target.parent.mkdir(exist_ok=True)
    model = (folder / name / "model").resolve()

    def followed(stage: Path, text: str) -> str:
        is_moved = text.endswith("/model") and Path(beside_stage(text, stage)).resolve() == model
        return escape(str(target / "model")) if is_moved else text

    updates = {}
    for file in [*folder.glob("*/config.yaml"), *target.parent.glob("*/config.yaml")]:
        values = read_yaml(file).values
        if (updated := map_text(values, partial(followed, file.parent))) != values:
            updates[file] = updated
    (folder / name).rename(target)
    for file, values in updates.items():
        with replacing(file) as path:
            path.write_text(dump_yaml(read_untyped(values)), encoding="utf-8")
    return target
