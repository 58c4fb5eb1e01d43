"""Columns that change what a record means, in a file whose shape does not read them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from isotrain.config.schema import GROUPS
from isotrain.config.sections.task import Task
from isotrain.config.suggest import did_you_mean, one_of
from isotrain.data.encoding.values import is_blank, is_given
from isotrain.data.files.records import Record, column_key
from isotrain.data.shapes import Columns
from isotrain.support.errors import UserError


def _is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def _is_not_one(value: Any) -> bool:
    return not is_blank(value) and str(value).strip() not in ("1", "1.0")


def _restarts(value: Any) -> bool:
    return isinstance(value, list) and 0 in value[1:]


def _has_several(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1


def _has_zero(value: Any) -> bool:
    return isinstance(value, list) and 0 in value


IMAGE_COLUMNS = ("image", "images")
_UNWANTED = (_is_false, "marks an answer to avoid, and the model would learn to give it")
_IMAGES = (is_given, "holds what the text is about, and {cause}")
_MEDIA = (is_given, "holds what the text is about, and Isotrain reads no sound or video")
_MASK = (_has_zero, 'says which tokens to train, which Isotrain takes from "labels" alone')
_CONTEXT = (is_given, "belongs to the prompt, and records of this shape have no place for it")
_PACKED = "marks several examples in one record, which would be trained as one"
# Ignoring one of these columns would teach the model the wrong thing.
REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("label", "kto_tag"), _UNWANTED),
    **dict.fromkeys(IMAGE_COLUMNS, _IMAGES),
    **dict.fromkeys(("video", "videos", "audio", "audios"), _MEDIA),
    **dict.fromkeys(("completion_mask", "assistant_masks", "loss_mask"), _MASK),
    **dict.fromkeys(("system", "history", "tools", "functions"), _CONTEXT),
    "position_ids": (_restarts, _PACKED),
    "seq_lengths": (_has_several, _PACKED),
    "weight": (_is_not_one, "may weigh the record, and Isotrain counts all records alike"),
}
# Preference data is often used for supervised tuning too, so these columns get only a note.
_PREFERENCE_COLUMNS = ("chosen", "rejected")
_RESERVED = (*REFUSED, *_PREFERENCE_COLUMNS)


def ignored_columns(names: Sequence[str]) -> tuple[str, ...]:
    for name in names:
        if column_key(name) not in _RESERVED and (advice := did_you_mean(name, _RESERVED)):
            raise UserError(
                f"data.ignore_columns: {name} is not a column that Isotrain objects to.{advice}"
            )
    return tuple(sorted(map(column_key, names)))


def advice_on_tasks(task: Task, columns: Columns, record: Record) -> str:
    """Name the tasks that are made for such records, unless this task is one of them."""
    taken: dict[str, int] = {}  # how many of the record's columns each fitting task needs
    for name, member in GROUPS["task"].working().items():
        # A task may have a required option, and the record's columns may be what is refused.
        with suppress(TypeError, UserError):
            if shapes := columns.matches(member(name).shapes(), record):
                taken[name] = max(len(shape.columns) for shape in shapes)
    # A task that needs one column, such as a prompt, is not made for a record that has more.
    fitting = [name for name, count in taken.items() if count >= min(2, len(record))]
    if not fitting or task.name in taken:
        return ""
    return f" These columns fit task={one_of(fitting)}."


def has_reserved_column(record: Record) -> bool:
    return any(column_key(str(name)) in _RESERVED for name in record)


def check_unread(
    unread: Record, ignored: Sequence[str], note: Callable[[str], None], cause: str
) -> None:
    """Refuse the unread columns that change the record's meaning.

    `cause` goes into the refusal of an image column, and says why images are not read.
    """
    for name, value in unread.items():
        key = column_key(name)
        if key in ignored:
            continue
        if key in REFUSED and REFUSED[key][0](value):
            harm = REFUSED[key][1].format(cause=cause)
            override = f"data.ignore_columns=[{','.join([*ignored, key])}]"
            raise UserError(
                f'"{name}" {harm}. Remove such records, or set {override} to train on them '
                "without it."
            )
        if key in _PREFERENCE_COLUMNS and is_given(value):
            note(f'"{name}" is not read, since this task learns no preference')
