"""Chooses the few layers whose traces stand for all the others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

_INDEX_ATTRIBUTES = ("layer_idx", "layer_id", "layer_index", "layer_number")


def representatives(stacks: Sequence[nn.ModuleList]) -> list[int]:
    """For each layer, the number of the traced layer that is like it.

    A stack's first and last layers stand only for themselves, since tensors that all layers share
    are made in the first layer, and their gradients in the last.
    """
    chosen: list[int] = []
    for stack in stacks:
        kinds: dict[Any, int] = {}
        trained_below = False  # if not, the backward pass may stop before this layer
        for position, layer in enumerate(stack):
            number = len(chosen)
            at_an_end = position in (0, len(stack) - 1)
            kind = (trained_below, *map(_describe, layer.modules()))
            chosen.append(number if at_an_end else kinds.setdefault(kind, number))
            trained_below |= any(parameter.requires_grad for parameter in layer.parameters())
    return chosen


class SkippedLayer(nn.Module):
    """Stands in for a layer that is not traced, and returns the previous layer's output."""

    def __init__(self, layer: nn.Module, output: Callable[[], Any]) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _output=output)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._output()


def _describe(module: nn.Module) -> Any:
    tensors = [*module._parameters.values(), *module._buffers.values()]
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    settings = {key: value for key, value in vars(module).items() if key not in _INDEX_ATTRIBUTES}
    return (
        type(module),
        tuple((t.shape, t.dtype, t.requires_grad) for t in tensors if t is not None),
        tuple((key, _setting(value)) for key, value in settings.items()),
        tuple(map(_setting, hooks)),
    )


def _setting(value: Any, depth: int = 3) -> Any:
    """A plugin that wraps a method keeps its choice for this layer inside the wrapper."""
    if isinstance(value, bool | int | str | None):
        return value
    code = getattr(value, "__code__", type(value))
    if depth == 0:
        return (code,)
    inside = []
    if isinstance(value, partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif callable(value) and not isinstance(value, nn.Module):
        inside = [_contents(cell) for cell in getattr(value, "__closure__", None) or ()]
    return (code, *(_setting(item, depth - 1) for item in inside))


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never set
        return None
