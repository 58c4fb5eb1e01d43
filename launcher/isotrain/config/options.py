"""How a config key is declared: a dataclass field with its mark, its limits and its help."""

import copy
import dataclasses
import enum
from typing import Any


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
) -> Any:
    """Declare a key. Its annotation gives its type, and a `Literal` its choices."""
    metadata = {"option": OptionInfo(help, mark, minimum, maximum, above, below, per_host)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def info_of(field: dataclasses.Field[Any]) -> OptionInfo:
    info: OptionInfo = field.metadata.get("option", OptionInfo())
    return info


class Member:
    """A member of a config group, such as an optimizer."""

    def check(self, config: Any) -> list[str]:
        """Before launch: return messages that refuse the run."""
        return []
