"""Runs Llama-like layers on the CPU in a few fused kernels, and keeps half their activations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from isotrain import CannotBuild, hookimpl
from isotrain_plugins.fused_layers.applicability import reason_to_stand_down

if TYPE_CHECKING:
    from torch import nn

    from isotrain import Config, ModelFacts, Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 140  # after the plugins that replace modules, and inside a recomputed layer


@hookimpl
def stand_down(config: Config, facts: ModelFacts) -> str | None:
    if reason := reason_to_stand_down(config, facts):
        return reason
    from isotrain_plugins.fused_layers.kernels import library

    try:
        library()
    except CannotBuild as error:
        return str(error)
    return None


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain import transformer_layers
    from isotrain_plugins.fused_layers.kernels import Kernels, library
    from isotrain_plugins.fused_layers.layer import Fuser

    try:
        fuser = run.state("fused_layers")["fuser"] = Fuser(Kernels(library()), run.note)
    except CannotBuild as error:  # host 0 could, and it chose the plugins
        run.note(f"plugins.fused_layers leaves rank {run.rank} to the model's own code: {error}.")
        return
    for layer in transformer_layers(model):
        fuser.fuse(layer)


@hookimpl
def report(run: Run) -> dict[str, Any] | None:
    from isotrain_plugins.fused_layers.meter import kept_bytes_per_token
    from isotrain_plugins.fused_layers.parts import Unfusable

    if (fuser := run.state("fused_layers").get("fuser")) is None:
        return None
    passes = {"fused_passes": fuser.fused_passes, "stock_passes": dict(fuser.stock_passes)}
    if (layer := fuser.latest) is None:
        return passes
    try:
        kept = kept_bytes_per_token(layer, fuser.forward)
    except Unfusable:
        return passes
    return passes | {
        "activation_bytes_per_token": kept,
        "baseline": {
            "what": "a pass through the same layer, in the model's own code",
            "activation_bytes_per_token": kept_bytes_per_token(layer, type(layer).forward),
        },
    }
