"""The form of the files in `tables/`, which say what becomes of each of a tool's keys."""

from importlib import resources
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict


class Rule(BaseModel):
    """A value that matches none of `choices` goes to our key `to`. Without `to`, it is refused."""

    model_config = ConfigDict(extra="forbid")

    to: str | None = None
    # Maps a pattern such as `a|b*` to values for our keys. `note` and `refuse` hold a message.
    choices: dict[str, dict[str, Any]] = {}
    needs: str | None = None  # our KEY or KEY=PATTERN, without which the key has no effect
    listed: bool = False  # whether commas separate the items of a list
    note: str | None = None


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tool: str = ""
    marks: list[str] = []  # the keys that identify a file as this tool's
    sections: list[str] = []  # mappings whose keys are read as SECTION.KEY
    start: dict[str, Any] = {}  # our values, for what the tool always does
    notes: list[str] = []
    defaults: dict[str, Any] = {}  # the tool's own, where ours differ
    keys: dict[str, Rule | str] = {}  # in the order in which they are applied
    dropped: dict[str, list[str]] = {}  # patterns of keys, by reason
    refused: dict[str, list[str]] = {}  # the same; a key that is false or 0 passes


def load_table(*names: str) -> Table:
    """Merge these files' tables. A later file overrides an earlier one."""
    merged: dict[str, Any] = {}
    for name in names:
        file = resources.files(__package__) / "tables" / f"{name}.yaml"
        for part, value in yaml.safe_load(file.read_bytes()).items():
            if part in ("dropped", "refused"):
                for reason, patterns in value.items():
                    merged.setdefault(part, {}).setdefault(reason, []).extend(patterns)
            elif isinstance(value, dict):
                merged[part] = merged.get(part, {}) | value
            else:
                merged[part] = value
    return Table(**merged)
