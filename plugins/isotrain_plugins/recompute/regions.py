"""Stands in for a forward method, to recompute it or to measure it."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from isotrain_plugins.recompute.meter import Meter
from isotrain_plugins.recompute.state import LayerState, rewound

Forward = Callable[..., Any]
# Makes the context that decides where a checkpoint's inputs are kept.
InputStorage = Callable[[], AbstractContextManager[Any]]


class Recomputer:
    """Runs functions so that the backward pass runs them again."""

    def __init__(self, compiled: bool = False, input_storage: InputStorage = nullcontext) -> None:
        self.meter = Meter()
        self.second_passes = 0
        self._compiled, self._input_storage = compiled, input_storage
        if compiled:
            # Both passes must pick the same graph, even if another shape came between them.
            torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]

    def run(self, function: Forward, state: LayerState, args: Any, kwargs: dict[str, Any]) -> Any:
        # A second pass would add the same tokens to a key-value cache again.
        caches = any(isinstance(value, Cache) for value in (*args, *kwargs.values()))
        if caches or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        # Autograd watches only a checkpoint's positional tensors for changes in place.
        named = {name: value for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
        names, count, first = tuple(named), len(args), True
        others = {name: value for name, value in kwargs.items() if name not in named}

        def either_pass(*inputs: Any) -> Any:
            nonlocal first
            if first:
                first, context = False, self.meter.inside_checkpoint()
            else:
                self.second_passes += 1
                context = rewound(before)
            with context:
                tensors = dict(zip(names, inputs[count:], strict=True))
                return function(*inputs[:count], **tensors, **others)

        measuring = self.meter.around_checkpoint((args, kwargs))
        with state.remembered() as before, measuring, self._input_storage():
            # A reentrant checkpoint gives the weights no gradient if no input requires one.
            return checkpoint(either_pass, *args, *named.values(), use_reentrant=False)

    def wrap(self, module: nn.Module, *, recompute: bool, measure: bool) -> None:
        """Replace `forward`, so that the module's own hooks stay outside and run once.

        `torch.compile` goes inside the checkpoint. If it went around the checkpoint, any graph
        break would leave the whole module uncompiled.
        """
        before = module.forward
        inner = torch.compile(before) if self._compiled else before
        state = LayerState(module)
        unmeasured = measure

        def forward(owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
            nonlocal unmeasured
            if owner is not module and isinstance(before, MethodType):
                return before.__func__(owner, *args, **kwargs)  # a copy has weights of its own
            if not (module.training and torch.is_grad_enabled()):
                return inner(*args, **kwargs)
            context = self.meter.layer(module, (args, kwargs)) if unmeasured else nullcontext()
            unmeasured = False
            with context:
                return self.run(inner, state, args, kwargs) if recompute else inner(*args, **kwargs)

        # Other code finds a layer's arguments by inspecting this signature.
        signature = inspect.signature(getattr(before, "__func__", type(module).forward))
        vars(forward).update(__signature__=signature, __wrapped__=before)
        method = torch.compiler.disable(forward) if self._compiled else forward
        module.forward = MethodType(method, module)
