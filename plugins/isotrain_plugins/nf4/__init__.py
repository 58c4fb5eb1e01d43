"""Frozen linear layers in bitsandbytes' 4-bit NormalFloat, as a base for LoRA (QLoRA)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import UserError, hookimpl, option, plugins_with

if TYPE_CHECKING:
    import torch
    from torch import nn

    from isotrain import Check, Config, Run

ORDER = 60  # after the adapters, whose base layers it replaces
REPLACES_LINEAR_LAYERS = True
SHRINKS_WEIGHTS = True


@dataclass(frozen=True)
class Options:
    skip: list[str] = option([], "Patterns for the ends of the names of layers to leave in float.")


@hookimpl
def check_config(config: Config) -> list[str]:
    return [
        f"plugins.nf4 and plugins.{name} replace the same layers. Turn one of them off."
        for name in plugins_with("REPLACES_LINEAR_LAYERS", config)
        if name != "nf4"
    ]


@hookimpl
def check_model(model: nn.Module, config: Config) -> list[str]:
    from isotrain_plugins.nf4.convert import mistakes, split_mistakes

    found = mistakes(model, config.plugins.nf4.skip)
    if config.parallel.expert > 1:
        found += split_mistakes(model, config.plugins.nf4.skip)
    return found


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain_plugins.nf4.convert import convert, mistakes

    if run.purpose == "export":
        return
    if found := mistakes(model, run.config.plugins.nf4.skip):
        raise UserError(*found)
    run.state("nf4").update(convert(model, run))
    adapted = plugins_with("TRAINS_FEW_PARAMETERS", run.config)
    if run.purpose == "train" and run.rank == 0 and not adapted:
        run.note(
            "nf4: the converted layers are frozen, so only the rest of the model trains. To adapt "
            "them, add plugins.lora.enabled=true."
        )


@hookimpl
def weights_loaded(model: nn.Module, run: Run) -> None:
    from isotrain_plugins.nf4.experts import Nf4Experts
    from isotrain_plugins.nf4.layers import Nf4Linear

    for name, layer in model.named_modules():
        if isinstance(layer, Nf4Linear | Nf4Experts):
            run.phase(f"quantising {name}")
            layer.load()


@hookimpl
def check_device(device: torch.device) -> list[Check]:
    from isotrain_plugins.nf4.layers import check_product

    return [check_product(device)]


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return dict(run.state("nf4"))
