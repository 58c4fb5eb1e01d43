"""Reads one value of a record as text, as a structure or as token ids.

A UserError raised here, or anywhere else under a shape, is given its file and line by the caller.
"""

import ast
import datetime
import decimal
import json
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from isotrain.data.files.json_records import WrittenNumber
from isotrain.data.files.records import MAX_NUMBERS, too_many_numbers
from isotrain.data.rows import Ints
from isotrain.support.errors import UserError

_MOST_PYTHON_ITEMS = 200_000  # Python's parser takes a kilobyte for each
_MESSAGE_START = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def is_given(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}, "[]", "{}")


def as_text(value: Any, column: str) -> str:
    """Return text as it is, and a number or a truth value as it was written."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        return whole_characters(value, column)
    if is_missing(value):
        raise UserError(f'"{column}" has no value. Fill it in, or remove this record.')
    if isinstance(value, WrittenNumber):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise UserError(f'"{column}" must be text, and is {described(value)}.')


def optional_text(value: Any, column: str) -> str:
    return "" if is_blank(value) else as_text(value, column)


def whole_characters(text: str, column: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f'"{column}" holds \\u{ord(text[error.start]):04x}, which is half of a character. '
            "Remove it, or restore its other half."
        ) from None
    return text


def as_structure(value: Any, column: str) -> Any:
    """Read a list or an object, which may be saved as a string of JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        if value.count(",") <= _MOST_PYTHON_ITEMS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                # NumPy prints an array of objects without commas.
                literal = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
                return json.loads(json.dumps(literal))
        raise UserError(f'"{column}" is text that is not valid JSON: {error}.') from None


def as_list(value: Any, column: str) -> list[Any]:
    value = as_structure(value, column)
    if not isinstance(value, list | tuple):
        raise UserError(f'"{column}" must be a list, and is {described(value)}.')
    return list(value)


def messages_in(cell: Any) -> Any:
    """A table's cell as a message or a list of them, if that is what its text spells."""
    if isinstance(cell, str) and _MESSAGE_START.match(cell):
        with suppress(UserError):
            value = as_structure(cell, "")
            messages = value if isinstance(value, list) else [value]
            if all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in messages):
                return value
    return cell


def as_ids(value: Any, column: str) -> Ints:
    items = as_list(value, column)
    if len(items) > MAX_NUMBERS:
        raise too_many_numbers(f'"{column}"')
    if set(map(type, items)) - {int}:
        for item in items:
            if not _is_whole_number(item):
                raise UserError(f'"{column}" must hold whole numbers, and holds {described(item)}.')
    try:
        return np.array([int(item) for item in items], np.int64)
    except OverflowError:
        raise UserError(f'"{column}" holds a number that is too large for a token id.') from None


def _is_whole_number(item: Any) -> bool:
    if isinstance(item, str):
        return re.fullmatch(r"-?[0-9]{1,18}", item.strip()) is not None
    return type(item) is int or (isinstance(item, float) and item.is_integer())


def described(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value, default=str)[:40]
