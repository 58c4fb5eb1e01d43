"""Reads a shard a few megabytes at a time, from a disk or from any address that fsspec knows."""

import functools
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from isotrain.data.files.columnar import BATCH_ROWS, arrow_records, rows_of
from isotrain.data.files.decoding import (
    BLOCK,
    decompressed,
    encoding_of,
    is_wide,
    refuse_other_kinds,
)
from isotrain.data.files.json_records import line_records
from isotrain.data.files.records import MAX_RECORD, IsHeader, Records, Remark, Skip, too_large
from isotrain.data.files.shard_files import ShardFile, read_error
from isotrain.support.digests import digest_of
from isotrain.support.errors import UserError

T = TypeVar("T")

# Stored runs' order depends on this.
PIECE_BYTES = 1 << 22
_PAUSES = (1, 3, 9)  # seconds before each further try
_LONGEST_LINE = 4 * MAX_RECORD  # bytes, of which a character takes up to four


@dataclass
class Piece:
    """A few megabytes of a shard: whole lines, or whole row groups of a Parquet file.

    `offset` counts decompressed bytes (characters in UTF-16 or UTF-32), or row groups.
    """

    file: ShardFile
    offset: int
    line: int
    following: tuple[int, int] | None = None  # the next piece's offset and line, after reading

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def unit(self) -> str:
        return "row" if self.file.format == "parquet" else "line"

    def digest(self) -> str:
        file = self.file
        # The hash from the run's start is a valid key only if a later change would be noticed.
        is_watched = file.is_local or file.has_checksum
        content = file.content if file.content and is_watched else [file.name, file.stamp]
        return digest_of([content, file.format, file.encoding, self.offset])

    def records(self, is_header: IsHeader, remark: Remark, skip: Skip | None = None) -> Records:
        if self.file.format == "parquet":
            return arrow_records(rows_of(self._retried(self._row_groups)), self.name, self.line)
        lines = self._text("surrogateescape", remark).split("\n")
        return line_records(lines, self.name, self.line, skip)

    def _text(self, errors: str, remark: Remark) -> str:
        data = self._retried(lambda: self._lines(remark))
        if isinstance(data, bytes):
            data = data.decode(encoding_of(data, self.file.encoding, self.name, remark), errors)
        return re.sub("\r\n?", "\n", data) if "\r" in data else data

    def _lines(self, remark: Remark) -> bytes | str:
        data, is_last = _reader(self.file).read(self.offset)
        if isinstance(data, str):
            remark(f"it is read as {_reader(self.file).encoding}")
        line_end: Any = "\n" if isinstance(data, str) else b"\n"
        line = self.line + data.count(line_end)
        if not is_last and not data.endswith(line_end) and self.file.format != "text":
            raise too_large(f"{self.name}, line {line}")
        if not is_last:
            self.following = self.offset + len(data), line
        return data

    def _row_groups(self) -> Any:
        import pyarrow.parquet

        with self.file.open() as raw, pyarrow.parquet.ParquetFile(raw) as file:
            stop, size = self.offset, 0
            while stop < file.num_row_groups and size < PIECE_BYTES:
                stop, size = stop + 1, size + file.metadata.row_group(stop).total_byte_size
            table = file.read_row_groups(range(self.offset, stop), use_threads=False)
            if stop < file.num_row_groups:
                self.following = stop, self.line + len(table)
        return table.to_batches(BATCH_ROWS)

    def _retried(self, read: Callable[[], T]) -> T:
        pauses = iter(_PAUSES)
        while True:
            try:
                found = read()
                self.file.check_unchanged()
                return found
            except UserError:
                _reader.cache_clear()
                raise
            except Exception as error:  # Each file system raises its own kinds.
                _reader.cache_clear()
                if (pause := next(pauses, None)) is None:
                    where = f"{self.name}, from {self.unit} {self.line}"
                    what = f"{where}: {len(_PAUSES) + 1} tries to read it failed"
                    raise read_error(error, self.file.name, what) from error
                time.sleep(pause)


class TextPiece(Piece):
    @property
    def name(self) -> str:
        return f"{self.file.name} from line {self.line}" if self.line > 1 else self.file.name

    def blocks(self, remark: Remark) -> Iterator[str]:
        try:
            yield self._text("strict", remark).removeprefix("\ufeff")
        except UnicodeError as error:
            raise UserError(
                f"{self.name}: {error}. Name its encoding with data.encoding."
            ) from None


class _Reader:
    """Keeps a shard open between pieces, since a compressed file can only be read from its start.

    It reads bytes, or characters in an encoding such as UTF-16, whose line feed is several bytes.
    """

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        with file.open() as raw:
            start = decompressed(raw).read(4096)
        refuse_other_kinds(start, file.name)
        self.encoding = encoding_of(start, file.encoding, file.name, lambda remark: None)
        self._open()

    def _open(self) -> None:
        self._raw = self._file.open()
        self._stream, self._position = decompressed(self._raw), 0
        if is_wide(self.encoding):
            self._stream = io.TextIOWrapper(self._stream, self.encoding, newline=None)
        self._ahead = self._stream.read(0)

    def read(self, offset: int) -> tuple[Any, bool]:
        """Returns the piece, and whether it is the last. Only an overlong line is cut."""
        if offset < self._position:
            self._open()
        if offset > self._position:
            self._position, self._ahead = self._position + len(self._ahead), self._ahead[:0]
            if self._stream is self._raw:
                self._position = self._raw.seek(offset)
        while self._position < offset:
            if not (passed := self._stream.read(min(BLOCK, offset - self._position))):
                raise EOFError("it is shorter than it was")
            self._position += len(passed)
        data = self._ahead + self._stream.read(PIECE_BYTES - len(self._ahead))
        longest_line = MAX_RECORD if self._file.format == "text" else _LONGEST_LINE
        data += self._stream.readline(longest_line)
        self._ahead = self._stream.read(1)
        # A line that was cut must not end within a UTF-8 character.
        while isinstance(data, bytes) and b"\x80" <= self._ahead < b"\xc0" and data[-1:] != b"\n":
            data, self._ahead = data + self._ahead, self._stream.read(1)
        self._position = offset + len(data)
        return data, not self._ahead


_reader = functools.lru_cache(maxsize=64)(_Reader)
os.register_at_fork(after_in_child=_reader.cache_clear)  # A fork shares its parent's file offsets.
