"""Runs Llama-like layers on the CPU in a few fused kernels, and keeps fewer activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from isotrain import CannotBuild, UserError, hookimpl, option
from isotrain_plugins.fused_layers.applicability import reason_to_stand_down

if TYPE_CHECKING:
    import torch
    from torch import nn

    from isotrain import Check, Config, MatrixProduct, ModelFacts, Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 140  # after the plugins that replace modules, and inside a recomputed layer


@dataclass(frozen=True)
class Options:
    matmul: Literal["auto", "own", "torch"] = option(
        "auto", "Whose matrix product to use. auto is the plugin's own on AMD processors."
    )


@hookimpl
def stand_down(config: Config, facts: ModelFacts, probe: nn.Module | None) -> str | None:
    if reason := reason_to_stand_down(config, facts):
        return reason
    from isotrain_plugins.fused_layers.kernels import library

    try:
        library()
    except CannotBuild as error:
        return str(error)
    if probe is None:
        return None
    from isotrain_plugins.fused_layers.checks import check_small_copy

    check = check_small_copy(probe, config.plugins.fused_layers.matmul)
    return None if check.ok else f"it fails on a small copy of the model: {check.detail}"


@hookimpl
def check_device(device: torch.device) -> list[Check]:
    from isotrain_plugins.fused_layers.checks import check_layer

    return [check_layer()] if device.type == "cpu" else []


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain import transformer_layers
    from isotrain_plugins.fused_layers.embedding import share_gradient
    from isotrain_plugins.fused_layers.kernels import Kernels, library, uses_own_matmul
    from isotrain_plugins.fused_layers.layer import Fuser

    own_matmul = uses_own_matmul(run.config.plugins.fused_layers.matmul)
    try:
        # A plan can count the FLOPs of torch's matmul only.
        kernels = Kernels(library(), own_matmul and run.purpose != "plan")
    except CannotBuild as error:  # `stand_down` tried the build only on host 0.
        if run.config.train.exact:
            raise UserError(
                f"train.exact=true needs the same kernels on every rank, and on rank {run.rank} "
                f"{error}. Mend that, or set plugins.fused_layers.enabled=false."
            ) from error
        run.note(f"plugins.fused_layers leaves rank {run.rank} to the model's own code: {error}.")
        return
    fuser = Fuser(kernels, run.note)
    run.state("fused_layers").update(product=kernels.multiply if own_matmul else None, fuser=fuser)
    for layer in transformer_layers(model):
        fuser.fuse(layer)
        if run.config.parallel.zero == 3:  # DeepSpeed then gathers the layer's weights at once.
            vars(layer)["_z3_leaf"] = True
    if run.config.parallel.pipeline == 1 and not run.config.train.exact:
        share_gradient(model)


@hookimpl
def matrix_product(run: Run) -> MatrixProduct | None:
    return run.state("fused_layers").get("product")


@hookimpl
def report(run: Run) -> dict[str, Any] | None:
    from isotrain_plugins.fused_layers.meter import kept_bytes_per_token
    from isotrain_plugins.fused_layers.parts import Unfusable

    if (fuser := run.state("fused_layers").get("fuser")) is None:
        return None
    passes = {
        "matmul": "own" if matrix_product(run) else "torch",
        "fused_passes": fuser.fused_passes,
        "stock_passes": dict(fuser.stock_passes),
    }
    # Outside a pass, ZeRO-3 leaves a layer without its weights.
    if (layer := fuser.latest) is None or run.config.parallel.zero == 3:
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
