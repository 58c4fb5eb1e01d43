"""Builds the model that a run uses: the skeleton, the plugins' transforms, then the weights."""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from isotrain.attention.routing import is_flash
from isotrain.checkpoint.catalog import Checkpoint, checkpoint_paths, result_checkpoint
from isotrain.checkpoint.reader import CheckpointReader, load_buffers, load_plugin_states
from isotrain.config.convert import load_saved
from isotrain.config.options import Mark
from isotrain.config.schema import Config
from isotrain.context.manager import Plugins
from isotrain.context.run import Purpose, Run, to_stderr
from isotrain.context.trained import StoredWeights
from isotrain.data.rows import PreparedData
from isotrain.devices import ready
from isotrain.dropout.applying import kernel_fault
from isotrain.dropout.keyed import KeyedDropout
from isotrain.errors import UserError
from isotrain.models.local import Cut, LocalParameter, whole_parameters
from isotrain.models.overrides import is_random
from isotrain.models.skeleton import build_skeleton, drop_weak_references, transformer_layers
from isotrain.models.towers import in_tower
from isotrain.parallel.dropout import draws_at_random
from isotrain.randomness import seed_of
from isotrain.runs.description import check_base, stored_description
from isotrain.runs.migration import first_model_digest, migrated

Place = Callable[[torch.Tensor], torch.Tensor]  # moves a weight to other storage on the host


def transformed_skeleton(run: Run) -> nn.Module:
    """The whole model as the plugins leave it, still without its own weights."""
    model = build_skeleton(run.description, run.dtype)
    run.weights.adopt(model)
    run.own_buffers = frozenset(name for name, _ in model.named_buffers()) & set(model.state_dict())
    if run.own_buffers and run.purpose == "train":
        run.weights.load_buffers(model)
    torch.manual_seed(seed_of("transform", run.config.train.seed))
    run.model = run.plugins.chain("transform_model", "model", model=model, run=run)
    for parameter in run.model.parameters():
        if parameter.is_floating_point() and parameter.dtype != run.dtype:
            parameter.data = parameter.data.to(run.dtype)
    drop_weak_references(run.model)
    return run.model


def keyed_dropout(run: Run) -> KeyedDropout | None:
    """For the whole, transformed model."""
    settings = run.description.config.get_text_config().to_dict().items()
    heads = not run.task.generates
    configured = any(is_random(key, value, heads) for key, value in settings)
    if not (configured or draws_at_random(run.model)):
        return None
    note = run.note if run.rank == 0 else lambda text: None
    if run.device.type == "cuda" and (fault := kernel_fault(run.device)):
        note(f"Dropout does without its fused kernel, which fails on this device: {fault}")
    return KeyedDropout(run.model, transformer_layers(run.model), in_tower, note)


def load_initial_weights(
    run: Run,
    local_parameters: Iterable[LocalParameter],
    shard: Any = None,
    overwritten: Container[str] = (),
) -> None:
    """Fill these parameters one at a time, sharding each before the next is read.

    A tensor rank reads only its slice where the files allow. Those that a checkpoint is about to
    overwrite are not read.
    """
    for local in local_parameters:
        run.phase(f"loading {local.name}")
        parameter = local.parameter
        if local.name in overwritten:
            value = torch.zeros_like(parameter, device=run.device)
        else:
            rows = shard.rows_kept(local.shape) if shard and not local.cut else None
            value = _initial_part(run, local, rows)
        local.fill(value, run.device)
        if shard:
            shard(parameter)
    _move_buffers(run.model, run.device)


def _initial_part(run: Run, local: LocalParameter, rows: Cut | None) -> torch.Tensor:
    """Where only some `rows` will be kept, the others may be left zero."""
    stored = run.weights.stored_part(local.parameter, local.cut or rows)
    if stored is None:
        whole = run.weights.value_in(run.model, local.name, local.parameter)
        return local.part_of(whole) if whole.shape == local.shape else whole
    if rows is None:
        return stored
    value = torch.zeros_like(local.parameter, device=run.device)
    rows.of(value).copy_(stored)
    return value


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[name] = buffer.to(device)


def saved_config(folder: Path, given: dict[str, Any] | None = None) -> Config:
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} is not a run folder: it has no config.yaml.")
    return migrated(folder, load_saved(folder / "config.yaml", given))


def stored_run(folder: Path, config: Config, purpose: Purpose, on_host: bool = False) -> Run:
    """A run folder, as this one process sees it, without plugins or a model yet."""
    use_gpu = purpose != "export" and torch.cuda.is_available()
    if is_flash(config.model.attention) and not use_gpu:
        config = replace(config, model=replace(config.model, attention=None))
    device = ready(torch.device("cuda" if use_gpu and not on_host else "cpu"))
    return Run(config, folder, lambda: stored_description(folder, config), device, purpose)


def untrained_model(folder: Path, config: Config, data: PreparedData, place: Place | None) -> Run:
    """The run's model as it was before the first step, in this one process."""
    run = stored_run(folder, config, "train", on_host=bool(place))
    run.data, run.plugins = data, Plugins(config, model_plugins(config))
    if checkpoint_paths(folder):
        checkpoint = result_checkpoint(folder, lambda text: None)
        _take_up(run, checkpoint, CheckpointReader(checkpoint))
    for local in whole_parameters(transformed_skeleton(run)):
        _fill(run, local, _initial_part(run, local, None), place)
    _move_buffers(run.model, run.device)
    run.hook.weights_loaded(model=run.model, run=run)
    run.model.eval()
    return run


def _fill(run: Run, local: LocalParameter, value: torch.Tensor, place: Place | None) -> None:
    value = value.to(local.parameter.dtype)
    local.fill(place(value) if place else value, run.device)


def _take_up(run: Run, checkpoint: Checkpoint, reader: CheckpointReader) -> None:
    """The plugins get their state back, and the base model must be the one that was trained."""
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
    place: Place | None = None,
    note: Callable[[str], None] = to_stderr,
) -> Run:
    """A run's result in this one process, in evaluation mode, as `.model` of the returned run.

    `reader` may stand in for the checkpoint's. With `place`, the model stays on the host.
    """
    config = config or saved_config(folder)
    checkpoint = checkpoint or result_checkpoint(folder, to_stderr)
    reader = reader or CheckpointReader(checkpoint)
    run = stored_run(folder, config, purpose, on_host=bool(place))
    run.step, run.note, run.trained = checkpoint.step, note, StoredWeights(reader)
    run.plugins = plugins or Plugins(config, model_plugins(config))
    run.weights.trained = reader.trained
    _take_up(run, checkpoint, reader)
    model = transformed_skeleton(run)
    for local in whole_parameters(model):
        if local.name in reader.parameters:
            value = reader.whole(local.name)
        else:
            value = _initial_part(run, local, None)
        _fill(run, local, value, place)
    load_buffers(model, reader.buffers())
    _move_buffers(model, run.device)
    run.hook.weights_loaded(model=model, run=run)
    model.eval()
    return run


def model_plugins(config: Config) -> list[str]:
    """The enabled plugins that are part of the meaning; the rest serve training alone."""
    enabled = Plugins(config)
    return [name for name in enabled.names if enabled.mark(name) is Mark.MEANING]
