"""Puts a record's images in their places in its chat."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from isotrain.data.encoding.messages import ImagePart, Turn
from isotrain.data.encoding.values import as_list, is_blank
from isotrain.support.errors import UserError
from isotrain.support.quantities import counted

_MARKER = "<image>"  # LLaVA's and LLaMA-Factory's


def listed_images(column: Any) -> list[Any]:
    """A column holds one image or a list of them, which a table may hold as JSON."""
    if isinstance(column, list) or (isinstance(column, str) and column.startswith("[")):
        return as_list(column, "images")
    return [] if is_blank(column) or column == {} else [column]


def with_images(turns: Sequence[Turn], listed: list[Any]) -> tuple[list[Turn], list[Any]]:
    """Returns the turns with a part for each image, and the images in the order of those parts."""
    turns = list(turns)
    if not any(turn.parts for turn in turns):
        turns = [_split_at_markers(turn) for turn in turns]
    if not any(turn.parts for turn in turns):  # The images then go before the first question.
        roles = [turn.message["role"] for turn in turns]
        first = roles.index("user") if "user" in roles else 0
        parts = (*[ImagePart()] * len(listed), turns[first].message["content"])
        turns[first] = replace(turns[first], parts=parts)
    if any(turn.parts and turn.message["role"] == "assistant" for turn in turns):
        raise UserError("a reply holds an image, which a model cannot write. Move it to the user.")
    images = [part for turn in turns for part in turn.parts if isinstance(part, ImagePart)]
    if (places := sum(image.value is None for image in images)) != len(listed):
        raise UserError(
            f'its messages have {counted(places, "place")} for an image, and "images" has '
            f"{len(listed)}. Give one for each."
        )
    rest = iter(listed)
    return turns, [next(rest) if image.value is None else image.value for image in images]


def _split_at_markers(turn: Turn) -> Turn:
    first, *others = turn.message["content"].split(_MARKER)
    if not others or turn.message["role"] == "assistant":
        return turn
    return replace(turn, parts=(first, *(part for text in others for part in (ImagePart(), text))))
