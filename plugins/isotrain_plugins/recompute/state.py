"""Lets a second forward pass see the state that the first one saw, and change none of it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

# In elements. A larger tensor that the run's first forward pass leaves unchanged is taken to be
# constant, and is not copied again.
_SMALL = 2**16

# A module's `__dict__` or buffers, a name in it, and a value.
Entry = tuple[dict[str, Any], str, Any]


class LayerState:
    """The buffers, plain tensors and numbers of a module and its children."""

    def __init__(self, module: nn.Module | None) -> None:
        self._module = module
        self._namespaces: list[dict[str, Any]] | None = None
        self._constant: set[tuple[int, str]] | None = None

    @contextmanager
    def remembered(self) -> Iterator[list[Entry]]:
        """Around a first pass. Yields the state as the pass finds it."""
        constant = self._constant or ()
        before = [
            (namespace, name, value if (id(namespace), name) in constant else _copy(value))
            for namespace, name, value in self._entries()
        ]
        yield before
        if self._constant is None:
            self._constant = set()
            for position, (namespace, name, value) in enumerate(before):
                if _large_and_equal(value, namespace.get(name)):
                    self._constant.add((id(namespace), name))
                    before[position] = (namespace, name, namespace[name])

    def _entries(self) -> Iterator[Entry]:
        # Cached, since walking through the modules at every pass would keep a GPU waiting.
        if self._namespaces is None:
            self._namespaces = []
            if self._module is not None:
                for module in self._module.modules():
                    self._namespaces += [vars(module), module._buffers]
        for namespace in self._namespaces:
            for name, value in namespace.items():
                if _is_state(type(value)):  # type: ignore[arg-type]
                    yield namespace, name, value


@contextmanager
def rewound(before: list[Entry]) -> Iterator[None]:
    """Around a second pass, which works on the remembered copies."""
    now = [(namespace, name, namespace[name]) for namespace, name, _ in before]
    for namespace, name, value in before:
        namespace[name] = value
    try:
        yield
    finally:
        for namespace, name, value in now:
            namespace[name] = value


@functools.cache
def _is_state(kind: type) -> bool:
    """Cached by type, since `isinstance(value, Tensor)` is slow when the answer is no."""
    return issubclass(kind, int | float | Tensor)


def _copy(value: Any) -> Any:
    is_number = isinstance(value, int | float)
    return value if is_number or value.requires_grad else value.clone()


def _large_and_equal(old: Any, new: Any) -> bool:
    if isinstance(old, FakeTensor):  # A plan has no values, so assume a quantised weight.
        return old.numel() > _SMALL
    tensors = type(old) is type(new) is Tensor
    return tensors and old.numel() > _SMALL and torch.equal(old, new)
