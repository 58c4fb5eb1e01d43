"""Trains the rows of new tokens in embeddings that are otherwise frozen.

PEFT's own wrapper for this copies the whole matrix on each pass, and reads it without ZeRO-3
gathering it. Here a small parameter on the layer itself holds the change to those rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

PARAMETER = "new_rows"  # part of the checkpoint's keys


@dataclass(eq=False)
class _AddRows:
    ids: Tensor  # sorted

    def __call__(self, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        self.ids = self.ids.to(output.device)  # once, since each copy would wait for a GPU
        ids, rows, x = self.ids, getattr(layer, PARAMETER), args[0]
        if not isinstance(layer, nn.Embedding):
            return output.index_add(-1, ids, nn.functional.linear(x, rows))
        places = torch.searchsorted(ids, x.contiguous()).clamp_max(len(ids) - 1)
        change = nn.functional.embedding(places, rows) * (ids[places] == x).unsqueeze(-1)
        # Gemma's and BART's embeddings scale their rows.
        return output + (change * getattr(layer, "embed_scale", 1)).to(output.dtype)


def _vocabulary_layers(model: Any) -> dict[str, Any]:
    """The input and output layers, and those tied to them, unless they train whole."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    weights = {id(end.weight) for end in ends if end is not None and not end.weight.requires_grad}
    return {
        name: module
        for name, module in model.named_modules()
        if id(module._parameters.get("weight")) in weights
    }


def attach(model: nn.Module, ids: Sequence[int]) -> None:
    if not ids:
        return
    hook, changes = _AddRows(torch.tensor(ids)), dict[int, nn.Parameter]()
    for layer in _vocabulary_layers(model).values():
        zeros = nn.Parameter(torch.zeros(len(ids), layer.weight.shape[1]))
        layer.register_parameter(PARAMETER, changes.setdefault(id(layer.weight), zeros))
        layer.register_forward_hook(hook)


@torch.no_grad()
def fold(model: nn.Module, ids: Sequence[int]) -> list[str]:
    """Add the changes to the weights, and undo `attach`. Returns a layer's name per weight."""
    if not ids:
        return []
    folded: dict[int, str] = {}
    for name, layer in model.named_modules():
        if PARAMETER not in layer._parameters:
            continue
        if folded.setdefault(id(layer.weight), name) == name:
            layer.weight[list(ids)] += getattr(layer, PARAMETER)
        delattr(layer, PARAMETER)
        for key, hook in list(layer._forward_hooks.items()):
            if isinstance(hook, _AddRows):
                del layer._forward_hooks[key]
    return list(folded.values())
