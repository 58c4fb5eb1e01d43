"""Turns the adapters off, or merges them, for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain import has_third_party_code
from isotrain_plugins.lora.adapters import ADAPTER
from isotrain_plugins.lora.experts import ExpertAdapter


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Sets their scales to 0. They still run, since ZeRO-3 expects each pass to be alike."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    places = [(layer.scaling, ADAPTER) for layer in layers]
    places += [(vars(m), "scale") for m in model.modules() if isinstance(m, ExpertAdapter)]
    scales = [holder[key] for holder, key in places]
    for holder, key in places:
        holder[key] = 0.0
    try:
        yield
    finally:
        for (holder, key), scale in zip(places, scales, strict=True):
            holder[key] = scale


@contextmanager
def adapters_merged(model: nn.Module, room: int) -> Iterator[None]:
    """Each float layer computes with a merged copy of its weight, if all fit in `room` bytes.

    Subtracting the adapter afterwards would need no copy, but would not restore the weight's bits.
    """
    layers = [m for m in model.modules() if isinstance(m, LoraLayer) and _can_merge(m)]
    if sum(layer.base_layer.weight.nbytes for layer in layers) > room:
        layers = []
    with ExitStack() as stack:
        for layer in layers:
            weight = layer.base_layer.weight
            stack.callback(setattr, weight, "data", weight.data)
            stack.callback(layer.merged_adapters.clear)
            weight.data = layer.get_delta_weight(ADAPTER).add_(weight)
            layer.merged_adapters.append(ADAPTER)
        yield


def _can_merge(layer: LoraLayer) -> bool:
    is_plain = not (layer.lora_variant or layer.merged or layer.disable_adapters)
    is_plain = is_plain and not any(map(has_third_party_code, layer.modules()))
    is_float = type(layer.base_layer) in (nn.Linear, Conv1D)
    # A layer that is fetched for each pass has no values in between.
    return is_plain and is_float and not layer.base_layer.weight.is_meta
