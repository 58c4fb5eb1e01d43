"""What a label's value stands for, as people, spreadsheets and libraries write it."""

import ast
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

from isotrain import UserError

TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

_MISSING = re.compile(r"NA|N/A|n/a|<NA>|NaN|nan|NULL|null|None|\\N|#[A-Z/0]+[!?]|#N/A")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"{_QUOTED}|[^\s,]+")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({}\d{{3}})+"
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


def list_in(value: Any, separator: str | None = None) -> list[Any] | None:
    """A list, also as the text that JSON, Python, numpy or a database makes of one."""
    if isinstance(value, dict):
        raise UserError("the label is an object. Give a name, a number or a list of names.")
    if isinstance(value, list):
        return value
    text = "" if _is_null(value) else str(value).strip()
    items = _bracketed(_NUMPY_SCALAR.sub(r"\1", text))
    if items is not None or not separator:
        return items
    return [part for part in map(str.strip, text.split(separator)) if part]


def _bracketed(text: str) -> list[Any] | None:
    if text[:1] + text[-1:] not in ("[]", "()", "{}"):
        return None
    words = _ITEM.findall(inner := text[1:-1])
    if "..." in words:
        raise UserError("numpy has cut this list short with `...`. Save it with tolist() first.")
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        items = [{"true": True, "false": False}.get(word, word) for word in words]
        items = [ast.literal_eval(item) if isinstance(item, str) else item for item in items]
        if text[0] != "(" or "," in inner:
            return items
    # One bare word in brackets, such as [deleted], is a name.
    if "," not in inner or text[0] == "(":
        return None
    return [part.strip() for part in inner.split(",")]


def has_either_mark(value: Any) -> bool:
    return isinstance(value, str) and bool(_EITHER_MARK.fullmatch(value.strip()))


def number_in(value: Any, decimal: str = "auto") -> float | None:
    """None if the value is not a number. With `auto`, a lone point or comma begins the fraction."""
    text = re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", str(value).strip()).replace("−", "-")  # noqa: RUF001
    scale = 1
    if text.endswith("%"):
        scale, text = 100, text[:-1].rstrip()
    if decimal == "auto" or not isinstance(value, str):
        last = max(".,", key=text.rfind)
        decimal = last if text.count(last) < 2 else ".,".replace(last, "")
    thousands = ".,".replace(decimal, "")
    whole, mark, fraction = text.partition(decimal)
    if re.fullmatch(_GROUPED.format(re.escape(thousands)), whole):
        whole = whole.replace(thousands, "")
    with suppress(ValueError):
        if thousands not in whole + fraction and "_" not in text:
            number = float(f"{whole}.{fraction}" if mark else whole) / scale
            return number if math.isfinite(number) else None
    return None


def flags_in(items: list[Any]) -> list[float] | None:
    """The list as a value from 0 to 1 for each class, if it can be that."""
    numbers = [TRUTHS.get(name_of(item), number_in(item)) for item in items]
    fitting = [float(number) for number in numbers if number is not None and 0 <= number <= 1]
    return fitting if len(fitting) == len(items) > 1 else None
