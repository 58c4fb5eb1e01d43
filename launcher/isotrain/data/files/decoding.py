"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import string
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from isotrain.errors import UserError

BLOCK = 1 << 20
WINDOWS = "cp1252"

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
}
# Accents, curly quotes and emoji in UTF-8. In Windows-1252 they would be nonsense such as "Ã©".
_SURELY_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xe8\xef][\x80-\xbf]{2}|\xf0\x9f")
_CONTROL_BYTES = re.compile(rb"(?:[^\x00-\x06\x10-\x19]*+[\x00-\x06\x10-\x19]){100}")
_HIGH_RUNS = re.compile(rb"[\x80-\xff]+")
# Signs and capitals of Windows-1252 that are letters in Mac Roman, DOS and Central European text.
_SIGN_IN_WORD = re.compile(
    rb"[a-z][\x82-\x8a\x8e\x9f\xb3\xb9\xbf][a-z]|[a-z]{2}[\x82\x83\x88\x8a\x8e\x9f]"
    rb"|[a-z]\xd5(?:s|t|ll|re|ve)\b"
)


def decompressed(file: Any) -> Any:
    """The file itself, unless its bytes begin as gzip, bzip2, xz or Zstandard do."""
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        return bz2.BZ2File(file)
    if start.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    return file


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield decompressed(file)
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UserError(f"{path}: the compressed file is damaged or cut short: {error}.") from error
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror or error}.") from error


@contextmanager
def open_text(path: Path, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """Open the file's text, with every kind of line end read as a line feed."""
    try:
        with open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, encoding, errors, newline=None)
    except UnicodeError as error:
        raise _refusal(path, encoding) or UserError(f"{path}: {error}.") from error


def read_text(path: Path) -> str:
    with open_text(path, find_encoding(path, None)) as text:
        return text.read()


def find_encoding(path: Path, given: str | None) -> str:
    """A byte-order mark decides; then the user; then UTF-8, if all of the file is that."""
    with open_bytes(path) as stream:
        start = stream.read(4096)
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {kind}.")
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    if given:
        return given
    if start.count(0) > max(1, len(start) / 100) or _CONTROL_BYTES.match(start):
        return _unmarked_utf16(start, path)
    refusal = _refusal(path, "utf-8")
    if refusal and not _reads_as_windows(path):
        raise refusal
    return WINDOWS if refusal else "utf-8"


def _unmarked_utf16(start: bytes, path: Path) -> str:
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 16 and min(even, odd) <= max(even, odd) / 16:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if not re.search("[\x00-\x08]", start.decode(encoding, "replace")):
            return encoding
    line = start.count(b"\n", 0, max(0, start.find(0))) + 1
    raise UserError(
        f"{path}, line {line}: these bytes are not text. Isotrain reads text, JSON, "
        "JSON Lines, CSV, TSV and Parquet. If it is text, name its encoding with data.encoding."
    )


def _reads_as_windows(path: Path) -> bool:
    """Tell whether the file is Western text, and not damaged UTF-8 or another alphabet."""
    high = letters = signs = 0
    words: set[bytes] = set()  # Another alphabet's words have no ASCII letter in them.
    with open_bytes(path) as stream:
        while block := stream.read(BLOCK):
            if _SURELY_UTF8.search(block) or re.search(rb"[\x81\x8d\x8f\x90\x9d]", block):
                return False
            runs = _HIGH_RUNS.findall(block)
            high += sum(map(len, runs))
            letters += len(block) - len(block.translate(None, string.ascii_letters.encode()))
            signs += len(_SIGN_IN_WORD.findall(block))
            words.update(run for run in runs if len(set(run)) > 3)
            if len(words) > 3 and len(words) > high / 200:
                return False
    return not (words and high > letters) and signs <= high / 20


def _refusal(path: Path, encoding: str) -> UserError | None:
    """Decode the whole file. If that fails, return an error that names the line and the bytes."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        with open_bytes(path) as stream:
            while block := stream.read(BLOCK):
                line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
        return None
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        fault = error.object[error.start : error.end]
    except UnicodeError:  # UTF-16 was named, and there is no byte-order mark.
        fault = block[:2]
    return UserError(
        f"{path}, line {line}: 0x{fault.hex()} is not valid {encoding.removesuffix('-sig')}. "
        "The file is damaged, mixes encodings or has another one. Save it as UTF-8, or name its "
        "encoding, as in data.encoding=cp1251."
    )
