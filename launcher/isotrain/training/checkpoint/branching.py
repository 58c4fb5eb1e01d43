"""Gives a new branch its own copy of what it needs from its parent. It imports no torch."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from isotrain.config.user_files import INPUTS
from isotrain.runtime.runs.metrics_log import METRICS, read_metrics
from isotrain.support.errors import RunFailed, disk_advice
from isotrain.training.checkpoint import catalog
from isotrain.training.checkpoint.catalog import Checkpoint


def take_over(folder: Path, checkpoints: Sequence[Checkpoint]) -> None:
    """The checkpoints appear last, so after a kill the branch starts over."""
    parent, step = checkpoints[-1].path.parent.parent, checkpoints[-1].step
    staging = catalog.staging_folder(folder) / "inherited"
    try:
        if (parent / INPUTS).is_dir():
            shutil.copytree(
                parent / INPUTS, folder / INPUTS, dirs_exist_ok=True, copy_function=_link
            )
        lines = [json.dumps(line) + "\n" for line in read_metrics(parent) if line["step"] <= step]
        (folder / METRICS).write_text("".join(lines))
        shutil.rmtree(staging, ignore_errors=True)
        for checkpoint in checkpoints:
            (copy := staging / checkpoint.path.name).mkdir(parents=True)
            for name in checkpoint.manifest["files"]:
                _link(checkpoint.path / name, copy / name)
            manifest = catalog.with_checksum(checkpoint.manifest)
            (copy / catalog.MANIFEST).write_text(json.dumps(manifest))
        (folder / catalog.CHECKPOINTS).mkdir(exist_ok=True)
        for checkpoint in reversed(checkpoints):
            name = checkpoint.path.name
            (staging / name).rename(folder / catalog.CHECKPOINTS / name)
        staging.rmdir()
    except OSError as error:
        raise RunFailed(
            f"Could not copy step {step} of {parent}: {error}. {disk_advice(error)}, and see that "
            "the parent has not pruned that checkpoint."
        ) from error


def _link(source: Path | str, target: Path | str) -> None:
    """These files are never changed, so a hard link serves as a copy, where the disk has them."""
    if Path(target).exists():
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
