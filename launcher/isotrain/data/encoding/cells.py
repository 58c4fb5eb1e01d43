"""Lists and numbers in a table's cells, as people, spreadsheets and libraries write them."""

import ast
import math
import re
from contextlib import suppress
from typing import Any

from isotrain.data.encoding.values import is_missing
from isotrain.support.errors import UserError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"{_QUOTED}|[^\s,]+")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({}\d{{3}})+"


def list_in(value: Any, separator: str | None = None) -> list[Any] | None:
    """A list, also as the text that JSON, Python, numpy or a database makes of one."""
    if isinstance(value, dict):
        raise UserError("a value is an object. Give a text, a number or a list of them.")
    if isinstance(value, list):
        return value
    text = "" if is_missing(value) else str(value).strip()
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
