"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import string
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from isotrain.errors import UserError

BLOCK = 1 << 20
WINDOWS = "cp1252"

_NO_PUNCTUATION = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_MARKED = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "utf_32": "utf-32"}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
}


@contextmanager
def open_bytes(path: Path, name: str) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed if they begin as gzip, bzip2, xz or Zstandard do."""
    try:
        with path.open("rb") as file:
            start = file.read(10)
            file.seek(0)
            stream: Any = file
            if start.startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=file)
            elif start.startswith(b"BZh") and start[4:] == b"1AY&SY":
                stream = bz2.BZ2File(file)
            elif start.startswith(b"\xfd7zXZ\x00"):
                stream = lzma.LZMAFile(file)  # noqa: SIM115 (closed with the file under it)
            elif start.startswith(b"\x28\xb5\x2f\xfd"):
                import pyarrow

                stream = io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UserError(f"{name}: the compressed file is damaged or cut short: {error}.") from error
    except OSError as error:
        raise UserError(f"{name}: cannot read it: {error.strerror or error}.") from error


@contextmanager
def open_text(path: Path, name: str, encoding: str) -> Iterator[IO[str]]:
    """The file's text, with every kind of line end read as a line feed."""
    try:
        with open_bytes(path, name) as stream:
            yield io.TextIOWrapper(stream, encoding, newline=None)
    except UnicodeError as error:
        raise _undecodable(path, name, encoding) from error


def read_text(path: Path, name: str) -> str:
    with open_text(path, name, find_encoding(path, name, None)) as text:
        return text.read()


def find_encoding(path: Path, name: str, given: str | None) -> str:
    """A byte-order mark decides, then the user, and then the first block that is not ASCII."""
    with open_bytes(path, name) as stream:
        sample = stream.read(BLOCK)
        for signature, kind in _NOT_TEXT.items():
            if sample.startswith(signature):
                raise UserError(f"{name} is {kind}.")
        if known := _MARKED.get(identify_sig_or_bom(sample)[0] or "", given):
            return known
        wide = sample[:4096].count(0) > max(1, len(sample[:4096]) / 100)  # UTF-16 has many zeros
        while not wide and sample.isascii() and (block := stream.read(BLOCK)):
            sample = block
    if wide:  # Any script may follow, so only binary data should fail.
        matches = from_bytes(sample, cp_isolation=["utf_16_le", "utf_16_be"], threshold=2)
    elif _is_mostly_utf8(sample):
        return "utf-8"
    else:  # The punctuation of code and tables would count as a sign of a wrong encoding.
        matches = from_bytes(sample.translate(_NO_PUNCTUATION), cp_isolation=[WINDOWS])
    if match := matches.best():
        return match.encoding
    raise _undecodable(path, name, "utf-8")


def _is_mostly_utf8(sample: bytes) -> bool:
    """charset_normalizer takes damaged UTF-8, and some that is sound, for Windows-1252."""
    valid = len(sample.decode("utf-8", "ignore").encode())
    return valid - len(sample.decode("ascii", "ignore")) >= len(sample) - valid


def _undecodable(path: Path, name: str, encoding: str) -> UserError:
    """Read the file again, to find the line of the first bad byte."""
    line, where = 1, f"{name}: these bytes are"
    with open_bytes(path, name) as stream:
        try:
            for text in codecs.iterdecode(iter(lambda: stream.read(BLOCK), b""), encoding):
                line += text.count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            where = f"{name}, line {line}: 0x{error.object[error.start : error.end].hex()} is"
        except UnicodeError:  # UTF-16 that was named, and has no byte-order mark
            pass
    return UserError(
        f"{where} not valid {encoding.removesuffix('-sig')}. The file is not text, is damaged, or "
        "has another encoding. Save it as UTF-8, or set data.encoding, such as cp1252 or cp1251."
    )
