"""Finds the keys that interpolations name. An unknown key that none names is a mistake."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from isotrain.config.validate import show
from isotrain.support.errors import UserError

_OPENING = r"\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?"  # these resolvers take a key
_REFERENCE = re.compile(_OPENING + r"(\.*)([\w.\[\]-]++)(?!:)(?=(\$?))")
_MOST_LOOKUPS = 10_000


def references(key: str, value: Any) -> Iterator[str]:
    """Yield the named keys' prefixes: `a.b.` for `${a.b}`, and `size_` for `${size_${n}}`."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for name, item in items:
            yield from references(f"{key}.{name}", item)
    elif isinstance(value, str):
        for dots, name, is_partial in _REFERENCE.findall(value):
            above = key.split(".")[: -len(dots)] if dots else []
            start = ".".join([*above, name.replace("[", ".").replace("]", "")])
            yield start if is_partial else f"{start}."


def reaches(reference: str, key: str) -> bool:
    """Whether a prefix from `references` names `key`, a section above it or a key below it."""
    return f"{key}.".startswith(reference) or reference.startswith(f"{key}.")


def check_growth(values: Mapping[str, Any]) -> None:
    """OmegaConf resolves a key anew each time that it is named, which can take for ever."""
    costs: dict[str, int] = {}

    def cost(reference: str) -> int:
        if reference not in costs:
            costs[reference] = 0  # OmegaConf reports a cycle
            costs[reference] = sum(
                1 + len(show(value)) // 1000 + sum(map(cost, references(key, value)))
                for key, value in values.items()
                if reaches(reference, key)
            )
        return costs[reference]

    total = 0
    for key, value in values.items():
        try:
            total += sum(map(cost, references(key, value)))
        except RecursionError:
            total += _MOST_LOOKUPS + 1
        if total > _MOST_LOOKUPS:
            raise UserError(
                f"{key}: the interpolations nest too deep, or lead to more than {_MOST_LOOKUPS:,}"
                " values, which is the limit. Nest fewer of them."
            )
