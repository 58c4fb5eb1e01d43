"""Reads a shard a few megabytes at a time, from a disk or from any address that fsspec knows."""

import functools
import gzip
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from isotrain.data.cache import digest_of
from isotrain.data.files.columnar import arrow_records
from isotrain.data.files.decoding import BLOCK, decompressed
from isotrain.data.files.inputs import format_by_name
from isotrain.data.files.json_records import line_records
from isotrain.data.files.records import IsHeader, Records, Remark, Skip
from isotrain.data.source_api import DataItem
from isotrain.errors import Outage, UserError
from isotrain.quantities import natural_order

T = TypeVar("T")

# Stored runs' order depends on this.
PIECE_BYTES = 1 << 22
_PAUSES = (1, 3, 9)  # seconds before each further try
_STAMPS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "updated", "last_modified")


@dataclass(frozen=True)
class ShardFile:
    name: str  # a path or an address
    format: str
    encoding: str
    size: int
    stamp: str  # It changes with the content.

    def piece(self, offset: int, line: int) -> "Piece":
        return (TextPiece if self.format == "text" else Piece)(self, offset, line)


def url_files(item: DataItem, format: str, encoding: str | None) -> list[ShardFile]:
    if not item.streamed:
        raise UserError(
            f"{item.key}={item.name}: only data.train reads an address, with data.stream=true."
            " Set that, or download the files."
        )
    return shard_files(item.name, format, encoding)


def shard_files(address: str, format: str, encoding: str | None) -> list[ShardFile]:
    """A file, or those that match a glob, or the data files under a folder."""
    from fsspec.core import url_to_fs

    try:
        system, path = url_to_fs(address)
        is_glob = re.search(r"[*?\[]", path) and not system.exists(path)
        found = (system.glob if is_glob else system.find)(path, detail=True)
    except Exception as error:  # Each file system raises its own kinds.
        raise _kind(error, address)(f"{address}: cannot list it: {_cause(error)}.") from error
    files = []
    for name in sorted(found, key=lambda name: natural_order(Path(name))):
        info, kind = (
            found[name] or system.info(name),
            format_by_name(Path(name)) if format == "auto" else format,
        )
        aside = Path(name).name.lower().startswith((".", "readme", "licen", "dataset_info"))
        if info["type"] == "file" and kind and (name == path or not aside):
            stamp = next((str(info[key]) for key in _STAMPS if key in info), "")
            whole = system.unstrip_protocol(name) if "://" in address else name
            files.append(ShardFile(whole, kind, encoding or "utf-8", info["size"], stamp))
    if not files:
        raise UserError(f"{address}: no data file is there. data.format takes files of any name.")
    return files


@dataclass
class Piece:
    """Whole lines, or Parquet's row groups. `offset` counts decompressed bytes, or those groups."""

    file: ShardFile
    offset: int
    line: int
    following: tuple[int, int] | None = None  # Reading finds the next one's offset and line.

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def unit(self) -> str:
        return "row" if self.file.format == "parquet" else "line"

    def digest(self) -> str:
        return digest_of([vars(self.file), self.offset])

    def records(self, is_header: IsHeader, remark: Remark, skip: Skip | None = None) -> Records:
        if self.file.format == "parquet":
            return arrow_records(self._retried(self._row_groups), self.name, self.line)
        return line_records(self._text("surrogateescape").split("\n"), self.name, self.line, skip)

    def _text(self, errors: str) -> str:
        return self._retried(self._lines).decode(self.file.encoding, errors)

    def _lines(self) -> bytes:
        data, is_last = _reader(self.file).read(self.offset)
        if not is_last:
            self.following = self.offset + len(data), self.line + data.count(b"\n")
        return data

    def _row_groups(self) -> list[Any]:
        import pyarrow.parquet

        with _opened(self.file) as raw, pyarrow.parquet.ParquetFile(raw) as file:
            stop, size = self.offset, 0
            while stop < file.num_row_groups and size < PIECE_BYTES:
                stop, size = stop + 1, size + file.metadata.row_group(stop).total_byte_size
            table = file.read_row_groups(range(self.offset, stop), use_threads=False)
            if stop < file.num_row_groups:
                self.following = stop, self.line + len(table)
        return list(table.to_pylist(maps_as_pydicts="strict"))

    def _retried(self, read: Callable[[], T]) -> T:
        pauses = iter(_PAUSES)
        while True:
            try:
                return read()
            except Exception as error:  # Each file system raises its own kinds.
                _reader.cache_clear()
                if (pause := next(pauses, None)) is None:
                    raise _kind(error, self.file.name)(
                        f"{self.name}, from {self.unit} {self.line}: {len(_PAUSES) + 1} tries to "
                        f"read it failed: {_cause(error)}."
                    ) from error
                time.sleep(pause)


class TextPiece(Piece):
    @property
    def name(self) -> str:
        return self.file.name + f" from line {self.line}" * (self.line > 1)

    def blocks(self, remark: Remark) -> Iterator[str]:
        try:
            yield re.sub("\r\n?", "\n", self._text("strict").removeprefix("\ufeff"))
        except UnicodeError as error:
            raise UserError(
                f"{self.name}: {error}. Name its encoding with data.encoding."
            ) from None


class _Reader:
    """It stays open between pieces, since a compressed file can only be read from its start."""

    def __init__(self, file: ShardFile) -> None:
        self._file = file
        self._open()

    def _open(self) -> None:
        self._raw = _opened(self._file)
        self._stream, self._position, self._ahead = decompressed(self._raw), 0, b""

    def read(self, offset: int) -> tuple[bytes, bool]:
        """Returns the piece, and whether it is the last."""
        if offset < self._position:
            self._open()
        if offset > self._position:
            self._position, self._ahead = self._position + len(self._ahead), b""
            if self._stream is self._raw:
                self._position = self._raw.seek(offset)
        while self._position < offset:
            if not (passed := self._stream.read(min(BLOCK, offset - self._position))):
                raise EOFError("it is shorter than it was")
            self._position += len(passed)
        data = self._ahead + self._stream.read(PIECE_BYTES - len(self._ahead))
        data += self._stream.readline()
        self._position, self._ahead = offset + len(data), self._stream.read(1)
        return data, not self._ahead


_reader = functools.lru_cache(maxsize=64)(_Reader)
os.register_at_fork(after_in_child=_reader.cache_clear)  # A file's position would be shared.


def _opened(file: ShardFile) -> Any:
    from fsspec.core import url_to_fs

    system, path = url_to_fs(file.name)
    opened = system.open(path, "rb", block_size=PIECE_BYTES)
    if opened.size != file.size:
        raise ValueError("it has changed since the run began")
    return opened


def _kind(error: Exception, address: str) -> type[UserError]:
    """Waiting mends neither a missing file or package, nor a refusal, nor bad content."""
    lasting = FileNotFoundError | PermissionError | ImportError | ValueError | gzip.BadGzipFile
    return Outage if "://" in address and not isinstance(error, lasting) else UserError


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
