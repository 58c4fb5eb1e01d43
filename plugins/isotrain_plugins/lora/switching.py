"""Turns the adapters off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from peft.tuners.lora import LoraLayer
from torch import nn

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
