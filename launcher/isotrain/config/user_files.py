"""Imports the Python files that a config names, as `FILE.py` or `FILE.py:NAME`."""

import hashlib
import re
import sys
import types
from pathlib import Path

from isotrain.config.text import read_path

INPUTS = "inputs"  # a run's folder for what `isotrain.train` was given as Python objects

_NAMED_FILE = re.compile(r"(.+\.py)(?::(\w+))?")
_INPUT = re.compile(rf"(?:.*/)?{INPUTS}/([a-z]+-[0-9a-f]{{16}}[\w.]*)(:\w+)?")


def file_and_name(text: str) -> tuple[Path, str | None] | None:
    """None if the text names no Python file."""
    match = _NAMED_FILE.fullmatch(text)
    return (read_path(match[1]), match[2]) if match else None


def without_folder(text: str) -> str:
    """Code belongs to a run by its content, so its folder is no part of its name."""
    return Path(text).name if file_and_name(text) else text


def import_file(file: Path, source: bytes | None = None) -> types.ModuleType:
    """The module is named by its content, so that a long-lived process sees an edit."""
    path, source = str(file.absolute()), file.read_bytes() if source is None else source
    name = "isotrain_local_" + hashlib.sha256(path.encode() + source).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(__file__=path, __source__=source)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_input(name: str) -> bool:
    """Whether `isotrain.train` gives its inputs such names."""
    return bool(_INPUT.fullmatch(f"{INPUTS}/{name}"))


def without_inputs_folder(text: str) -> str:
    """Such a file is named by its content, and its folder follows from the run's."""
    return Path(text).name if _INPUT.fullmatch(text) else text


def own_input(text: str, folder: Path) -> str:
    """Find such a file in this run's `inputs/`. Any other value is returned as it is."""
    match = _INPUT.fullmatch(text)
    if match and (own := folder / INPUTS / match[1]).exists():
        return f"{own}{match[2] or ''}"
    return text
