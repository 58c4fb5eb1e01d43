"""Tells a third party's code in a model from that of the libraries and of Isotrain."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from isotrain.config.plugin_catalog import installed

_LIBRARIES = ("transformers", "kernels.", "torch.", "peft.", "deepspeed.", "isotrain.")


@functools.cache
def known_packages() -> tuple[str, ...]:
    """The module prefixes of the libraries, the core and the built-in plugins."""
    sources = (source for claims in installed().values() for source in claims)
    return _LIBRARIES + tuple(str(source.module) for source in sources if source.built_in)


def written_in(code: Any, packages: tuple[str, ...]) -> bool:
    code = getattr(code, "func", code)  # of a partial
    # A wrapper may have copied the module name of what it wraps; its globals name the real module.
    home = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(home).startswith(packages)


def is_altered(module: nn.Module, packages: tuple[str, ...]) -> bool:
    """Whether code from outside these packages may change the module's output or gradients."""
    changes: list[Any] = [*module._forward_hooks.values(), *module._backward_hooks.values()]
    changes += module._backward_pre_hooks.values()
    forward = vars(module).get("forward")
    if forward and not hasattr(forward, "is_equivalent"):  # A fast path marks its own so.
        changes.append(forward)
    return not all(written_in(change, packages) for change in changes)


def has_third_party_code(module: nn.Module) -> bool:
    """Whether a third party's class, hook or `forward` runs when this very module is called."""
    known = known_packages()
    before = (type(module), *module._forward_pre_hooks.values())
    return is_altered(module, known) or not all(written_in(code, known) for code in before)


def third_party_mask_reader(model: nn.Module) -> str | None:
    """The name of a module in which a third party's code may be handed an attention mask."""
    known = known_packages()
    for name, module in model.named_modules():
        foreign = not all(written_in(code, known) for code in _code_given_arguments(module))
        # A `forward` with only `self` and the hidden states has no parameter for a mask.
        if foreign and len(inspect.signature(type(module).forward).parameters) > 2:
            return name or "the model"
    return None


def _code_given_arguments(module: nn.Module) -> Iterator[Any]:
    yield type(module).forward
    yield from module._forward_pre_hooks.values()
    yield from (module._forward_hooks[key] for key in module._forward_hooks_with_kwargs)
    forward = vars(module).get("forward")
    while forward is not None:
        yield forward
        forward = getattr(forward, "__wrapped__", None)
