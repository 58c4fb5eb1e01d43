"""Reads JSON and JSON Lines, a record at a time, whichever of the two the file's name says."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any, Self

from isotrain.data.files.decoding import BLOCK
from isotrain.data.files.records import (
    MAX_NUMBERS,
    MAX_RECORD,
    IsHeader,
    Record,
    Records,
    Skip,
    column_key,
    too_large,
    too_many_numbers,
)
from isotrain.support.errors import UserError

# Files joined with `cat` keep their byte-order marks, and DOS ends a file with Ctrl-Z.
_COMMENT = r"(?://|#|```).*"
_BETWEEN_RECORDS = re.compile(rf"(?:[\s,\ufeff\x1a\x1e]+|{_COMMENT})*+")
_TRAILING_COMMA = re.compile(r",(?=\s*[}\]])")
_STRING_OR_TRAILING_COMMA = re.compile(
    rf'("(?:[^"\\]+|\\.)*+"?|{_COMMENT})|{_TRAILING_COMMA.pattern}'
)
_ESCAPED = re.compile("[\udc80-\udcff]")
_LONGEST_LITERAL = 32


class WrittenNumber(float):
    """A number that remembers its spelling, since 1.50 as an answer is not 1.5."""

    __slots__ = ("spelling",)
    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f'the key "{key}" appears twice')
    return record


def json_records(text: IO[str], name: str, is_header: IsHeader) -> Records:
    values = _Scanner(text, name).values()
    first = list(islice(values, 2))
    if len(first) == 1:
        line, whole, in_array = first[0]
        if not in_array and (inner := _unwrapped(whole, is_header)) is not None:
            first = [(line, value, True) for value in inner]
    return _as_records(chain(first, values), name)


def line_records(lines: Iterable[str], name: str, first: int, skip: Skip | None) -> Records:
    """Parse each line alone, so that a bad one can be skipped. Bad bytes come as surrogates."""
    for line, text in enumerate(lines, first):
        # Indented JSON is refused, since skipping would keep the lines that happen to parse.
        if line == 1 and text.strip().lstrip("\ufeff") in ("[", "{", "[{"):
            raise UserError(f"{name} spreads its JSON over many lines. Write one record per line.")
        try:
            if not text.isascii() and _ESCAPED.search(text):
                raise UserError(f"{name}, line {line}: it is damaged, or has another encoding.")
            found = list(_as_records(_Scanner(io.StringIO(text), name, line).values(), name))
        except UserError as error:
            if skip is None:
                raise
            skip(line, str(error).removeprefix(name).partition(": ")[2])
        else:
            yield from found


def _as_records(values: Iterable[tuple[int, Any, bool]], name: str) -> Records:
    for line, value, _ in values:
        if isinstance(value, dict):
            yield line, value
        elif isinstance(value, str):
            yield line, {"text": value}
        elif isinstance(value, list) and value and all(map(_is_message, value)):
            yield line, {"messages": value}
        else:
            raise UserError(
                f"{name}, line {line}: a record must be an object, such as "
                f'{{"text": "..."}}, and this is {json.dumps(value)[:40]}.'
            )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(column_key(key) in ("role", "from") for key in value)


def _unwrapped(whole: Any, is_header: IsHeader) -> list[Any] | None:
    """Return the records in a lone object, such as `{"data": [...]}` or a table by columns."""
    if not isinstance(whole, dict) or not whole:
        return None
    columns = list(whole.values())
    tables = [
        column
        for column in columns
        if isinstance(column, list) and column and all(isinstance(row, dict) for row in column)
    ]
    is_record = len(whole) > 1 and is_header(list(whole))
    if len(tables) == 1 and not is_record and not any(map(_is_message, tables[0])):
        return tables[0]
    if all(
        isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
    ) and all(key.isdigit() for key in columns[0]):
        return [{name: column[key] for name, column in whole.items()} for key in columns[0]]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    firsts = [cell for column in columns for cell in column[:1]]
    # A single chat may have as many images as messages, and a sentence has a tag for each word.
    # So a text cell proves no table there.
    has_words = any(column_key(name) in ("tokens", "words") for name in whole)
    cell_types = list if has_words or any(map(_is_message, firsts)) else str | list
    if any(isinstance(cell, cell_types) for cell in firsts):
        return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


class _Scanner:
    """Walks a file's top level, and the inside of a top-level array, in bounded memory."""

    def __init__(self, text: IO[str], name: str, line: int = 1) -> None:
        self._text, self._name = text, name
        self._buffer = ""
        self._at = 0
        self._line = line
        self._fractions = 0  # in the record being read
        self._decoder = json.JSONDecoder(
            object_pairs_hook=_object, parse_float=self._fraction, strict=False
        )

    def values(self) -> Iterator[tuple[int, Any, bool]]:
        """Yield each value as (its line, the value, whether it is an item of an array)."""
        array_line = None
        while character := self._next_character():
            if character == "[" and array_line is None:
                array_line = self._line
                self._at += 1
            elif character == "]" and array_line is not None:
                array_line = None
                self._at += 1
            else:
                yield self._line, self._value(), array_line is not None
        if array_line is not None:
            raise UserError(
                f"{self._name}, line {self._line}: the file ends before the [ of line "
                f"{array_line} is closed, so it may be cut short."
            )

    def _fraction(self, spelling: str) -> WrittenNumber:
        """Fractions are slow to parse, so their limit is enforced while they are read."""
        self._fractions += 1
        if self._fractions > MAX_NUMBERS:
            raise too_many_numbers(f"{self._name}, line {self._line}: this record")
        return WrittenNumber(spelling)

    def _next_character(self) -> str:
        while True:
            gap = _BETWEEN_RECORDS.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer):
                return self._buffer[self._at]
            if not self._read_more():
                return ""

    def _value(self) -> Any:
        where = f"{self._name}, line {self._line}"
        while True:
            self._fractions = 0
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                at_edge = error.pos > len(self._buffer) - _LONGEST_LITERAL
                if at_edge or error.msg.startswith("Unterminated"):
                    if len(self._buffer) - self._at > MAX_RECORD:
                        raise too_large(where) from None
                    if self._read_more():
                        continue
                if self._blank_trailing_commas(error.pos):
                    continue
                raise UserError(f"{where}: {self._explain(error)}") from None
            except RecursionError:
                raise UserError(f"{where}: this record is nested too deeply.") from None
            except ValueError as error:
                raise UserError(f"{where}: {error}.") from None
            if end - self._at > MAX_RECORD:
                raise too_large(where)
            self._advance(end)
            return value

    def _blank_trailing_commas(self, fault: int) -> bool:
        """If the fault is a comma before a closing bracket, blank all such commas in the buffer."""
        comma = self._buffer.rfind(",", self._at, fault + 1)
        if comma < 0 or not _TRAILING_COMMA.match(self._buffer, comma):
            return False
        rest = self._buffer[self._at :]
        mended = _STRING_OR_TRAILING_COMMA.sub(lambda found: found[1] or " ", rest)
        self._buffer = self._buffer[: self._at] + mended
        return mended != rest

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._buffer.count("\n", self._at, error.pos)
        near = self._buffer[error.pos : error.pos + 30].partition("\n")[0]
        place = f"before `{near}`" if near else "where the text ends"
        if line != self._line:
            place += f" in line {line}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"this record is not valid JSON: {cause[0].lower()}{cause[1:]}, {place}."

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the retries on one long record linear in its length.
        more = self._text.read(max(BLOCK, len(self._buffer) - self._at))
        more += self._text.readline(BLOCK)  # Ending at a line keeps comments whole.
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
