"""The source `builtin`: data that needs no download."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any

import xxhash

from isotrain.data.files.records import Record, Remark
from isotrain.data.source_api import DataItem, RecordStream
from isotrain.support.errors import UserError


class PythonDocs:
    """The language reference that ships inside CPython."""

    name = "builtin:python-docs"
    unit = "line"

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._text().encode())

    def blocks(self, remark: Remark) -> Iterator[str]:
        yield self._text()

    @staticmethod
    def _text() -> str:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())


def _larger_digit() -> Iterator[Record]:
    """Questions with answers that a reward can check, and that a tiny model can learn."""
    for pair in permutations(range(10), 2):
        yield {"prompt": f"max{pair}=", "answer": str(max(pair))}


def builtin_text(item: DataItem, format: str, encoding: str | None) -> list[Any]:
    """Stored configs may name a format or an encoding here, though the data is not a file."""
    known: list[Any] = [PythonDocs(), RecordStream("builtin:larger-digit", _larger_digit)]
    if not (found := [data for data in known if data.name == item.name]):
        names = " or ".join(data.name for data in known)
        raise UserError(f"{item.key}={item.name}: the only built-in data is {names}.")
    return found
