"""Opens a run's model, or any other, for use."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers.utils import logging

from isotrain.config.convert import flatten, meaning_differences
from isotrain.config.schema import Config
from isotrain.model.description import ModelDescription, describe
from isotrain.model.experts import use_fastest_product
from isotrain.model.rotary import rotate_by_example
from isotrain.model.survey import surveyed
from isotrain.model.weights import InitialWeights
from isotrain.preflight.host import device_type, with_precision
from isotrain.runtime.run import Run
from isotrain.runtime.runs.folder import NO_RUN, has_model, read_summary
from isotrain.runtime.runs.migration import migrated
from isotrain.support.errors import UserError
from isotrain.tools.inference import placement
from isotrain.training.checkpoint.catalog import checkpoint_at, checkpoint_paths
from isotrain.training.stored_model import saved_config, stored_run, trained_model, untrained_model


def settled_for_use(folder: Path, config: Config) -> Config:
    """A run's config has what its start settled. For any other model that is done here."""
    if folder != NO_RUN:
        return migrated(folder, config)
    config = with_precision(surveyed(config), device_type())
    description = describe(config.model, config.task, with_tokenizer=False)
    untie = InitialWeights(description, config.train.seed).untied_in_files()
    return replace(config, model=replace(config.model, untie=config.model.untie or untie or None))


def open_model(
    folder: Path, config: Config, step: int | None, description: ModelDescription
) -> Run:
    """Load the checkpoint of that step, or by default the one that `model/` was made from.

    A run without checkpoints is loaded from `model/` itself. Step 0 is the untrained model.
    """
    logging.disable_progress_bar()
    if folder == NO_RUN and step:
        raise UserError(f"--step is for a run, and {config.model.name} is a model. Remove it.")
    checkpoint = checkpoint_at(folder, step) if step else None
    load_to_fit = partial(placement.load_to_fit, folder, config, description)
    try:
        if folder == NO_RUN or step == 0:
            run = load_to_fit(partial(untrained_model, folder, config, None, description))
            run.purpose = "use"
            if folder == NO_RUN:
                for note in run.weights.check():
                    run.note(note)
                run.weights.check_complete()
        elif step is None and has_model(folder) and not checkpoint_paths(folder):
            run = load_to_fit(lambda place: _exported(folder, config, bool(place)))
        else:
            load = partial(
                trained_model, folder, config, checkpoint=checkpoint, description=description
            )
            run = load_to_fit(lambda place: load(place=place))
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The model does not fit on the GPUs. A lower cluster.memory_gb keeps more "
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
