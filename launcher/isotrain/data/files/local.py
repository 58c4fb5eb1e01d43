"""The source `file`: a local file, a folder or a glob."""

import codecs
import glob
import os
import re
from pathlib import Path

from isotrain.config.suggest import nearest
from isotrain.data.files.inputs import FORMATS, RecordFile, TextFile, file_input, format_by_name
from isotrain.data.source_api import DataItem
from isotrain.errors import UserError
from isotrain.quantities import first_of, natural_order

_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(?![a-z])", re.IGNORECASE)
_ABOUT_THE_FOLDER = {"readme", "license", "licence", "dataset_info", "dataset_infos"}


def local_files(item: DataItem, format: str, encoding: str | None) -> list[TextFile | RecordFile]:
    if format not in ("auto", *FORMATS.values()):
        raise UserError(
            f"{item.key}: format {format} is not one of text, json, csv, tsv and parquet."
        )
    files, codec = _files(item, format), _codec(encoding) if encoding else None
    if not item.held_out and (test_files := _named_as_held_out(files, item.path.is_dir())):
        files = [file for file in files if str(file) not in test_files]
        item.notes.append(
            f"{first_of(list(test_files))}: held out by its name, so it is not trained on. Give it "
            "to data.eval, or list it by itself in data.train."
        )
    return [file_input(file, format, codec) for file in files]


def _files(item: DataItem, format: str) -> list[Path]:
    key, name, path = item.key, item.name, item.path
    if path.is_dir():
        files = sorted(_visible_files(path), key=natural_order)
        data = [file for file in files if _is_data(file, format)]
        if not data:
            raise UserError(
                f"{key}={name}: this folder holds no {', '.join(FORMATS)} file. "
                f"A glob such as '{path / '*.py'}' takes files of any name."
            )
        if skipped := [str(file) for file in files if not _is_data(file, format)]:
            item.notes.append(f"{first_of(skipped)}: not data by its name, so it is skipped.")
        return data
    if path.exists():
        return [path]
    if re.search(r"[*?\[]", name):
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)
        if files := sorted((file for file in matches if not file.is_dir()), key=natural_order):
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
    """Linked folders are followed, unless they lead back up."""
    real = folder.resolve()
    try:
        children = [] if real in above else list(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: cannot read it: {error.strerror}.") from error
    files = []
    for child in children:
        if not child.name.startswith((".", "~$", "__MACOSX")):
            files += _visible_files(child, above | {real}) if child.is_dir() else [child]
    return files


def _is_data(file: Path, format: str) -> bool:
    known = format != "auto" or format_by_name(file) is not None
    return known and file.stem.lower() not in _ABOUT_THE_FOLDER


def _named_as_held_out(files: list[Path], of_folder: bool) -> dict[str, None]:
    """Return the files whose paths have a word such as "test", unless all of them do."""
    shared = len(os.path.commonpath(files))
    names = {file: str(file)[shared:] for file in files}
    has_splits = any(map(_TRAINING.search, names.values()))

    def is_held_out(file: Path) -> bool:
        if not (of_folder or format_by_name(file)):  # Source code's tests are no split.
            return False
        if has_splits or format_by_name(file) not in ("text", None):
            return bool(_HELD_OUT.search(names[file]))
        # A document may have such a word in its title, as dev-guide.md does.
        return any(map(_HELD_OUT.fullmatch, Path(names[file]).with_suffix("").parts))

    found = dict.fromkeys(str(file) for file in files if names[file] and is_held_out(file))
    return found if len(found) < len(files) else {}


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
