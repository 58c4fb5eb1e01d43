"""What every reader yields, and the limits that they share."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from isotrain.support.errors import UserError

MAX_RECORD = 32_000_000  # characters
MAX_NUMBERS = 2_000_000  # in one list of a record

Record = dict[str, Any]
Records = Iterator[tuple[int, Record]]  # each with its line, or its row where there are no lines
IsHeader = Callable[[Sequence[str]], bool]  # whether these column names fit a shape
Remark = Callable[[str], None]  # tells the user of a guess about the file
Skip = Callable[[int, str], None]  # takes a bad record's line and fault, so that reading goes on


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: this record is over the limit of {MAX_RECORD:,} characters. Check for a quote "
        "or bracket that never closes, write one record per line, or put long text in a .txt file."
    )


def too_many_numbers(where: str) -> UserError:
    return UserError(
        f"{where} holds more than {MAX_NUMBERS:,} numbers, which is the limit. Split it into rows."
    )


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalise a column's name, so that its case and spacing do not matter."""
    name = unicodedata.normalize("NFKC", name)
    visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
    return re.sub(r"[\s_-]+", "_", visible.strip()).casefold()
