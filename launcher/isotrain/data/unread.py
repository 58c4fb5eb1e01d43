"""Columns that change what a record means, in a file whose shape does not read them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from isotrain.config.schema import GROUPS
from isotrain.config.sections.task import Task
from isotrain.config.suggest import did_you_mean, one_of
from isotrain.data.encoding.values import is_blank
from isotrain.data.files.records import Record, column_key
from isotrain.data.shapes import Columns
from isotrain.errors import UserError


def _is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def _is_given(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}, "[]")


def _has_zero(value: Any) -> bool:
    return isinstance(value, list) and 0 in value


IMAGE_COLUMNS = ("image", "images")
_UNWANTED = (_is_false, "marks an answer to avoid, and the model would learn to give it")
_IMAGES = (_is_given, "holds what the text is about, and {cause}")
_MEDIA = (_is_given, "holds what the text is about, and Isotrain reads no sound or video")
_MASK = (_has_zero, 'says which tokens to train, which Isotrain takes from "labels" alone')
# Ignoring one of these columns would teach the model the wrong thing.
REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("label", "kto_tag"), _UNWANTED),
    **dict.fromkeys(IMAGE_COLUMNS, _IMAGES),
    **dict.fromkeys(("video", "videos", "audio", "audios"), _MEDIA),
    **dict.fromkeys(("completion_mask", "assistant_masks", "loss_mask"), _MASK),
}
# The user may mean to ignore these columns, so they get only a warning.
_WARNED = {
    **dict.fromkeys(("chosen", "rejected"), "no preference is learnt"),
    **dict.fromkeys(("system", "history", "tools", "functions"), "the model will not see it"),
    **dict.fromkeys(("position_ids", "seq_lengths"), "each record is one example"),
    "weight": "all records count alike",
}
_KNOWN = (*REFUSED, *_WARNED)


def ignored_columns(names: Sequence[str]) -> tuple[str, ...]:
    if unknown := [name for name in names if column_key(name) not in _KNOWN]:
        raise UserError(
            f"data.ignore_columns: {unknown[0]} is not a column that Isotrain objects to. "
            f"Remove it.{did_you_mean(unknown[0], _KNOWN)}"
        )
    return tuple(sorted(map(column_key, names)))


def advice_on_tasks(task: Task, columns: Columns, record: Record) -> str:
    """Name the tasks that are made for such records, unless this task is one of them."""
    fitting = []
    for name, member in GROUPS["task"].working().items():
        # A task may have a required option, and the record's columns may be what is refused.
        with suppress(TypeError, UserError):
            if columns.matches(member(name).shapes(), record):
                fitting.append(name)
    if not fitting or task.name in fitting:
        return ""
    return f" These columns fit task={one_of(fitting)}."


def has_telling_column(record: Record) -> bool:
    return any(column_key(str(name)) in _KNOWN for name in record)


def check_unread(
    unread: Record, ignored: Sequence[str], warn: Callable[[str], None], cause: str
) -> None:
    """`cause` says why images would not be read."""
    for name, value in unread.items():
        key = column_key(name)
        escape = f"data.ignore_columns=[{','.join([*ignored, key])}]"
        if key in ignored:
            continue
        if key in REFUSED and REFUSED[key][0](value):
            harm = REFUSED[key][1].format(cause=cause)
            raise UserError(
                f'"{name}" {harm}. Remove such records, or set {escape} to train on them '
                "without it."
            )
        if key in _WARNED and _is_given(value):
            warn(f'warning: "{name}" is not read, so {_WARNED[key]}. {escape} accepts that')
