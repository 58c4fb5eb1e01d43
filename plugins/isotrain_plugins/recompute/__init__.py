"""Drops activations in the forward pass, and computes them again in the backward pass."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from isotrain import hookimpl, option

if TYPE_CHECKING:
    from torch import nn

    from isotrain import Config, RankCost, Run

API_VERSION = 1
LAYOUT_ONLY = True
ORDER = 150  # after the plugins that replace modules

_NOTHING_SAVED = 0.98  # of the baseline's bytes


@dataclass(frozen=True)
class Options:
    scope: Literal["attention", "layer"] = option(
        "layer", "Recompute whole transformer layers, or only core attention."
    )
    every: int = option(1, "Recompute every n-th layer, starting with the first.", minimum=1)
    share: float | Literal["auto"] = option(
        1.0,
        "Recompute this share of the layers, evenly spread. `auto`: as few as memory allows.",
        above=0,
        maximum=1,
    )
    offload: bool = option(False, "Keep each recomputed layer's input in the host's memory.")


def chosen_layers(count: int, every: int, share: float | Literal["auto"]) -> list[int]:
    """The indices of the recomputed layers, spread evenly so that each pipeline stage has some."""
    if every > 1:
        return list(range(0, count, every))
    if share == "auto":  # `memory_choices` has not replaced it with a number yet
        return list(range(count))
    if share <= 0:
        return []
    wanted = min(count, max(1, math.ceil(round(share * count, 6))))
    return [number * count // wanted for number in range(wanted)]


@hookimpl
def check_config(config: Config) -> list[str]:
    options = config.plugins.recompute
    if options.every > 1 and options.share not in (1, "auto"):
        return [
            f"plugins.recompute.every={options.every} and plugins.recompute.share={options.share} "
            "both choose the layers. Set only one."
        ]
    if options.offload and options.scope != "layer":
        return ["plugins.recompute.offload moves layers' inputs, so it needs scope=layer."]
    return []


@hookimpl
def check_model(model: nn.Module, config: Config) -> list[str]:
    from isotrain import transformer_layers
    from isotrain_plugins.recompute.attention import attention_modules

    options, layers = config.plugins.recompute, transformer_layers(model)
    name = type(model).__name__
    if not layers:
        return [
            f"plugins.recompute finds no transformer layers in {name}. Name their class in the "
            "model's _no_split_modules, or set plugins.recompute.enabled=false."
        ]
    chosen = chosen_layers(len(layers), options.every, options.share)
    if options.scope == "attention" and not any(attention_modules(layers[n]) for n in chosen):
        return [
            f"plugins.recompute.scope=attention finds no attention in the chosen layers of {name}. "
            "Use scope=layer."
        ]
    return []


@hookimpl
def memory_choices(model: nn.Module, config: Config) -> list[dict[str, Any]] | None:
    from isotrain import transformer_layers

    options, layers = config.plugins.recompute, len(transformer_layers(model))
    if options.share != "auto" or options.every > 1 or not layers:
        return None
    return [{"share": count / layers} for count in range(layers + 1)]


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain import trained_tower_layers, transformer_layers
    from isotrain_plugins.recompute.attention import attention_modules, recompute_attention
    from isotrain_plugins.recompute.offload import on_the_host
    from isotrain_plugins.recompute.regions import Recomputer

    config, layers = run.config, transformer_layers(model)
    options = config.plugins.recompute
    chosen = chosen_layers(len(layers), options.every, options.share)
    training = run.purpose == "train"
    input_storage = partial(on_the_host, run.purpose == "plan") if _offloads(run) else nullcontext
    recomputer = Recomputer(training and config.train.compile, input_storage)
    core_only = True
    for number, layer in enumerate(layers):
        if options.scope == "attention" and number in chosen:
            for module in attention_modules(layer):
                core_only &= recompute_attention(module, recomputer)
        whole = options.scope == "layer" and number in chosen
        if whole or training:
            recomputer.wrap(layer, recompute=whole, measure=training)
    if chosen:
        for layer in trained_tower_layers(model):
            recomputer.wrap(layer, recompute=True, measure=False)
    run.state("recompute").update(
        recomputer=recomputer, layers=len(layers), chosen=chosen, core_only=core_only
    )


def _offloads(run: Run) -> bool:
    """On the CPU there is nowhere to move anything."""
    return run.config.plugins.recompute.offload and run.device_type == "cuda"


@hookimpl
def estimate(cost: RankCost, run: Run) -> None:
    if _offloads(run):
        chosen = run.state("recompute").get("chosen", ())
        on_this_stage = [number for number in chosen if number in cost.layers]
        in_flight = min(cost.micro_batches, run.grid.stages - run.grid.stage)
        # torch rounds each piece of pinned memory up to a power of two.
        cost.host += in_flight * len(on_this_stage) * (1 << (cost.hidden_bytes - 1).bit_length())


@hookimpl
def report(run: Run) -> dict[str, Any]:
    state, scope = run.state("recompute"), run.config.plugins.recompute.scope
    meter = state["recomputer"].meter
    result = {"scope": scope, "layers": state["layers"], "recomputed_layers": state["chosen"]}
    if _offloads(run):
        result["offloaded"] = True
    if not meter.layers:
        return result | {"note": "No step ran in this process, so nothing was measured."}
    result |= {
        "measured_on": {"layers": meter.layers, "tokens": meter.tokens},
        "activation_bytes": meter.kept_bytes,
    }
    if scope == "attention" and state["core_only"] and run.config.train.compile:
        return result | {"note": "The compiler recomputes attention, and shows no baseline."}
    share = meter.kept_bytes / (meter.baseline_bytes or 1)
    result |= {
        "share_kept": share,
        "second_passes": state["recomputer"].second_passes,
        "baseline": {
            "what": "the same pass through the same layers, with nothing recomputed",
            "activation_bytes": meter.baseline_bytes,
        },
    }
    if not state["chosen"]:
        result["note"] = "Everything fits, so no layer is recomputed."
    elif scope == "attention" and not state["core_only"]:
        result["note"] = "This model's attention is one piece, so its projections are recomputed."
    elif scope == "attention" and share > _NOTHING_SAVED:
        result["note"] = (
            "Attention runs in a fused kernel that keeps no scores, so there is nothing to save. "
            "Use scope=layer."
        )
        run.note(f"plugins.recompute: {result['note']}")
    return result
