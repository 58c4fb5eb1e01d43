"""Hands each item of `data.train` and `data.eval` to the registered source that reads it."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isotrain.config.registry import Registry
from isotrain.config.sections.data import DataConfig
from isotrain.config.suggest import nearest
from isotrain.data.files.builtin import PythonDocs
from isotrain.data.files.hub_datasets import Dataset, is_saved_dataset
from isotrain.data.files.inputs import RecordFile, TextFile, format_by_name
from isotrain.data.files.local import nearest_path
from isotrain.data.files.megatron import TokenFile, is_megatron
from isotrain.data.files.pieces import Piece, TextPiece
from isotrain.data.files.shard_files import ShardFile
from isotrain.data.source_api import DataItem, RecordStream
from isotrain.support.errors import IsotrainError, PluginError, UserError

SOURCES = Registry("source")

TextInput = TextFile | PythonDocs | TextPiece
Input = TextInput | RecordFile | Dataset | RecordStream | Piece | ShardFile | TokenFile

_COMMON_KEYS = ("path", "weight", "columns", "prefix")
_TEXT_KEYS = ("path", "format", "encoding", "prefix", "subset", "split", "revision")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """One item of `data.train` or `data.eval`, with the inputs that were found for it."""

    name: str
    inputs: tuple[Any, ...]  # each an `Input`
    columns: dict[str, str]
    prefix: str
    weight: float | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Sources:
    train: tuple[Source, ...]
    eval: dict[str, tuple[Source, ...]]
    fraction: float | None  # of the training rows, to hold out
    commits: dict[str, str]  # as `DataItem` has them


def find_sources(data: DataConfig, commits: dict[str, str] | None = None) -> Sources:
    """Find every input, and refuse all those that are wrong together.

    A Hub dataset is read at its commit in `commits`. If it has none, its latest is added there.
    """
    commits = {} if commits is None else commits
    mistakes: list[str] = []

    def find(key: str, value: Any) -> tuple[Source, ...]:
        found = []
        items = value if isinstance(value, list | tuple) else [value]
        if not items or value is None:
            mistakes.append(f"{key} names no data. Give a file, as in {key}=notes.txt.")
            return ()
        for item in items:
            try:
                found.append(_source(key, item, data, commits))
            except UserError as error:
                mistakes.extend(error.messages)
        return tuple(found)

    train = find("data.train", data.train)
    if train and all(source.weight == 0 for source in train):
        mistakes.append("data.train: every weight is 0, so there is nothing to train on.")
    fraction = held_out_fraction(data.eval)
    held_out = {}
    if fraction is not None:
        if data.stream:
            mistakes.append("data.stream=true holds no fraction out. Give data.eval files or null.")
        elif not 0 < fraction < 1:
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
    return Sources(
        tuple(source for source in train if source.weight != 0), held_out, fraction, commits
    )


def held_out_fraction(value: Any) -> float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value) and not Path(value).exists():
        return float(value)
    return float(value) if isinstance(value, int | float) else None


def _source(key: str, value: Any, data: DataConfig, commits: dict[str, str]) -> Source:
    given = dict(value) if isinstance(value, Mapping) else {"path": value}
    _check_item(key, given)
    name = given["path"]
    streamed = data.stream and key == "data.train"
    kind, item = _route(DataItem(key, name, name, streamed=streamed, commits=commits))
    find = SOURCES[kind]
    try:
        inputs = tuple(find(item, **_options_for(find, item, given, data)))
        if not all(isinstance(found, Input) for found in inputs):
            raise TypeError("it must return a list of RecordStreams")
    except IsotrainError:
        raise
    except Exception as error:
        raise PluginError(
            f"The data source {kind} failed on {key}={name}: {type(error).__name__}: {error}"
        ) from error
    if not inputs:
        raise UserError(f"{key}={name}: the data source {kind} found nothing there.")
    columns, prefix = given.get("columns", data.columns), given.get("prefix", data.prefix)
    return Source(name, inputs, dict(columns), prefix, given.get("weight"), tuple(item.notes))


def _route(item: DataItem) -> tuple[str, DataItem]:
    """Choose the source: by what is on the disk, or else by the word before the colon."""
    kind, colon, location = item.name.partition(":")
    named = bool(colon) and kind in SOURCES
    try:
        if is_megatron(item.path):
            return "megatron", item
        if item.path.exists():
            return ("saved" if is_saved_dataset(item.path) else "file"), item
    except OSError as error:
        if not named:  # a source's address may be longer than a file's name can be
            raise UserError(f"{item.name[:200]}: {error.strerror}.") from error
    if named and not item.name.startswith("hf://datasets/"):
        return kind, replace(item, location=location.removeprefix("//"))
    if item.name.startswith(f"{kind}://") and _is_file_system(kind):
        return "url", item
    return ("hf" if _is_hub_id(item.name, item.path) else "file"), item


def _is_file_system(protocol: str) -> bool:
    from fsspec import available_protocols

    return protocol in available_protocols()


def _is_hub_id(name: str, path: Path) -> bool:
    """`owner/name` is a Hub dataset, unless it could be a mistyped local path."""
    return bool(
        _HUB_ID.fullmatch(name)
        and not path.parent.exists()
        and format_by_name(path) is None
        and nearest_path(path) is None
    )


def _options_for(
    find: Callable[..., Any], item: DataItem, given: dict[str, Any], data: DataConfig
) -> dict[str, Any]:
    """A source's parameters after the first are the item's keys that it takes."""
    _, *parameters = inspect.signature(find).parameters.values()
    known = [*_COMMON_KEYS, *(parameter.name for parameter in parameters)]
    for name in given:
        if name not in known:
            near = nearest(str(name), known)
            fix = f"Did you mean `{near}`?" if near else f"It takes {', '.join(known)}."
            raise UserError(f"{item.key}: `{name}` does not apply to {item.name}. {fix}")
    values = {"format": data.format, "encoding": data.encoding, **given}
    for option in parameters:
        if option.name not in values and option.default is option.empty:
            written = f"[{{path: {item.name}, {option.name}: VALUE}}]"
            raise UserError(f"{item.key}: {item.name} needs `{option.name}`. Write {written}.")
    return {option.name: values[option.name] for option in parameters if option.name in values}


def _check_item(key: str, item: dict[str, Any]) -> None:
    for name, value in item.items():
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
