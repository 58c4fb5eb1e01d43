"""Writes a checkpoint as a folder that plain `from_pretrained` loads."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from transformers.utils import logging

from isotrain.checkpoint.catalog import Checkpoint, checkpoint_at, result_checkpoint
from isotrain.checkpoint.writer import share_as_its_folder
from isotrain.config.schema import Config
from isotrain.errors import RunFailed
from isotrain.hooks.manager import Plugins
from isotrain.models.assemble import model_plugins, saved_config, trained_model
from isotrain.runs.description import stored_generation_config
from isotrain.training.run import Run, to_stderr

_SHARD_SIZE = "5GB"


def export_step(folder: Path, target: Path, step: int | None, precision: Any) -> int:
    """Export the checkpoint of a step, or the run's result. Returns its step."""
    config = saved_config(folder)
    if precision:
        config = replace(config, train=replace(config.train, precision=precision))
    checkpoint = (
        result_checkpoint(folder, to_stderr) if step is None else checkpoint_at(folder, step)
    )
    export_model(folder, config, checkpoint, target)
    return checkpoint.step


def export_model(folder: Path, config: Config, checkpoint: Checkpoint, target: Path) -> Run:
    """Replace `target` once the new model is whole. The returned run holds that model."""
    logging.disable_progress_bar()
    staging = target.with_name(f".{target.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    plugins = Plugins(config, model_plugins(config))
    try:
        staging.mkdir(parents=True)
        run = trained_model(
            folder,
            config,
            checkpoint=checkpoint,
            purpose="export",
            plugins=plugins,
            place=_spilling_to(staging),
        )
        model: Any = plugins.chain(
            "export_model", "model", model=run.model, folder=staging, run=run
        )
        run.model = model = _pretrained_model_in(model)
        model.generation_config = stored_generation_config(folder)
        model.save_pretrained(staging, max_shard_size=_SHARD_SIZE)
        if run.tokenizer is not None:
            run.tokenizer.save_pretrained(staging)
        for path in staging.rglob("*.safetensors"):
            share_as_its_folder(path)
        if target.exists() and any(target.iterdir()):
            shutil.rmtree(target)
        staging.rename(target)
    except (OSError, SafetensorError) as error:
        raise RunFailed(
            f"Could not write {target}: {error}\nThe checkpoints are intact. Make room on the "
            "disk, and run the same command again."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return run


def _pretrained_model_in(model: torch.nn.Module) -> Any:
    """A plugin may have wrapped the model in a module of its own."""
    return next(module for module in model.modules() if hasattr(module, "save_pretrained"))


def _spilling_to(folder: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    """Keeps weights in memory up to half of what is free, and maps the rest from the disk."""
    room = psutil.virtual_memory().available // 2
    numbers = itertools.count()

    def place(value: torch.Tensor) -> torch.Tensor:
        nonlocal room
        room -= value.nbytes
        if room >= 0:
            return value
        path = folder / f"spill-{next(numbers)}"
        mapped = torch.from_file(str(path), shared=True, size=value.numel(), dtype=value.dtype)
        path.unlink()  # the mapping keeps it, and nothing is left behind
        return mapped.view(value.shape).copy_(value)

    return place
