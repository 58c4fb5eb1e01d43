"""The source `builtin`: text that needs no download."""

from collections.abc import Iterator

import xxhash

from isotrain.data.files.records import Remark
from isotrain.data.source_api import DataItem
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


def builtin_text(item: DataItem, format: str, encoding: str | None) -> list[PythonDocs]:
    """Stored configs may name a format or an encoding here, though the text is not a file."""
    if item.name != PythonDocs.name:
        raise UserError(f"{item.key}={item.name}: the only built-in data is {PythonDocs.name}.")
    return [PythonDocs()]
