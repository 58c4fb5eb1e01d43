"""How a config key is declared: a dataclass field with its mark, its limits and its help."""

import copy
import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.config.user_files import import_file


class Mark(enum.Enum):
    """What changing a key changes."""

    MEANING = "meaning"  # the result
    LAYOUT = "layout"  # speed and memory
    NEITHER = "neither"  # logging and saving


@dataclasses.dataclass(frozen=True)
class OptionInfo:
    help: str = ""
    mark: Mark | None = None  # Without one, a key takes its plugin's mark, or else MEANING.
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    per_host: bool = False  # may differ between the hosts of one run
    content: bool | Sequence[str] = False
    part_of: str = ""


def option(
    default: Any,
    help: str,
    *,
    mark: Mark | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
    per_host: bool = False,
    content: bool | Sequence[str] = False,
    part_of: str = "",
) -> Any:
    """Declare a key. Its annotation gives its type, and a `Literal` its choices.

    With `content`, the key names files or folders that the run reads. A resume then checks their
    content, and not their path. A list of glob patterns chooses among a folder's files. `part_of`
    is for the core's keys: it names the input, such as "model", whose loader computes the digest.
    """
    info = OptionInfo(help, mark, minimum, maximum, above, below, per_host, content, part_of)
    metadata = {"option": info}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def info_of(field: dataclasses.Field[Any]) -> OptionInfo:
    return field.metadata.get("option", OptionInfo())


def key_fields(section: Any) -> list[dataclasses.Field[Any]]:
    """The fields of a dataclass that are config keys: all but those with `init=False`."""
    return [field for field in dataclasses.fields(section) if field.init]


class Member:
    """A member of a config group, such as an optimizer."""

    def check(self, config: Any) -> list[str]:
        """Before launch: return messages that refuse the run."""
        return []

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class from a file travels with its source, so the ranks run what was checked."""
        if loaded_from := vars(type(self)).get("_loaded_from"):
            return _blank_member, loaded_from, vars(self)
        return super().__reduce_ex__(protocol)


def _blank_member(file: Path, source: bytes, name: str) -> Member:
    kind = getattr(import_file(file, source), name)
    kind._loaded_from = file, source, name
    return object.__new__(kind)
