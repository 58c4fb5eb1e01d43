"""Collects a rank's part of the training state."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from isotrain.distributed.deepspeed.state import EngineState
from isotrain.model.weights import initial_name
from isotrain.runtime.run import Run
from isotrain.runtime.trained_weights import STATE_PREFIX
from isotrain.support.errors import PluginError
from isotrain.training.checkpoint.optimizer_state import read_state
from isotrain.training.checkpoint.plugin_state import encode

_LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class Snapshot:
    file: str
    tensors: dict[str, torch.Tensor]
    changing: list[str]  # the tensors that are views, which the next optimizer step changes
    parameters: dict[str, Any]  # the manifest's entries, with this rank's piece of each
    optimizer: dict[str, Any]
    shared: dict[str, Any]  # the manifest's other keys; only rank 0's count


def file_of(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def state_key(name: str, key: str | None) -> str:
    """Where a parameter's weights (`key` None) or a part of its optimizer state are stored."""
    return name if key is None else f"{name}/{key}"


def take_snapshot(run: Run, state: EngineState) -> Snapshot:
    file = file_of(run.rank)
    tensors: dict[str, torch.Tensor] = {}
    parameters: dict[str, Any] = {}
    optimizer: dict[str, Any] = {}
    by_master = defaultdict(list)
    for shard in state.shards_to_save():
        by_master[shard.master].append(shard)
    states = {master: read_state(state.optimizer, master) for master in by_master}
    keys = sorted({key for moments, _ in states.values() for key in moments})
    counters = {key: value for _, own in states.values() for key, value in own.items()}
    for master, shards in by_master.items():
        # The manifest has one list of keys, and an optimizer may keep some for only some masters.
        own = states[master][0]
        moments = {key: own[key] if key in own else torch.zeros_like(master) for key in keys}
        optimizer = {"per_element": keys, "counters": counters}
        extra = {STATE_PREFIX + key: run.trained.state(key)[master] for key in run.trained.keys}
        flats = {None: master} | moments | extra  # weights, optimizer state, plugins' state
        for shard in shards:
            local, cut = shard.local, shard.local.cut
            is_whole = shard.stop - shard.start == math.prod(local.shape)
            views = {key: shard.view_in(flat) for key, flat in flats.items()}
            if state.by_parameter:
                quantised = state.optimizer.moments_of(shard)
                views |= quantised
                optimizer = {"per_element": sorted(quantised), "steps": state.optimizer.steps}
            for key, view in views.items():
                tensors[state_key(local.name, key)] = view.view(local.shape if is_whole else -1)
            piece = {"file": file, "start": shard.start, "stop": shard.stop}
            parameters[local.name] = {
                "shape": list(local.shape),
                "initial_name": initial_name(local.parameter),
                "pieces": [{**piece, "cut": [cut.dim, cut.start, cut.stop] if cut else None}],
            }
    changing = list(tensors)
    plugin_states = run.plugins.by_plugin("save_state", run=run)
    buffers, shared = run.engine.stored_buffers(), {}
    if run.rank == 0:
        shared = _shared_state(run, plugin_states, state.loss_scaler, tensors)
        shared["buffers"] = encode(buffers, "buffers", tensors)
    if state.by_parameter:
        shared["scales"] = encode(
            state.optimizer.gather_scales(run.trained.shapes), "scales", tensors
        )
    return Snapshot(file, tensors, changing, parameters, optimizer, shared)


def _shared_state(
    run: Run, plugin_states: dict[str, Any], scaler: Any, tensors: dict[str, torch.Tensor]
) -> dict[str, Any]:
    plugins = {}
    for name, value in plugin_states.items():
        try:
            plugins[name] = encode(value, f"plugins/{name}", tensors)
        except TypeError as error:
            raise PluginError(f"Plugin {name} failed in save_state: {error}") from error
    return {
        "plugins": plugins,
        **({"parameter_state": run.trained.keys} if run.trained.keys else {}),
        "reference": encode(run.objective.state_dict(), "reference", tensors),
        "loss_scaler": {
            key: getattr(scaler, key) for key in _LOSS_SCALER_FIELDS if hasattr(scaler, key)
        },
    }
