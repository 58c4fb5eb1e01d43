"""Counts the bytes that layers hand to autograd for the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves


class Meter:
    """Counts each storage once, and leaves weights out. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._layer: nn.Module | None = None
        self._kept: dict[StorageWeakRef, int] = {}
        self._baseline: dict[StorageWeakRef, int] = {}
        self._in_checkpoint = False
        self.layers = 0
        self.tokens = 0

    @property
    def kept_bytes(self) -> int:
        return sum(self._kept.values())

    @property
    def baseline_bytes(self) -> int:
        """What the same pass would have kept if nothing were recomputed."""
        return sum(self._baseline.values())

    @contextmanager
    def layer(self, layer: nn.Module, inputs: Any) -> Iterator[None]:
        """Measure one forward pass of a layer."""
        hidden = next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor))
        self.tokens = max(self.tokens, hidden.shape[:2].numel())
        self.layers += 1
        self._layer = layer
        try:
            with self._counting(self._count_saved):
                yield
        finally:
            self._layer = None

    @contextmanager
    def around_checkpoint(self, inputs: Any) -> Iterator[None]:
        """A checkpoint keeps its inputs, which a plain pass might not have saved."""
        if self._layer is not None:
            for leaf in tree_leaves(inputs):
                if isinstance(leaf, Tensor):
                    self._count(leaf, self._kept)
        before, self._in_checkpoint = self._in_checkpoint, True
        try:
            yield
        finally:
            self._in_checkpoint = before

    def inside_checkpoint(self) -> AbstractContextManager[Any]:
        """What is saved here is dropped, and counts for the baseline alone."""
        return nullcontext() if self._layer is None else self._counting(self._count_dropped)

    def _count_saved(self, tensor: Tensor) -> None:
        if not self._in_checkpoint:
            self._count(tensor, self._kept, self._baseline)

    def _count_dropped(self, tensor: Tensor) -> None:
        self._count(tensor, self._baseline)

    def _counting(self, count: Callable[[Tensor], None]) -> saved_tensors_hooks:
        # Only the innermost hooks run, so these forward each tensor to the enclosing hooks.
        enclosing = torch._C._autograd._top_saved_tensors_default_hooks(False)
        pack, unpack = enclosing or (_without_cycle, lambda tensor: tensor)

        def count_and_pack(tensor: Tensor) -> Any:
            count(tensor)
            return pack(tensor)

        return saved_tensors_hooks(count_and_pack, unpack)

    def _count(self, tensor: Tensor, *tallies: dict[StorageWeakRef, int]) -> None:
        assert self._layer is not None
        storage = tensor.untyped_storage()
        # Looked up each time, because ZeRO-3 gathers a weight only while it is in use.
        weights = (*self._layer.parameters(), *self._layer.buffers())
        if all(weight.untyped_storage() is not storage for weight in weights):
            for tally in tallies:
                tally[StorageWeakRef(storage)] = storage.nbytes()


def _without_cycle(tensor: Tensor) -> Tensor:
    """A saved output would point back to its own node. A weight stays itself, for ZeRO-3."""
    return tensor if tensor.grad_fn is None else tensor.detach()
