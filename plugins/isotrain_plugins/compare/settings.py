"""The settings in which runs differ, and what each of them changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from isotrain import Mark, RunRecord, mark_of_key

_UNSHOWN = ("run.name", "run.branch_place")


@dataclass(frozen=True)
class Difference:
    key: str
    mark: Mark
    values: tuple[Any, ...]  # one for each run; None where it has no such setting


def differences(runs: Sequence[RunRecord]) -> list[Difference]:
    """Settings that change the result come first, and they include an unknown plugin's."""
    started = [run.settings for run in runs if run.settings]
    found = []
    for key in dict.fromkeys(key for settings in started for key in settings):
        values = [_value(settings, key) for settings in started if _applies(settings, key)]
        values = [None if value in ("", []) else value for value in values]
        if key not in _UNSHOWN and any(value != values[0] for value in values):
            shown = tuple(
                _value(run.settings, key) if run.settings and _applies(run.settings, key) else None
                for run in runs
            )
            found.append(Difference(key, mark_of_key(key), shown))
    return sorted(found, key=lambda difference: (list(Mark).index(difference.mark), difference.key))


def _value(settings: dict[str, Any], key: str) -> Any:
    """A plugin that a run's config does not mention is off."""
    is_plugin_switch = key.endswith(".enabled") and key.count(".") == 2
    return settings.get(key, False if is_plugin_switch else None)


def _applies(settings: dict[str, Any], key: str) -> bool:
    """The options of a plugin that is off, or of another optimizer, are no difference."""
    head, *rest = key.split(".")
    if head == "plugins" and len(rest) > 1 and rest[1] != "enabled":
        return bool(settings.get(f"plugins.{rest[0]}.enabled"))
    return key in settings or head not in ("optimizer", "schedule")
