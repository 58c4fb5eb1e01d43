"""Finds a layer's attention, and recomputes its core: scores, softmax, dropout, weighted sum."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from isotrain_plugins.recompute.regions import Forward, Recomputer
from isotrain_plugins.recompute.state import LayerState

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_MARK = "isotrain_recomputer"
_STATELESS = LayerState(None)


def attention_modules(module: nn.Module) -> list[nn.Module]:
    """The innermost modules that compute attention."""
    if _registry(module) is not None:
        return [module]
    inner = [found for child in module.children() for found in attention_modules(child)]
    if not inner and type(module).__name__.endswith("Attention"):
        return [module]
    return inner


def recompute_attention(module: nn.Module, recomputer: Recomputer) -> bool:
    """Returns False if the core is not a separate function, so the whole module is recomputed."""
    registry = _registry(module)
    # With this setting GPT-2 looks a function up, and then does not call it.
    if registry is None or getattr(module, "reorder_and_upcast_attn", False):
        recomputer.wrap(module, recompute=True, measure=False)
        return False
    setattr(module, _MARK, recomputer)
    if "get_interface" not in vars(registry):
        # Wrap the lookup and register no new name, since models and masks branch on the name.
        look_up = registry.get_interface

        def get_interface(name: str, default: Forward) -> Forward:
            return partial(_attend, look_up(name, default))

        registry.get_interface = get_interface
    return True


def _attend(function: Forward, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    recomputer = getattr(module, _MARK, None)
    if recomputer is None or not module.training:
        return function(module, *args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(function, module, *args, use_reentrant=False, **kwargs)
    return recomputer.run(partial(function, module), _STATELESS, args, kwargs)


def _registry(module: nn.Module) -> Any:
    """Where this module's `forward` looks up its attention function, if it does."""
    forward = inspect.unwrap(type(module).forward)
    code = getattr(forward, "__code__", None)
    if code is None or not {_REGISTRY, "get_interface"} <= set(code.co_names):
        return None
    return forward.__globals__.get(_REGISTRY)
