"""Rebuilds a stored run's model in one process, trained or as it began."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from isotrain.config.convert import load_saved
from isotrain.config.schema import Config
from isotrain.data.rows import PreparedData
from isotrain.model.attention.dispatch import without_flash
from isotrain.model.description import ModelDescription
from isotrain.model.parameter_shard import LocalParameter, whole_parameters
from isotrain.model.spilling import Spill
from isotrain.runtime.build import load_weights, transformed_skeleton
from isotrain.runtime.plugin_manager import Plugins, serves_model
from isotrain.runtime.run import Purpose, Run, to_stderr
from isotrain.runtime.runs.migration import first_model_digest, migrated
from isotrain.runtime.runs.stored_description import check_base, stored_description
from isotrain.runtime.trained_weights import StoredWeights
from isotrain.support.devices import configure_device
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.catalog import Checkpoint, checkpoint_paths, result_checkpoint
from isotrain.training.checkpoint.reader import CheckpointReader, load_buffers, load_plugin_states


def saved_config(folder: Path, given: dict[str, Any] | None = None) -> Config:
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} is not a run folder: it has no config.yaml.")
    return migrated(folder, load_saved(folder / "config.yaml", given))


def stored_run(
    folder: Path,
    config: Config,
    purpose: Purpose,
    on_host: bool = False,
    description: ModelDescription | None = None,
) -> Run:
    """A run folder, as this one process sees it, without plugins or a model yet.

    A `description` that is at hand saves loading the tokenizer again.
    """
    use_gpu = purpose != "export" and torch.cuda.is_available()
    config = config if use_gpu else without_flash(config)
    device = configure_device(torch.device("cuda" if use_gpu and not on_host else "cpu"))
    if description and description.options.attention != config.model.attention:
        description = None
    return Run(
        config, folder, lambda: description or stored_description(folder, config), device, purpose
    )


def untrained_model(
    folder: Path,
    config: Config,
    data: PreparedData | None,
    description: ModelDescription,
    place: Spill | None,
) -> Run:
    """The run's model as it was before the first step, in this one process."""
    run = stored_run(folder, config, "train", bool(place), description)
    run.data, run.plugins = data, Plugins(config, model_plugins(config))
    if checkpoint_paths(folder):
        checkpoint = result_checkpoint(folder, lambda text: None)
        _load_state(run, checkpoint, CheckpointReader(checkpoint))
    load_weights(run, whole_parameters(transformed_skeleton(run)), spill=place)
    run.hook.weights_loaded(model=run.model, run=run)
    run.model.eval()
    return run


def _load_state(run: Run, checkpoint: Checkpoint, reader: CheckpointReader) -> None:
    """Give the plugins their state back, and check the base model's identity when it is read."""
    identity = checkpoint.manifest["identity"]["model"]

    def is_unchanged() -> bool:
        return first_model_digest(run.description) == identity

    run.weights.check_source = lambda: check_base(run.dir, run.description, is_unchanged)
    load_plugin_states(run, reader.plugin_states())


def trained_model(
    folder: Path,
    config: Config | None = None,
    *,
    checkpoint: Checkpoint | None = None,
    reader: CheckpointReader | None = None,
    purpose: Purpose = "use",
    plugins: Plugins | None = None,
    place: Spill | None = None,
    note: Callable[[str], None] = to_stderr,
    description: ModelDescription | None = None,
) -> Run:
    """A run's result in this one process, in evaluation mode, as `.model` of the returned run.

    `reader` may stand in for the checkpoint's. With `place`, the model stays on the host.
    """
    config = config or saved_config(folder)
    checkpoint = checkpoint or result_checkpoint(folder, to_stderr)
    reader = reader or CheckpointReader(checkpoint)
    run = stored_run(folder, config, purpose, bool(place), description)
    run.step, run.note, run.trained = checkpoint.step, note, StoredWeights(reader)
    run.plugins = plugins or Plugins(config, model_plugins(config))
    run.weights.trained = reader.trained
    _load_state(run, checkpoint, reader)

    def trained_value(local: LocalParameter) -> torch.Tensor | None:
        return reader.whole(local.name) if local.name in reader.parameters else None

    model = transformed_skeleton(run)
    load_weights(run, whole_parameters(model), trained_value, spill=place)
    load_buffers(model, reader.buffers())
    run.hook.weights_loaded(model=model, run=run)
    model.eval()
    return run


def model_plugins(config: Config) -> list[str]:
    """The enabled plugins that a trained model uses. The others matter only in training."""
    return [name for name in Plugins(config).names if serves_model(config.plugins[name])]
