"""Lets a second forward pass see the state that the first one saw, and change none of it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

_SMALL = 2**16  # elements; a larger tensor is copied only if the first pass ever run changed it

# A module's `__dict__` or buffers, a name in it, and a value.
Entry = tuple[dict[str, Any], str, Any]


class LayerState:
    """The buffers, plain tensors and numbers of a module and its children."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._homes: list[dict[str, Any]] | None = None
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
        # A GPU would wait for a walk through the modules at every pass.
        if self._homes is None:
            modules = self._module.modules() if self._module is not None else ()
            self._homes = [home for module in modules for home in (vars(module), module._buffers)]
        for home in self._homes:
            for name, value in home.items():
                if _is_state(type(value)):  # type: ignore[arg-type]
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


@functools.cache
def _is_state(kind: type) -> bool:
    """It goes by the exact type, since `isinstance` is slow to say no for a tensor."""
    return issubclass(kind, int | float | Tensor)


def _copy(value: Any) -> Any:
    is_number = isinstance(value, int | float)
    return value if is_number or value.requires_grad else value.clone()


def _large_and_equal(old: Any, new: Any) -> bool:
    if isinstance(old, FakeTensor):  # A plan has no values, and takes it for a quantised weight.
        return old.numel() > _SMALL
    tensors = type(old) is type(new) is Tensor
    return tensors and old.numel() > _SMALL and torch.equal(old, new)
