"""Which parameters do not train, whatever the plugins do."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from isotrain.support.errors import UserError

_MARK = "_isotrain_frozen"
_REGEX = "re:"


def keep_frozen(model: nn.Module, parameters: set[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(False)
    for module in model.modules():
        if module._parameters.get("weight") in parameters:
            vars(module)[_MARK] = True  # A parameter's own attributes would not survive a copy.


def stays_frozen(module: nn.Module) -> bool:
    """Whether this layer's weight is in `model.freeze`, or in a tower that does not train."""
    return _MARK in vars(module)


def name_matches(name: str, pattern: str) -> bool:
    """Whether a pattern fits a name's last parts. After `re:`, it is a regex for the whole name."""
    if not pattern.startswith(_REGEX):
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    try:
        return bool(re.fullmatch(pattern.removeprefix(_REGEX), name))
    except re.error as error:
        raise UserError(f"{pattern} is not a regular expression: {error}.") from None


def named_by(model: nn.Module, pattern: str) -> set[nn.Parameter]:
    """A pattern matches whole parts of a name, so a module's name covers all that is in it."""
    pattern, parameters = pattern.removeprefix("!"), model.named_parameters(remove_duplicate=False)
    wanted = f"*.{pattern}.*"
    if pattern.startswith(_REGEX):
        return {parameter for name, parameter in parameters if name_matches(name, pattern)}
    return {parameter for name, parameter in parameters if fnmatchcase(f".{name}.", wanted)}


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern that starts with `!` unfreezes what earlier patterns have matched."""
    frozen: set[nn.Parameter] = set()
    for pattern in patterns:
        if not (named := named_by(model, pattern)):
            names = [name for name, _ in model.named_parameters()]
            raise UserError(
                f"model.freeze: {pattern!r} matches no parameter. They have names such as "
                f"{names[0]} and {names[len(names) // 2]}."
            )
        if pattern.startswith("!") and frozen.isdisjoint(named):
            raise UserError(f"model.freeze: {pattern!r} has nothing to take back. Put '*' first.")
        frozen = frozen - named if pattern.startswith("!") else frozen | named
    keep_frozen(model, frozen)
    if frozen and not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("model.freeze leaves nothing to train. Name fewer parameters.")
