"""Builds a run's model: the skeleton, the plugins' transforms, and then the weights."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import nn

from isotrain.model.config_overrides import is_random
from isotrain.model.dropout.applying import kernel_fault
from isotrain.model.dropout.keyed import KeyedDropout, has_dropout
from isotrain.model.parameter_shard import Cut, LocalParameter
from isotrain.model.skeleton import build_skeleton, drop_weak_references, transformer_layers
from isotrain.model.spilling import Spill
from isotrain.model.towers import in_tower
from isotrain.runtime.run import Run
from isotrain.support.randomness import seed_of


def transformed_skeleton(run: Run, skeleton: Any = None, skip: Container[str] = ()) -> nn.Module:
    """The whole model as the plugins leave it, still without its own weights.

    `skeleton` is an untransformed model to change in place. `skip` names plugins to leave out.
    """
    model = build_skeleton(run.description, run.dtype) if skeleton is None else skeleton
    run.weights.adopt(model)
    run.own_buffers = frozenset(name for name, _ in model.named_buffers()) & set(model.state_dict())
    if run.own_buffers and run.purpose == "train":
        run.weights.load_buffers(model)
    if run.purpose != "plan":
        torch.manual_seed(seed_of("transform", run.config.train.seed))
    run.model = run.plugins.chain("transform_model", "model", skip, model=model, run=run)
    for parameter in run.model.parameters():
        if parameter.is_floating_point() and parameter.dtype != run.dtype:
            parameter.data = parameter.data.to(run.dtype)
    drop_weak_references(run.model)
    return run.model


def keyed_dropout(run: Run) -> KeyedDropout | None:
    """The keyed dropout for `run.model`, which must be transformed and not yet split."""
    settings = run.description.config.get_text_config().to_dict().items()
    has_task_head = not run.task.generates
    configured = any(is_random(key, value, has_task_head) for key, value in settings)
    if not (configured or has_dropout(run.model)):
        return None
    if run.device.type == "cuda" and (fault := kernel_fault(run.device)):
        run.note_once(f"Dropout does without its fused kernel, which fails on this device: {fault}")
    return KeyedDropout(run.model, transformer_layers(run.model), in_tower, run.note_once)


def load_weights(
    run: Run,
    local_parameters: Iterable[LocalParameter],
    instead: Callable[[LocalParameter], torch.Tensor | None] = lambda local: None,
    sharder: Any = None,
    spill: Spill | None = None,
) -> None:
    """Fill these parameters one at a time, sharding or spilling each before the next is read.

    Each gets its initial value, unless `instead` returns another value. Under tensor parallelism
    a rank reads only its slice, if the weight files allow that.
    """
    for local in local_parameters:
        run.phase(f"loading {local.name}")
        if (value := instead(local)) is None:
            rows = sharder.rows_kept(local.shape) if sharder and not local.cut else None
            value = _initial_part(run, local, rows)
        local.fill(spill(value.to(local.parameter.dtype)) if spill else value, run.device)
        if sharder:
            sharder(local.parameter)
    _move_buffers(run.model, run.device)


def _initial_part(run: Run, local: LocalParameter, rows: Cut | None) -> torch.Tensor:
    """This rank's part of the initial value. If ZeRO-3 keeps only `rows`, the rest may be zero."""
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
