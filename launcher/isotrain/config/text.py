"""Reads values from text. Unquoted text stays as typed until its key's type is known."""

import math
import os
import re
from pathlib import Path
from typing import Any

from isotrain.support.errors import UserError

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)")
_FLOAT = re.compile(r"[-+]?(((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[0-9]+e[-+]?[0-9]+)")
_WORDS = {"true": True, "false": False, ".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
MOST_DEPTH = 40  # of nested lists, mappings and keys
TOO_DEEP = f"is nested more than {MOST_DEPTH} levels deep, which is the limit. Flatten it."
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


class Unquoted(str):
    """Text that may stand for a number, a truth value, a list or a mapping."""


def read_scalar(text: str) -> Any:
    """Return the number or truth value that `text` plainly is, or else the text."""
    lower = text.lower()
    if lower in _WORDS:
        return _WORDS[lower]
    if _INTEGER.fullmatch(lower):
        return int(lower)
    return float(lower) if _FLOAT.fullmatch(lower) else str(text)


def read_untyped(value: Any) -> Any:
    """Convert a value whose key has no declared type."""
    value = read_brackets(value)
    if isinstance(value, dict):
        return {key: read_untyped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [read_untyped(item) for item in value]
    return read_scalar(value) if isinstance(value, Unquoted) else value


def read_path(text: str) -> Path:
    """As in a shell, `~name` stays if there is no such user. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_word(text: str) -> str | None:
    """Read one value of the command line, removing the quotes that enclose all of it."""
    if len(text) >= 2 and text[0] in "'\"" and _end_of(text, 0) == len(text) - 1:
        return text[1:-1].replace("\\" + text[0], text[0])
    return None if text.lower() == "null" else Unquoted(text)


def read_brackets(value: Any) -> Any:
    """Read `[a,b]` and `{a:1,b:2}`. Anything else, such as the glob `[ab]*.txt`, is kept."""
    if not isinstance(value, Unquoted) or value[:1] not in ("[", "{"):
        return value
    if _end_of(value, 0) != len(value) - 1:
        return value
    items = [item for item in split_commas(value[1:-1]) if item]
    if value[0] == "[":
        return [read_word(item) for item in items]
    pairs = [item.partition(":") for item in items]
    if not all(colon for _, colon, _ in pairs):
        return value
    return {key.strip().strip("'\""): read_word(item.strip()) for key, _, item in pairs}


def split_commas(text: str) -> list[str]:
    """Split at the commas that stand outside all brackets and quotes."""
    parts, start, index = [], 0, 0
    while index < len(text):
        if text[index] == ",":
            parts.append(text[start:index].strip())
            start = index + 1
        elif _opens(text, index):
            index = _end_of(text, index) or index
        index += 1
    return [*parts, text[start:].strip()]


def _opens(text: str, index: int) -> bool:
    if text[index] in "'\"":  # an apostrophe inside a word is no quote
        return text[:index].rstrip()[-1:] in ("", ",", ":", "[", "{", "(")
    return text[index] in _CLOSERS


def _end_of(text: str, start: int) -> int | None:
    """Return where the quote or bracket at `start` closes."""
    closers = [_CLOSERS.get(text[start], text[start])]
    for index in range(start + 1, len(text)):
        quoted = closers[-1] in "'\""
        # A quote that is escaped, or is an apostrophe before a letter, closes nothing.
        is_literal = quoted and (text[index - 1] == "\\" or text[index + 1 : index + 2].isalpha())
        if text[index] == closers[-1] and not is_literal:
            closers.pop()
            if not closers:
                return index
        elif not quoted and _opens(text, index):
            closers.append(_CLOSERS.get(text[index], text[index]))
            if len(closers) > MOST_DEPTH:
                raise UserError(f"{text[:20]}... {TOO_DEEP}")
    return None
