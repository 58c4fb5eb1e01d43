"""Changes what a module is called with or returns, leaving its class and its name alone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from isotrain.distributed.splits.collectives import Operation, RankGroup, exchange

_HIDDEN = "hidden_states"  # the name under which transformers passes it


def hidden_in(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.Tensor:
    return arguments[0] if arguments else keywords[_HIDDEN]


def change_input(module: nn.Module, change: Operation, *, first: bool = False) -> None:
    """Change the hidden state on its way in: after the module's other hooks, or `first`."""

    def hook(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        changed = change(hidden_in(arguments, keywords))
        if arguments:
            return (changed, *arguments[1:]), keywords
        return arguments, {**keywords, _HIDDEN: changed}

    module.register_forward_pre_hook(hook, with_kwargs=True, prepend=first)


def change_output(module: nn.Module, change: Operation) -> None:
    """Change the hidden state on its way out, after every other hook."""

    def hook(_: nn.Module, arguments: Any, output: Any) -> Any:
        if isinstance(output, torch.Tensor):
            return change(output)
        return type(output)((change(output[0]), *output[1:]))

    module.register_forward_hook(hook)


def wrap_forward(module: nn.Module, around: Callable[..., torch.Tensor]) -> None:
    """Run `around(forward, *arguments)` as the module's forward, so its hooks see the result."""
    inner = module.forward
    module.forward = functools.wraps(inner)(functools.partial(around, inner))


def join_output(layer: nn.Module, features: int, group: RankGroup, *, partial: bool) -> None:
    """All-gather a split layer's output. With `partial`, its gradient is summed over the ranks."""

    def join(forward: Operation, hidden: torch.Tensor) -> torch.Tensor:
        return exchange(
            forward(hidden),
            forward=lambda share: group.join_features(share, features),
            backward=lambda gradient: group.own(group.sum(gradient) if partial else gradient, -1),
        )

    wrap_forward(layer, join)


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(module)
    before = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if before is not None:
            attributes["forward"] = before
