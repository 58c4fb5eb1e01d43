"""What `data.train` and `data.eval` name: files, globs, folders and Hub datasets."""

import codecs
import difflib
import glob
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.config.sections.data import DataConfig
from isotrain.data.files import hub
from isotrain.data.files.inputs import (
    FORMATS,
    PythonDocs,
    RecordInput,
    TextInput,
    file_input,
    format_by_name,
)
from isotrain.errors import UserError

_TEXT_KEYS = ("path", "format", "encoding", "prefix", "subset", "split", "revision")
_KEYS = (*_TEXT_KEYS, "weight", "columns")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_ABOUT_THE_FOLDER = {"readme", "license", "licence", "dataset_info", "dataset_infos"}


@dataclass(frozen=True)
class Source:
    """One item of `data.train` or `data.eval`."""

    name: str
    inputs: tuple[TextInput | RecordInput, ...]
    columns: dict[str, str]
    prefix: str
    weight: float | None = None
    skipped: tuple[str, ...] = ()  # files in its folder that are not data
    test_files: tuple[str, ...] = ()  # those of its files that seem meant for evaluation


@dataclass(frozen=True)
class Sources:
    train: tuple[Source, ...]
    eval: dict[str, tuple[Source, ...]]
    fraction: float | None  # of the training rows, to hold out


def find_sources(data: DataConfig, first_rules: bool = False) -> Sources:
    """Find every input, and refuse all those that are wrong together."""
    mistakes: list[str] = []

    def find(key: str, value: Any) -> tuple[Source, ...]:
        found = []
        items = value if isinstance(value, list | tuple) else [value]
        if not items or value is None:
            mistakes.append(f"{key} names no data. Give a file, as in {key}=notes.txt.")
            return ()
        for item in items:
            try:
                found.append(_source(key, item, data, first_rules))
            except UserError as error:
                mistakes.extend(error.messages)
        return tuple(found)

    train = find("data.train", data.train)
    if train and all(source.weight == 0 for source in train):
        mistakes.append("data.train: every weight is 0, so there is nothing to train on.")
    fraction = _fraction(data.eval)
    held_out = {}
    if fraction is not None:
        if not 0 < fraction < 1:
            mistakes.append(
                f"data.eval={data.eval} is not a fraction between 0 and 1. "
                "data.eval=0.05 holds out 5% of the rows, and data.eval=null none."
            )
    elif isinstance(data.eval, Mapping) and "path" not in data.eval:
        for name, value in data.eval.items():
            if not re.fullmatch(r"[\w.-]+", str(name)):
                mistakes.append(f'data.eval: name the set "{name}" with letters, digits, _ and -.')
            held_out[str(name)] = find(f"data.eval.{name}", value)
    elif data.eval is not None:
        held_out[""] = find("data.eval", data.eval)
    if mistakes:
        raise UserError(*dict.fromkeys(mistakes))
    return Sources(tuple(source for source in train if source.weight != 0), held_out, fraction)


def _fraction(value: Any) -> float | None:
    if isinstance(value, str) and re.fullmatch(r"-?[\d.]+(e-?\d+)?", value):
        try:
            return None if Path(value).exists() else float(value)
        except ValueError:
            return None
    return float(value) if isinstance(value, int | float) else None


def _source(key: str, item: Any, data: DataConfig, first_rules: bool) -> Source:
    given = dict(item) if isinstance(item, Mapping) else {"path": item}
    _check_item(key, given)
    name = given["path"]
    format, encoding = given.get("format", data.format), given.get("encoding", data.encoding)
    if format not in ("auto", *FORMATS.values()):
        raise UserError(f"{key}: format {format} is not one of text, json, csv, tsv and parquet.")
    path = Path(name).expanduser() if name[:2] in ("~", "~/") else Path(name)
    held_out = key != "data.train"
    skipped: list[str] = []
    test_files: list[str] = []
    inputs: list[TextInput | RecordInput]
    unused = {"subset", "split", "revision"}
    if name.startswith("builtin:"):
        if name != PythonDocs.name:
            raise UserError(f"{key}={name}: the only built-in data is {PythonDocs.name}.")
        inputs = [PythonDocs()]
    elif _exists(path) and hub.is_saved_dataset(path):
        inputs = [hub.saved_dataset(path, name, given.get("split"), held_out)]
        unused = {"subset", "revision", "format", "encoding"}
    elif _is_hub_id(name, path):
        parts = (given.get("subset"), given.get("split"), given.get("revision"))
        inputs = [hub.hub_dataset(name, *parts, held_out)]
        unused = {"format", "encoding"}
    else:
        files, skipped = _files(key, name, path, format)
        codec = _codec(encoding)
        inputs = [file_input(file, str(file), format, codec, first_rules) for file in files]
        test_files = [] if held_out else _named_as_held_out(files)
    if idle := sorted(unused & given.keys()):
        raise UserError(f"{key}: `{idle[0]}` does not apply to {name}. Remove it.")
    columns, prefix = given.get("columns", data.columns), given.get("prefix", data.prefix)
    noted = tuple(skipped), tuple(test_files)
    return Source(name, tuple(inputs), dict(columns), prefix, given.get("weight"), *noted)


def _named_as_held_out(files: list[Path]) -> list[str]:
    """Those whose name, or a folder of their own, says so, where the others' do not."""
    shared = len(os.path.commonpath(files))
    found = [str(file) for file in files if _HELD_OUT.search(str(file)[shared:])]
    return found if len(found) < len(files) else []


def _check_item(key: str, item: dict[str, Any]) -> None:
    for name, value in item.items():
        if name not in _KEYS:
            near = difflib.get_close_matches(str(name), _KEYS, 1)
            fix = f"Did you mean `{near[0]}`?" if near else f"It takes {', '.join(_KEYS)}."
            raise UserError(f"{key}: an item has no key `{name}`. {fix}")
        if name in _TEXT_KEYS and not isinstance(value, str):
            raise UserError(f"{key}: `{name}` must be text, and is {value!r}. Put it in quotes.")
    if not item.get("path"):
        raise UserError(f"{key}: an item names no file. Write it as {{path: chats.jsonl}}.")
    columns = item.get("columns", {})
    if not isinstance(columns, Mapping) or not all(isinstance(v, str) for v in columns.values()):
        raise UserError(f"{key}: `columns` maps our names to yours, as in {{text: body}}.")
    if "weight" in item:
        weight = item["weight"]
        if key != "data.train":
            raise UserError(f"{key}: evaluation counts each row once, so it takes no `weight`.")
        if type(weight) not in (int, float) or not 0 <= weight < math.inf:
            raise UserError(f"{key}: the weight of {item['path']} must be a number, 0 or more.")


def _codec(encoding: str | None) -> str | None:
    try:
        if encoding:
            "a".encode(encoding)
        return codecs.lookup(encoding).name if encoding else None
    except (LookupError, UnicodeError):
        raise UserError(
            f"data.encoding={encoding} is not a known encoding, such as cp1251 or shift_jis."
        ) from None


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError as error:
        raise UserError(f"{str(path)[:200]}: {error.strerror}.") from error


def _is_hub_id(name: str, path: Path) -> bool:
    """`owner/name` is a Hub dataset, unless it could be a slip for something that is here."""
    if name.startswith("hf:"):
        return True
    return bool(
        _HUB_ID.fullmatch(name)
        and not path.parent.exists()
        and format_by_name(path) is None
        and _nearest(path) is None
    )


def _files(key: str, name: str, path: Path, format: str) -> tuple[list[Path], list[str]]:
    if path.is_dir():
        files = sorted(_visible_files(path), key=_natural_order)
        data = [file for file in files if _is_data(file, format)]
        if not data:
            raise UserError(
                f"{key}={name}: this folder holds no {', '.join(FORMATS)} file. "
                f"A glob such as '{path / '*.py'}' takes files of any name."
            )
        return data, [str(file) for file in files if not _is_data(file, format)]
    if path.exists():
        return [path], []
    if re.search(r"[*?\[]", name):
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)
        if files := sorted((file for file in matches if not file.is_dir()), key=_natural_order):
            return files, []
        raise UserError(f"{key}={name}: no file matches this pattern.")
    hints = [f" Did you mean {near}?"] if (near := _nearest(path)) else []
    if "://" in name:
        hints.append(" Download it first; a Hub dataset is written hf:OWNER/NAME.")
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


def _natural_order(path: Path) -> tuple[list[Any], str]:
    """part2 comes before part10, on every host and in every locale."""
    runs = re.split(r"([0-9]+)", path.as_posix())
    return [int(run) if place % 2 else run for place, run in enumerate(runs)], path.as_posix()


def _nearest(path: Path) -> Path | None:
    """The existing path that each part of this one most resembles."""
    found = Path()
    for part in path.parts:
        if not (found / part).exists():
            try:
                names = {child.name.lower(): child.name for child in sorted(found.iterdir())}
            except OSError:
                return None
            near = difflib.get_close_matches(part.lower(), names, 1)
            if not near:
                return None
            part = names[near[0]]
        found /= part
    return found
