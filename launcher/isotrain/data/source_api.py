"""What a data source is given, and what it returns.

A source is a function in the entry-point group `isotrain.source`. It takes a `DataItem`, and
returns that item's inputs. Its other parameters are the keys that such an item may have.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from isotrain.data.files.records import IsHeader, Record, Records, Remark, Skip
from isotrain.support.errors import IsotrainError, PluginError, UserError


@dataclass(frozen=True)
class DataItem:
    """One item of `data.train` or `data.eval`."""

    key: str  # such as "data.train"
    name: str  # as the user wrote it
    location: str  # the name without its leading `SOURCE:` or `SOURCE://`
    notes: list[str] = field(default_factory=list)  # A source may add lines for the user.
    streamed: bool = False
    # The commits of Hub datasets, by `NAME@REVISION`. All the items of a run share it.
    commits: dict[str, str] = field(default_factory=dict)

    @property
    def held_out(self) -> bool:
        return self.key != "data.train"

    @property
    def path(self) -> Path:
        path = Path(self.location)
        return path.expanduser() if self.location[:2] in ("~", "~/") else path


@dataclass(frozen=True)
class RecordStream:
    """An input made from a function, which must give the same records each time it is called."""

    name: str
    read: Callable[[], Iterable[Record]]
    unit: str = "row"

    def digest(self) -> str:
        """Hash the content, for the cache. Leave out where it is."""
        digest = xxhash.xxh3_128()
        for _, record in self._numbered():
            digest.update(json.dumps(record, default=str).encode())
        return digest.hexdigest()

    def records(self, is_header: IsHeader, remark: Remark, skip: Skip | None = None) -> Records:
        return self._numbered()

    def _numbered(self) -> Records:
        number = 1
        try:
            for record in self.read():
                if not isinstance(record, Mapping):
                    raise TypeError(f"a record must be a dict, and not a {type(record).__name__}")
                yield number, dict(record)
                number += 1
        except UserError as error:
            raise UserError(f"{self.name}, {self.unit} {number}: {error}") from None
        except IsotrainError:
            raise
        except Exception as error:
            raise PluginError(
                f"{self.name}, {self.unit} {number}: its data source failed: "
                f"{type(error).__name__}: {error}"
            ) from error
