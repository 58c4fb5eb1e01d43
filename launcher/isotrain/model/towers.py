"""The parts of a multimodal model that read images or audio, which are frozen by default."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from isotrain.model.config_overrides import parts_of
from isotrain.model.freezing import keep_frozen

_MARK = "_isotrain_tower"
_MODALITIES = re.compile("vision|visual|image|video|audio|speech|vq")
_AUDIO = re.compile("audio|speech")


def mark_towers(model: Any, train: bool) -> None:
    """An audio tower is frozen even with `train`, since no row has audio."""
    names = {module: name for name, module in model.named_modules()}
    for tower in _towers(model):
        if not train or _AUDIO.search(names[tower]):
            keep_frozen(tower, set(tower.parameters()))
        for module in tower.modules():
            vars(module)[_MARK] = True


def in_tower(module: nn.Module) -> bool:
    """Whether this module is part of a tower, or of its projector into the language model."""
    return _MARK in vars(module)


def _towers(model: Any) -> list[nn.Module]:
    config, text = model.config, model.config.get_text_config()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if text is not config and not config.is_encoder_decoder:
        # All that lies outside the language model serves the towers.
        text_models = [m for m in model.modules() if m is not model and _built_from(m, [text])]
        if language_model := next((m for m in text_models if embedding in m.modules()), None):
            return list(_beside(model, {language_model, head}))
    configs = [part for key, part in parts_of(config).items() if _MODALITIES.search(key)]
    if not configs:
        return []
    branches = _beside(model, {embedding, head})
    return [branch for branch in branches if any(_built_from(m, configs) for m in branch.modules())]


def _built_from(module: nn.Module, configs: list[Any]) -> bool:
    return type(getattr(module, "config", None)) in map(type, configs)


def _beside(module: nn.Module, kept: set[Any]) -> Iterator[nn.Module]:
    """The largest modules that neither contain a module in `kept` nor lie within one."""
    for child in module.children():
        if kept.isdisjoint(child.modules()):
            yield child
        elif child not in kept:
            yield from _beside(child, kept)
