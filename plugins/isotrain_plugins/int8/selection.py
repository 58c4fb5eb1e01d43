"""Which layers the patterns choose."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain import ExpertProjection, expert_projections, in_tower, name_matches, task_head
from isotrain_plugins.int8 import adapter_plugins


def _matches(name: str, patterns: list[str]) -> bool:
    return any(name_matches(name, pattern) for pattern in patterns)


def _trains_beside_adapters(model: nn.Module, weight: Any) -> bool:
    return hasattr(model, "peft_config") and weight.requires_grad


def linear_layers(model: Any, output_layer: bool) -> dict[str, nn.Module]:
    """The model's own linear layers, by the names that they had before any adapter wrapped them."""
    output = None if output_layer else model.get_output_embeddings()
    outside = set(output.modules()) if output is not None else set()
    outside.update(module for part in task_head(model).values() for module in part.modules())
    return {
        name.replace(".base_layer", ""): module
        for name, module in model.named_modules()
        # A subclass with its own forward computes something else.
        if type(module).forward in (nn.Linear.forward, Conv1D.forward)
        and module.weight.is_meta  # a layer that a plugin added has values
        and ".lora_" not in name  # in a plan, adapters have no values either
        and not _trains_beside_adapters(model, module.weight)
        and module not in outside
        and not in_tower(module)
    }


def shape_of(layer: Any) -> tuple[int, int]:
    """A layer's numbers of outputs and of inputs."""
    first, second = layer.weight.shape
    return (second, first) if isinstance(layer, Conv1D) else (first, second)


def chosen_layers(model: nn.Module, options: Any) -> dict[str, nn.Module]:
    return {
        name: layer
        for name, layer in linear_layers(model, options.output_layer).items()
        if _matches(name, options.targets) and not _matches(name, options.skip)
    }


def chosen_experts(model: nn.Module, options: Any) -> dict[str, ExpertProjection]:
    return {
        name: projection
        for name, projection in expert_projections(model).items()
        if _matches(name, options.targets)
        and not _matches(name, options.skip)
        and not _trains_beside_adapters(model, projection.weight)
    }


def mistakes(model: nn.Module, options: Any) -> list[str]:
    names = [*linear_layers(model, options.output_layer), *expert_projections(model)]
    if not names:
        return ["plugins.int8 finds no nn.Linear or Conv1D layer in this model. Turn it off."]
    endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    found = [
        f"plugins.int8.{key}: {pattern!r} matches no linear layer. Their names end in {endings}; "
        "the output layer counts only with plugins.int8.output_layer=true."
        for key in ("targets", "skip")
        for pattern in getattr(options, key)
        if not any(_matches(name, [pattern]) for name in names)
    ]
    if not found and not (chosen_layers(model, options) or chosen_experts(model, options)):
        found.append("plugins.int8.targets and .skip leave no layer to convert. Widen them.")
    found += [
        f"plugins.int8 cannot convert {name}, to which a plugin has added parameters. "
        "List it in plugins.int8.skip."
        for name, layer in chosen_layers(model, options).items()
        if {key for key, _ in layer.named_parameters()} - {"weight", "bias"}
    ]
    return found


def output_layer_mistakes(model: Any, config: Any) -> list[str]:
    """What an int8 output layer cannot be trained with."""
    options, output = config.plugins.int8, model.get_output_embeddings()
    if output not in chosen_layers(model, options).values():
        return []
    found = []
    if config.train.loss == "chunked":
        found.append(
            "plugins.int8.output_layer=true cannot work with train.loss=chunked, which multiplies "
            "by the float weights. Use train.loss=auto."
        )
    tied = output.weight is model.get_input_embeddings().weight
    if tied and options.mode == "frozen" and not adapter_plugins(config):
        found.append(
            "plugins.int8.output_layer=true would freeze a copy of the tied embeddings while they "
            "train. Remove it, or add plugins.lora.enabled=true."
        )
    return found
