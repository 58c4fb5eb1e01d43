"""Low-rank adapters through PEFT, over a float, int8 or 4-bit base."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import UserError, hookimpl, option, plugins_with
from isotrain_plugins.lora import stored_adapter

if TYPE_CHECKING:
    from torch import nn

    from isotrain import Config, Run

ORDER = 40  # before the plugins that quantise the layers under the adapters
STATE_VERSION = 1
TRAINS_FEW_PARAMETERS = HAS_ADAPTER = True
ADDS_DROPOUT = attrgetter("dropout")


def _only_adapters_change(options: Options) -> bool:
    return not (options.also_train or options.dora)


RESTORES_INITIAL_MODEL = _only_adapters_change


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
    also_train: list[str] = option([], "Patterns of modules that train whole, such as `lm_head`.")
    expert_rank: int | None = option(
        None,
        "For each of a mixture's experts. Default: the rank over those a token uses.",
        minimum=1,
    )
    expert_alpha: float | None = option(None, "For those experts. Default: `alpha`.", above=0)
    dora: bool = option(False, "Also learn the length of each row of a weight (DoRA).")
    rslora: bool = option(False, "Scale by alpha over the square root of the rank.")
    adapter: str | None = option(
        None,
        "A PEFT adapter's folder, to go on from in its own shape.",
        content=(stored_adapter.SETTINGS, stored_adapter.WEIGHTS),
    )


@hookimpl
def complete_config(config: Config) -> dict[str, Any]:
    return stored_adapter.settings_from(config)


@hookimpl
def check_config(config: Config) -> list[str]:
    options = config.plugins.lora
    if "reference" in config.task.frozen_models and (options.adapter or config.model.add_tokens):
        key = "plugins.lora.adapter" if options.adapter else "model.add_tokens"
        return [
            f"task={config.task.name} compares with the model before training, which with {key} is "
            "not the model without its adapters. Start from a merged model that already has that."
        ]
    if not options.dora:
        return []
    causes = [f"plugins.{name}" for name in plugins_with("REPLACES_LINEAR_LAYERS", config)]
    if config.parallel.tensor > 1:
        causes.append("parallel.tensor")
    return [
        f"plugins.lora.dora=true needs each weight whole and in float, which {cause} does not "
        "leave it. Remove one of them."
        for cause in causes
    ]


@hookimpl
def check_model(model: nn.Module, config: Config) -> list[str]:
    from isotrain_plugins.lora import adapters, loading

    options = config.plugins.lora
    if options.dropout and config.parallel.expert > 1 and adapters.chosen_experts(model, options):
        return [
            "parallel.expert cannot key dropout in the experts' adapters, whose tokens come from "
            "other ranks. Set plugins.lora.dropout=0, or leave them out of plugins.lora.targets."
        ]
    if (found := adapters.mistakes(model, options)) or not options.adapter:
        return found
    adapted = copy.deepcopy(model)
    adapters.inject(adapted, options)
    # This raises a UserError if the stored adapter does not fit the model.
    loading.stored_values(adapted, Path(options.adapter).expanduser())
    return []


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain import expert_projections
    from isotrain_plugins.lora import adapters, experts, fused, loading, new_tokens

    parameters = sum(parameter.numel() for parameter in model.parameters())
    layers = adapters.inject(model, run.config.plugins.lora)
    if run.purpose != "export":
        for layer in layers.values():
            fused.fuse(layer)
    stacked, adapted = len(expert_projections(model)), len(experts.expert_adapters(model))
    if adapted < stacked and run.purpose == "train" and run.rank == 0:
        run.note(
            f"lora: {stacked - adapted} of the experts' {stacked} stacked weights get no adapter."
        )
    new_tokens.attach(model, run.new_token_ids)
    if run.purpose != "plan":
        adapters.initialise(model, run)
    if run.purpose == "train" and run.config.plugins.lora.adapter:
        loading.load_adapter(model, run)
    run.state("lora").update(
        layers=len(layers) + adapted,
        new_tokens=len(run.new_token_ids),
        trained_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        base_parameters=parameters,
    )


@hookimpl
def initial_model(run: Run) -> AbstractContextManager[None]:
    from isotrain_plugins.lora.switching import adapters_off

    return adapters_off(run.model)


@hookimpl
def wrap_sampling(run: Run) -> AbstractContextManager[None] | None:
    from isotrain import free_bytes
    from isotrain_plugins.lora.switching import adapters_merged

    # Merging changes the rounding, and whether it happens depends on the layout.
    is_split = run.config.parallel.zero == 3 or run.config.parallel.tensor > 1
    if run.config.train.exact or is_split:
        return None
    return adapters_merged(run.model, room=free_bytes(run.device, run.grid.devices) // 2)


@hookimpl
def save_state(run: Run) -> dict[str, Any]:
    options = run.config.plugins.lora
    shape = {"rank": options.rank, "targets": list(options.targets)}
    shape |= {"dora": options.dora, "also_train": list(options.also_train)}
    shape["expert_rank"] = options.expert_rank
    return {"version": STATE_VERSION, **shape}


@hookimpl
def load_state(state: dict[str, Any], run: Run) -> None:
    """`eval` and `generate` take overrides, which must not change the stored adapters' shape."""
    if state["version"] > STATE_VERSION:
        raise UserError("This run's LoRA state is from a newer Isotrain. Upgrade Isotrain.")
    for key, value in save_state(run).items():
        # A key that the checkpoint lacks had its default.
        if key != "version" and (trained := state.get(key, getattr(Options(), key))) != value:
            raise UserError(
                f"This run's adapters were trained with plugins.lora.{key}={trained}, and "
                f"cannot be loaded with {value}. Remove the override."
            )


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return dict(run.state("lora"))


@hookimpl
def export_model(model: nn.Module, folder: Path, run: Run) -> nn.Module:
    from isotrain_plugins.lora.export import save_and_merge

    alone = run.config.run.export == "adapter"
    return save_and_merge(model, folder if alone else folder / "adapter", run)
