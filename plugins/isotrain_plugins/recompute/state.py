"""Lets a second forward pass see the state that the first one saw, and change none of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_SMALL = 2**16  # elements; a larger tensor is copied only if the first pass ever run changed it

# A module's `__dict__` or buffers, a name in it, and a value.
Entry = tuple[dict[str, Any], str, Any]


class LayerState:
    """The buffers, plain tensors and numbers of a module and its children."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._constant: set[tuple[int, str]] | None = None

    @contextmanager
    def remembered(self) -> Iterator[list[Entry]]:
        """Around a first pass. Yields the state as the pass finds it."""
        constant = self._constant or ()
        before = [
            (home, name, value if (id(home), name) in constant else _copy(value))
            for home, name, value in self._entries()
        ]
        yield before
        if self._constant is None:
            self._constant = set()
            for position, (home, name, value) in enumerate(before):
                if _large_and_equal(value, home.get(name)):
                    self._constant.add((id(home), name))
                    before[position] = (home, name, home[name])

    def _entries(self) -> Iterator[Entry]:
        for module in self._module.modules() if self._module is not None else ():
            for home in (vars(module), module._buffers):
                for name, value in home.items():
                    if isinstance(value, int | float | Tensor):
                        yield home, name, value


@contextmanager
def rewound(before: list[Entry]) -> Iterator[None]:
    """Around a second pass, which works on the remembered copies."""
    now = [(home, name, home[name]) for home, name, _ in before]
    for home, name, value in before:
        home[name] = value
    try:
        yield
    finally:
        for home, name, value in now:
            home[name] = value


def _copy(value: Any) -> Any:
    is_state = isinstance(value, Tensor) and not value.requires_grad
    return value.clone() if is_state else value


def _large_and_equal(old: Any, new: Any) -> bool:
    tensors = type(old) is type(new) is Tensor  # not those without values, as in `plan`
    return tensors and old.numel() > _SMALL and torch.equal(old, new)
