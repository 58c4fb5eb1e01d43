"""What a label's value stands for, as people, spreadsheets and libraries write it."""

import re
import unicodedata
from typing import Any

from isotrain import number_in

TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

_MISSING = re.compile(r"NA|N/A|n/a|<NA>|NaN|nan|NULL|null|None|\\N|#[A-Z/0]+[!?]|#N/A")
# A mark before exactly three digits may be a thousands separator or a decimal mark.
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def name_of(value: Any) -> str:
    """A label has one name in every format, so 1, 1.0 and "1" are alike, as are True and "true"."""
    if _is_null(value):
        return ""
    name = str(value).strip()
    if re.fullmatch(r"[-+]?\d+\.0{0,2}", name):
        return str(int(name.partition(".")[0]))
    return name.lower() if name.lower() in ("true", "false") else name


def _is_null(value: Any) -> bool:
    return value is None or value != value  # Only NaN differs from itself.


def folded(name: str) -> str:
    """The name, normalised in case, spaces and Unicode form, and without a final full stop."""
    text = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"(?<=[^\W\d])\.$", "", text)


def may_be_missing(name: str) -> bool:
    return bool(_MISSING.fullmatch(name))


def has_either_mark(value: Any) -> bool:
    return isinstance(value, str) and bool(_EITHER_MARK.fullmatch(value.strip()))


def flags_in(items: list[Any]) -> list[float] | None:
    """The list as a value from 0 to 1 for each class, if it can be that."""
    numbers = [TRUTHS.get(name_of(item), number_in(item)) for item in items]
    fitting = [float(number) for number in numbers if number is not None and 0 <= number <= 1]
    return fitting if len(fitting) == len(items) > 1 else None
