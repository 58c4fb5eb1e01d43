"""The settings in which runs differ, and what each of them changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isotrain import Mark, RunRecord, mark_of_key

_UNSHOWN = ("run.name",)


@dataclass(frozen=True)
class Difference:
    key: str
    mark: Mark
    values: tuple[Any, ...]  # one for each run; None where it has no such setting


def differences(runs: Sequence[RunRecord]) -> list[Difference]:
    """Those that change the result come first. An unknown plugin counts as one of them."""
    settings = [run.settings for run in runs]
    started = [one for one in settings if one]
    found = []
    for key in dict.fromkeys(key for one in started for key in one):
        values = [_value(one, key) for one in started if _applies(one, key)]
        values = [None if value in ("", []) else value for value in values]
        if key not in _UNSHOWN and any(value != values[0] for value in values):
            shown = (_value(one, key) if one and _applies(one, key) else None for one in settings)
            found.append(Difference(key, mark_of_key(key), tuple(shown)))
    return sorted(found, key=lambda one: (list(Mark).index(one.mark), one.key))


def _value(settings: dict[str, Any], key: str) -> Any:
    return settings.get(key, False if key.endswith(".enabled") and key.count(".") == 2 else None)


def _applies(settings: dict[str, Any], key: str) -> bool:
    """The options of a plugin that is off, or of another optimizer, are no difference."""
    head, *rest = key.split(".")
    if head == "plugins" and len(rest) > 1 and rest[1] != "enabled":
        return bool(settings.get(f"plugins.{rest[0]}.enabled"))
    return key in settings or head not in ("optimizer", "schedule")
