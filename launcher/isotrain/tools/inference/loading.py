"""Opens a run's model for use."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers.utils import logging

from isotrain.config.convert import flatten, meaning_differences
from isotrain.config.schema import Config
from isotrain.model.experts import use_fastest_product
from isotrain.model.rotary import rotate_by_example
from isotrain.runtime.run import Run
from isotrain.runtime.runs.folder import has_model, read_summary
from isotrain.support.errors import UserError
from isotrain.tools.inference.placement import load_to_fit
from isotrain.training.checkpoint.catalog import checkpoint_at, checkpoint_paths
from isotrain.training.stored_model import saved_config, stored_run, trained_model


def open_run(folder: Path, config: Config, step: int | None) -> Run:
    """Load the checkpoint of that step, or by default the one that `model/` was made from.

    A run without checkpoints is loaded from `model/` itself.
    """
    logging.disable_progress_bar()
    checkpoint = None if step is None else checkpoint_at(folder, step)
    try:
        if step is None and has_model(folder) and not checkpoint_paths(folder):
            run = load_to_fit(folder, config, lambda place: _exported(folder, config, bool(place)))
        else:
            load = partial(trained_model, folder, config, checkpoint=checkpoint)
            run = load_to_fit(folder, config, lambda place: load(place=place))
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The model of {folder} does not fit on the GPUs. A lower cluster.memory_gb keeps more "
            "of it on the host. Quantised layers need one GPU, so turn their plugin off first."
        ) from error
    if fault := use_fastest_product(run.model, run.device, run.dtype):
        run.note(fault)
    return run


def _exported(folder: Path, config: Config, on_host: bool) -> Run:
    changed = meaning_differences(saved_config(folder, flatten(config)), config)
    path = folder / "model"
    if keys := [key for key in changed if key.startswith(("plugins.", "model.name"))]:
        raise UserError(f"{keys[0]} needs a checkpoint, and {folder} has only model/. Remove it.")
    if not (path / "config.json").is_file():
        raise UserError(
            f"{folder} has no checkpoints, and {path} is an adapter. Load it with PEFT."
        )
    run = stored_run(folder, config, "use", on_host)
    run.step = read_summary(folder)["model_step"]
    run.note(f"{folder} has no checkpoints, so this uses {path}.")
    try:
        model = run.description.auto_class.from_pretrained(
            path,
            dtype=run.dtype,
            attn_implementation=run.config.model.attention,
            trust_remote_code=config.model.trust_remote_code,
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be loaded: {error}. Restore it from a copy.") from error
    rotate_by_example(model)
    run.model = model.to(run.device)
    return run
