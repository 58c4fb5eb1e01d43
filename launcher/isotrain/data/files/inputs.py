"""A file as an input: its format, its digest and its reader."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from isotrain.data.cache import file_digest
from isotrain.data.files.columnar import parquet_records
from isotrain.data.files.decoding import BLOCK, WINDOWS, find_encoding, open_bytes, open_text
from isotrain.data.files.json_records import json_records, line_records
from isotrain.data.files.records import IsHeader, Records, Remark, Skip
from isotrain.data.files.tables import table_records
from isotrain.errors import UserError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")


def format_by_name(path: Path) -> str | None:
    named = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return FORMATS.get(named.suffix.lower())


def _format_by_content(path: Path) -> str:
    with open_bytes(path) as stream:
        start = stream.read(BLOCK)
    if start.startswith(b"PAR1"):
        return "parquet"
    return "json" if _starts_as_json_lines(start.decode("utf-8-sig", "replace")) else "text"


def _starts_as_json_lines(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


@dataclass(frozen=True)
class _File:
    path: Path
    format: str
    encoding: str | None
    format_chosen: bool

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def unit(self) -> str:
        return "row" if self.format == "parquet" else "line"

    def digest(self) -> str:
        return file_digest(self.path, f"{self.format} {self.format_chosen} {self.encoding}\n")

    def _find_encoding(self, remark: Remark) -> str:
        encoding = find_encoding(self.path, self.encoding)
        if encoding == WINDOWS and not self.encoding:
            remark("it is not UTF-8, and is read as Windows-1252 (data.encoding names another)")
        return encoding


class TextFile(_File):
    def blocks(self, remark: Remark) -> Iterator[str]:
        with open_text(self.path, self._find_encoding(remark)) as text:
            block = text.read(BLOCK)
            if not self.format_chosen and _starts_as_json_lines(block):
                remark("it looks like JSON Lines, but is read as text (see data.format)")
            while block:
                yield block
                block = text.read(BLOCK)


class RecordFile(_File):
    def records(self, is_header: IsHeader, remark: Remark, skip: Skip | None = None) -> Records:
        if self.format == "parquet":
            yield from parquet_records(self.path)
            return
        if skip and self.format == "json" and {".jsonl", ".ndjson"} & set(self.path.suffixes):
            encoding = "utf-8"
            with suppress(UserError):  # The damage is found line by line.
                encoding = self._find_encoding(remark)
            with open_text(self.path, encoding, "surrogateescape") as text:
                yield from line_records(text, self.name, 1, skip)
            return
        encoding = self._find_encoding(remark)
        if self.format == "json":
            with open_text(self.path, encoding) as text:
                yield from json_records(text, self.name, is_header)
        else:
            yield from table_records(self.path, encoding, is_header, remark)


def file_input(path: Path, format: str, encoding: str | None) -> TextFile | RecordFile:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save its content to a file first.")
    chosen = format != "auto"
    if not chosen:
        format = format_by_name(path) or _format_by_content(path)
    kind = TextFile if format == "text" else RecordFile
    return kind(path, format, encoding, chosen)
