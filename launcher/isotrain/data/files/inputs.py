"""A file as an input: its format, its digest and its reader."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from isotrain.config.sections.task import Task
from isotrain.data.files.columnar import parquet_records
from isotrain.data.files.decoding import (
    BLOCK,
    find_encoding,
    lines_of,
    open_bytes,
    open_text,
    refuse_other_kinds,
)
from isotrain.data.files.delimited import has_header, table_records
from isotrain.data.files.json_records import json_records, line_records
from isotrain.data.files.records import IsHeader, Records, Remark, Skip
from isotrain.support.digests import digest_of, file_digest
from isotrain.support.errors import UserError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".conll", ".conllu"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")


def format_by_name(path: PurePath) -> str | None:
    named = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return FORMATS.get(named.suffix.lower())


def _format_by_content(path: Path) -> str:
    with open_bytes(path) as stream:
        start = stream.read(BLOCK)
    refuse_other_kinds(start, str(path))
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
        return digest_of([file_digest(self.path), self.format, self.format_chosen, self.encoding])


class TextFile(_File):
    def blocks(self, remark: Remark) -> Iterator[str]:
        with open_text(self.path, find_encoding(self.path, self.encoding, remark)) as text:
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
        encoding = find_encoding(self.path, self.encoding, remark)
        if skip and self.format == "json" and {".jsonl", ".ndjson"} & set(self.path.suffixes):
            with open_text(self.path, encoding, "surrogateescape") as text:
                yield from line_records(lines_of(text, self.name), self.name, 1, skip)
        elif self.format == "json":
            with open_text(self.path, encoding) as text:
                yield from json_records(text, self.name, is_header)
        else:
            yield from table_records(self.path, encoding, is_header, remark)


@dataclass(frozen=True)
class _TaskRecords(_File):
    task: Task

    def records(self, is_header: IsHeader, remark: Remark, skip: Skip | None = None) -> Records:
        encoding = find_encoding(self.path, self.encoding, remark)
        if self.format == "tsv" and has_header(self.path, encoding, is_header):
            yield from table_records(self.path, encoding, is_header, remark)
            return
        with open_text(self.path, encoding) as text:
            try:
                yield from self.task.records_in(lines_of(text, self.name))
            except UserError as error:
                is_named = str(error).startswith(self.name)
                raise error if is_named else UserError(f"{self.name}: {error}") from None


def as_read_by(task: Task, file: Any) -> Any:
    """A task may find records in the lines of a text file, or of a TSV file without a header."""
    is_records = task.reads_lines and isinstance(file, _File) and file.format in ("text", "tsv")
    return _TaskRecords(**vars(file), task=task) if is_records else file


def file_input(path: Path, format: str, encoding: str | None) -> TextFile | RecordFile:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save its content to a file first.")
    chosen = format != "auto"
    if not chosen:
        format = format_by_name(path) or _format_by_content(path)
    kind = TextFile if format == "text" else RecordFile
    return kind(path, format, encoding, chosen)
