"""Low-rank adapters through PEFT, over a float, int8 or 4-bit base."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import UserError, hookimpl, option

if TYPE_CHECKING:
    from torch import nn

    from isotrain import Config, Run

ORDER = 40  # before the plugins that quantise the layers under the adapters
STATE_VERSION = 1
TRAINS_FEW_PARAMETERS = True
ADDS_DROPOUT = attrgetter("dropout")


@dataclass(frozen=True)
class Options:
    rank: int = option(16, "The adapters' rank.", minimum=1)
    alpha: float | None = option(
        None, "An adapter's output is scaled by alpha / rank. Default: twice the rank.", above=0
    )
    targets: list[str] = option(
        ["*"], "Patterns for the ends of the names of layers to adapt. Never the output layer."
    )
    dropout: float = option(0.0, "Dropout on the adapters' inputs.", minimum=0, below=1)


@hookimpl
def check_model(model: nn.Module, config: Config) -> list[str]:
    from isotrain_plugins.lora.adapters import mistakes

    return mistakes(model, config.plugins.lora)


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain_plugins.lora import adapters, new_tokens

    parameters = sum(parameter.numel() for parameter in model.parameters())
    layers = adapters.inject(model, run.config.plugins.lora)
    if run.purpose != "plan":
        adapters.initialise(layers, run.config.train.seed)
    new_tokens.attach(model, run.new_token_ids)
    run.state("lora").update(
        layers=len(layers),
        new_tokens=len(run.new_token_ids),
        trained_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        base_parameters=parameters,
    )


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    options = run.config.plugins.lora
    return {"version": STATE_VERSION, "rank": options.rank, "targets": list(options.targets)}


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    """`eval` and `generate` take overrides, and the stored adapters have one shape."""
    if state["version"] > STATE_VERSION:
        raise UserError("This run's LoRA state is from a newer Isotrain. Upgrade Isotrain.")
    for key, value in save_state(run).items():
        if key != "version" and state[key] != value:
            raise UserError(
                f"This run's adapters were trained with plugins.lora.{key}={state[key]}, and "
                f"cannot be loaded with {value}. Remove the override."
            )


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return dict(run.state("lora"))


@hookimpl
def export_model(model: nn.Module, folder: Path, run: Run) -> nn.Module:
    from isotrain_plugins.lora.export import save_and_merge

    return save_and_merge(model, folder / "adapter", run)
