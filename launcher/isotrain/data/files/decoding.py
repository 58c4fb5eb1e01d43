"""From a file's bytes to its text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from isotrain.data.files.records import MAX_RECORD, Remark, too_large
from isotrain.support.errors import UserError

BLOCK = 1 << 20
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
}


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
        raise _decoding_error(path, encoding) or UserError(f"{path}: {error}.") from error


def read_text(path: Path) -> str:
    with open_text(path, find_encoding(path, None, lambda remark: None)) as text:
        return text.read()


def find_encoding(path: Path, given: str | None, remark: Remark) -> str:
    """The first block that is not plain ASCII decides, since most encodings agree on ASCII."""
    with open_bytes(path) as stream:
        sample = stream.read(BLOCK)
        refuse_other_kinds(sample, str(path))
        if not given and sample.isascii():
            later = iter(lambda: stream.read(BLOCK), b"")
            sample = next((block for block in later if not block.isascii()), sample)
        return encoding_of(sample + stream.readline(BLOCK), given, str(path), remark)


def refuse_other_kinds(start: bytes, name: str) -> None:
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{name} is {kind}.")


def encoding_of(sample: bytes, given: str | None, name: str, remark: Remark) -> str:
    """A byte-order mark decides, then the user, and then chardet."""
    if given and not sample.startswith(_BYTE_ORDER_MARKS):
        return given
    if sample.isascii() and 0 not in sample:
        return "utf-8"
    found = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(sample),
        prefer_superset=True,
    )
    if not found["encoding"]:
        raise UserError(
            f"{name}: these bytes are not text. Isotrain reads text, JSON, JSON Lines, CSV, TSV "
            "and Parquet. If it is text, name its encoding with data.encoding."
        )
    encoding = codecs.lookup(found["encoding"]).name
    if sample.isascii() and not is_wide(encoding):
        return "utf-8"
    if not encoding.startswith("utf") and _is_damaged_utf8(sample):
        return "utf-8"  # Reading it then names the line of the bad byte.
    if not encoding.startswith("utf-8"):
        word = re.search(r"\w{0,9}[^\x00-\x7f]\w{0,9}", sample.decode(encoding, "replace"))
        example = f', as in "{word[0]}"' if word else ""
        remark(f"it is read as {encoding}{example} (data.encoding names another encoding)")
    return encoding


def is_wide(encoding: str) -> bool:
    """Whether even a line feed takes several bytes."""
    return not "a\n".encode(encoding).endswith(b"a\n")


def _is_damaged_utf8(sample: bytes) -> bool:
    """For one bad byte, chardet would give another encoding and garble all the valid letters."""
    text = sample.decode("utf-8", "replace")
    bad = text.count("\ufffd")
    valid_non_ascii = len(text) - len(text.encode("ascii", "ignore")) - bad
    return valid_non_ascii > bad / 2


def lines_of(text: IO[str], name: str) -> Iterator[str]:
    """A line past the limit of a record is refused before it is read whole."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise too_large(f"{name}, line {number}")
        yield line


def _decoding_error(path: Path, encoding: str) -> UserError | None:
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
