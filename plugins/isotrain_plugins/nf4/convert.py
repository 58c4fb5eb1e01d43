"""Which layers become 4-bit ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from isotrain import ExpertProjection, Run, expert_projections, in_tower, name_matches, task_head
from isotrain_plugins.nf4.experts import Nf4Experts
from isotrain_plugins.nf4.layers import BLOCK, Nf4Linear, PlannedLinear, held_bytes


def _linear_layers(model: Any) -> dict[str, Any]:
    """The model's own linear layers, which are on the meta device. A plugin's have values."""
    outside = {module for part in task_head(model).values() for module in part.modules()}
    outside.add(model.get_output_embeddings())
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).forward in (nn.Linear.forward, Conv1D.forward)
        and module.weight.is_meta
        and ".lora_" not in name  # in a plan, adapters have no values either
        and not _trains_beside_adapters(model, module.weight)
        and module not in outside
        and not in_tower(module)
    }


def _experts(model: Any) -> dict[str, ExpertProjection]:
    return {
        name: projection
        for name, projection in expert_projections(model).items()
        if not _trains_beside_adapters(model, projection.weight)
    }


def _trains_beside_adapters(model: nn.Module, weight: Tensor) -> bool:
    return hasattr(model, "peft_config") and weight.requires_grad


def _matches(name: str, patterns: list[str]) -> bool:
    name = name.removesuffix(".base_layer")
    return any(name_matches(name, pattern) for pattern in patterns)


def mistakes(model: nn.Module, skip: list[str]) -> list[str]:
    names = [*_linear_layers(model), *_experts(model)]
    if all(_matches(name, skip) for name in names):
        return ["plugins.nf4 has no linear layer to convert. Shorten plugins.nf4.skip."]
    return [
        f"plugins.nf4.skip: {pattern!r} matches no linear layer. One is named {names[0]}."
        for pattern in skip
        if not any(_matches(name, [pattern]) for name in names)
    ]


def split_mistakes(model: nn.Module, skip: list[str]) -> list[str]:
    """A block that spans two experts would get other scales if they were on different ranks."""
    for name, projection in _experts(model).items():
        if projection.weight.shape[1:].numel() % BLOCK and not _matches(name, skip):
            return [
                f"plugins.nf4 rounds blocks of {BLOCK} weights, which do not divide an expert's in "
                f"{name}. Use parallel.expert=1, or list the experts in plugins.nf4.skip."
            ]
    return []


def convert(model: nn.Module, run: Run) -> dict[str, Any]:
    """Replace the layers, and return the figures for the summary."""
    converted = float_bytes = held = 0
    for name, layer in _linear_layers(model).items():
        if _matches(name, run.config.plugins.nf4.skip):
            continue
        shape = layer.weight.shape[::-1] if isinstance(layer, Conv1D) else layer.weight.shape
        kind = PlannedLinear if run.purpose == "plan" else Nf4Linear
        model.set_submodule(name, kind(shape, _reader(layer, run), layer.bias))
        converted += 1
        float_bytes += layer.weight.numel() * run.dtype.itemsize
        held += held_bytes(*shape)
    for name, projection in _experts(model).items():
        if _matches(name, run.config.plugins.nf4.skip):
            continue
        shape = projection.by_output(projection.weight).shape
        projection.replace(Nf4Experts(shape, projection.reader(run)))
        converted += 1
        float_bytes += shape.numel() * run.dtype.itemsize
        held += held_bytes(1, shape.numel())
    return {
        "converted": converted,
        "float_bytes": float_bytes,
        "bytes": held,
        "bytes_saved": float_bytes - held,
        "baseline": {"what": "the same layers in floating point", "bytes": float_bytes},
    }


def _reader(layer: Any, run: Run) -> Callable[[], Tensor]:
    def read() -> Tensor:
        weight = run.initial_value(layer.weight).to(run.device)
        return weight.T if isinstance(layer, Conv1D) else weight

    return read
