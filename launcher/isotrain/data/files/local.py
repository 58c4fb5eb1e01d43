"""The source `file`: a local file, a folder or a glob."""

import codecs
import glob
import re
from pathlib import Path

from isotrain.config.suggest import nearest
from isotrain.data.files.inputs import FORMATS, RecordFile, TextFile, file_input
from isotrain.data.files.listing import HIDDEN, data_files
from isotrain.data.source_api import DataItem
from isotrain.support.errors import UserError


def local_files(item: DataItem, format: str, encoding: str | None) -> list[TextFile | RecordFile]:
    if format not in ("auto", *FORMATS.values()):
        raise UserError(
            f"{item.key}: format {format} is not one of text, json, csv, tsv and parquet."
        )
    files = data_files(item, list(map(str, _files(item))), format, item.path.is_dir())
    codec = _codec(encoding) if encoding else None
    return [file_input(Path(file), format, codec) for file in files]


def _files(item: DataItem) -> list[Path]:
    key, name, path = item.key, item.name, item.path
    if path.exists():
        return _visible_files(path) if path.is_dir() else [path]
    if re.search(r"[*?\[]", name):
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)
        if files := [file for file in matches if not file.is_dir()]:
            return files
        raise UserError(f"{key}={name}: no file matches this pattern.")
    hints = [f" Did you mean {near}?"] if (near := nearest_path(path)) else []
    if "://" in item.location:
        hints.append(
            f' No installed data source is named "{name.partition(":")[0]}". Install one, or '
            "download the data first. A Hub dataset is written hf:OWNER/NAME."
        )
    elif "," in name:
        hints.append(f" For several files, write '{key}=[{name}]'.")
    elif not path.suffix and not path.is_absolute() and name.count("/") < 2:
        hints.append(f" For a Hub dataset, write hf:{name}.")
    raise UserError(f"{key}={name}: no such file or folder.{''.join(hints)}")


def _visible_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Linked folders are followed, unless they lead to a folder above, which would loop."""
    real = folder.resolve()
    try:
        children = [] if real in above else list(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: cannot read it: {error.strerror}.") from error
    files = []
    for child in children:
        if not child.name.startswith(HIDDEN):
            files += _visible_files(child, above | {real}) if child.is_dir() else [child]
    return files


def _codec(encoding: str) -> str:
    try:
        "a".encode(encoding)  # This refuses codecs that are not for text, such as base64.
        return codecs.lookup(encoding).name
    except (LookupError, UnicodeError):
        raise UserError(
            f"data.encoding={encoding} is not a known encoding, such as cp1251 or shift_jis."
        ) from None


def nearest_path(path: Path) -> Path | None:
    """Return the existing path that most resembles this one, part by part."""
    found = Path()
    for part in path.parts:
        if not (found / part).exists():
            try:
                near = nearest(part, sorted(child.name for child in found.iterdir()))
            except OSError:
                return None
            if near is None:
                return None
            part = near
        found /= part
    return found
