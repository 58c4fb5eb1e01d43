"""Which of a folder's files or a glob's matches are data, on a disk or at a URL."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath

from isotrain.data.files.inputs import FORMATS, format_by_name
from isotrain.data.source_api import DataItem
from isotrain.support.errors import UserError
from isotrain.support.quantities import first_of, natural_order

_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(?![a-z])", re.IGNORECASE)
_ABOUT_THE_FOLDER = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
HIDDEN = (".", "~$", "__MACOSX")  # prefixes of the names of hidden files and folders


def data_files(item: DataItem, found: Sequence[str], format: str, of_folder: bool) -> list[str]:
    """The files to read, in order. The item's notes name those that are left out."""
    files = sorted(found, key=lambda name: natural_order(PurePath(name)))
    if of_folder:
        skipped = [name for name in files if not _is_data(PurePath(name), format)]
        files = [name for name in files if _is_data(PurePath(name), format)]
        if not files:
            raise UserError(
                f"{item.key}={item.name}: this folder holds no {', '.join(FORMATS)} file. "
                f"A glob such as '{item.name.rstrip('/')}/*.py' takes files of any name."
            )
        if skipped:
            item.notes.append(f"{first_of(skipped)}: not data by its name, so it is skipped.")
    if not item.held_out and (test_files := _named_as_held_out(files, of_folder)):
        files = [name for name in files if name not in test_files]
        item.notes.append(
            f"{first_of(list(test_files))}: held out by its name, so it is not trained on. Give it "
            "to data.eval, or list it by itself in data.train."
        )
    return files


def _is_data(file: PurePath, format: str) -> bool:
    known = format != "auto" or format_by_name(file) is not None
    return known and file.stem.lower() not in _ABOUT_THE_FOLDER


def _named_as_held_out(files: list[str], of_folder: bool) -> dict[str, None]:
    """Return the files whose paths have a word such as "test", unless all of them do."""
    shared = len(os.path.commonpath(files))
    names = {file: file[shared:] for file in files}
    has_splits = any(map(_TRAINING.search, names.values()))

    def is_held_out(file: str) -> bool:
        format = format_by_name(PurePath(file))
        if not (of_folder or format):  # In a glob of source code, "test" names no split.
            return False
        if has_splits or format not in ("text", None):
            return bool(_HELD_OUT.search(names[file]))
        # A document may have such a word in its title, as dev-guide.md does.
        return any(map(_HELD_OUT.fullmatch, PurePath(names[file]).with_suffix("").parts))

    found = dict.fromkeys(file for file in files if names[file] and is_held_out(file))
    return found if len(found) < len(files) else {}
