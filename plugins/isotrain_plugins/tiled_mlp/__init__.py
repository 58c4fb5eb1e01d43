"""Computes each MLP a slice of tokens at a time, so that long rows never hold its wide tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import hookimpl, option

if TYPE_CHECKING:
    from torch import nn

    from isotrain import Config, ModelFacts, Run

API_VERSION = 1
LAYOUT_ONLY = True
ORDER = 140  # after the plugins that fuse an MLP, and inside a recomputed layer

_TRIAL_TOKENS = 16  # The check's batch then takes three tiles.


@dataclass(frozen=True)
class Options:
    tokens: int = option(8192, "Most tokens in a tile.", minimum=1)


@hookimpl
def stand_down(config: Config, facts: ModelFacts, probe: nn.Module | None) -> str | None:
    if config.train.exact:
        return "train.exact needs each weight's gradient from one product"
    if config.parallel.sequence:
        return "parallel.sequence deals an MLP's output out by position"
    if config.train.compile:
        return "train.compile would compile anew for each number of tiles"
    if probe is None:
        return None if facts.planning else "no small copy of the model could be built to try it on"
    import torch

    from isotrain import check_model_change
    from isotrain_plugins.tiled_mlp.tiling import tile_mlps

    check = check_model_change(
        "tiles", probe, lambda model: tile_mlps(model, _TRIAL_TOKENS), torch.device("cpu")
    )
    return None if check.ok else f"this model's MLPs cannot be taken in tiles: {check.detail}"


@hookimpl
def check_model(model: nn.Module) -> list[str]:
    from isotrain_plugins.tiled_mlp.tiling import dense_mlps

    if dense_mlps(model):
        return []
    return [
        f"plugins.tiled_mlp finds no MLP that is a module of its own in {type(model).__name__}, "
        "and it does not tile a mixture's experts. Set plugins.tiled_mlp.enabled=false."
    ]


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain_plugins.tiled_mlp.tiling import tile_mlps

    run.state("tiled_mlp")["mlps"] = tile_mlps(model, run.config.plugins.tiled_mlp.tokens)


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return dict(run.state("tiled_mlp"))
