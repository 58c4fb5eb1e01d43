"""Where the fused kernels would not compute what the run's layers do."""

from __future__ import annotations

from typing import TYPE_CHECKING

from isotrain import NotNeeded, plugins_with

if TYPE_CHECKING:
    from isotrain import Config, ModelFacts

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def reason_to_stand_down(config: Config, facts: ModelFacts) -> str | None:
    model, plugins = facts.model_config, config.plugins
    if facts.device != "cpu":
        return NotNeeded("its kernels are for CPUs")
    if config.train.precision != "fp32":
        return NotNeeded(f"its kernels are for fp32, not {config.train.precision}")
    if (kind := model.get("model_type")) not in MODEL_TYPES:
        return NotNeeded(f"it knows the layers of {', '.join(MODEL_TYPES)}, not of {kind}")
    if model.get("hidden_act") != "silu":
        return f"its activation is silu, not {model.get('hidden_act')}"
    if facts.attention not in (None, "sdpa"):
        return f"it replaces sdpa attention, not {facts.attention}"
    if model.get("attention_dropout"):
        return "its attention has no dropout"
    for axis in ("tensor", "context"):
        if config.degrees[axis] > 1:
            return f"parallel.{axis} puts collectives between a layer's parts"
    if config.parallel.zero == 3 and not config.train.exact:
        return "parallel.zero=3 gathers a layer's weights part by part"
    if config.train.compile:
        return "train.compile fuses the layers its own way"
    if names := plugins_with("REPLACES_LINEAR_LAYERS", config):
        return NotNeeded(f"{names[0]} has linear layers of its own")
    if names := plugins_with("FUSES_LAYERS", config):
        return NotNeeded(f"{names[0]} is asked to fuse the same layers")
    if plugins_with("ADDS_DROPOUT", config):
        return "its adapters have no dropout"
    if plugins.fused_layers.enabled == "auto" and facts.third_party_changes:
        return f"{facts.third_party_changes[0]} may expect a layer's own modules to run"
    return None
