"""Reads a record's words and tags, and puts each tag on its word's first token."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from isotrain import IGNORE, Encoder, Row, Shape, UserError, list_in

_WORDS, _TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels", "pos_tags")
_MOST_TAGS = 5000
_CONTINUES = ("I-", "E-", "L-")


def shapes_for(names: list[str]) -> list[Shape]:
    return [
        Shape("tagged words", columns, _Reader(names, *columns).encode)
        for columns in product(_WORDS, _TAGS)
    ]


def names_in(records: Iterable[dict[str, Any]]) -> list[str] | None:
    """The tags in order: O first, and then by their entity's type, or else by their number."""
    names: set[str] = set()
    for record in records:
        with suppress(UserError):  # Tokenizing reports a bad record, with its line number.
            names.update(_tags(next(record[column] for column in _TAGS if column in record)))
        if len(names) > _MOST_TAGS:
            raise UserError(
                f"data.train has over {_MOST_TAGS:,} tags. Name the right column with "
                "data.columns.tags=NAME or task.column=NUMBER."
            )
    names -= {"", str(IGNORE)}
    if len(names) == 1:
        raise UserError(f"data.train has only the tag {min(names)}, so there is nothing to learn.")
    by_folded = {name.casefold(): name for name in sorted(names)}
    if twins := sorted(names - set(by_folded.values())):
        raise UserError(
            f"data.train has the tags {twins[0]} and {by_folded[twins[0].casefold()]}. Spell them "
            "alike if they are one tag, or else list all the tags in task.labels."
        )
    if names and all(re.fullmatch("[0-9]{1,3}", name) for name in names):
        return list(map(str, range(max(map(int, names)) + 1)))
    return sorted(names, key=lambda name: (name != "O", name[2:], name)) or None


def _items(value: Any) -> list[Any]:
    """A list, also as a table's cell spells one, or with spaces between its items."""
    if isinstance(value, str) and not re.match(r"""\s*\[\s*(["'\d\]-]|np\.)""", value):
        return value.split()
    items = list_in(value)
    return str(value).split() if items is None else items


def _tags(value: Any) -> list[str]:
    texts = ("" if not Encoder.is_given(tag) else str(tag).strip() for tag in _items(value))
    return [re.sub(r"^(-?\d+)\.0$", r"\1", text) for text in texts]


@dataclass(frozen=True)
class _Reader:
    names: list[str]
    words: str
    tags: str

    def encode(self, record: dict[str, Any], encoder: Encoder) -> list[Row]:
        words = [Encoder.as_text(word, self.words) for word in _items(record[self.words] or [])]
        tags = _tags([] if record[self.tags] is None else record[self.tags])
        if len(words) != len(tags):
            raise UserError(
                f'"{self.words}" has {len(words)} words, and "{self.tags}" has {len(tags)} tags.'
            )
        numbers = np.array(list(map(self._number, tags, words)), np.int64)
        # The words are tokenized as one text, since that is what the trained model will be given.
        ids, spans = encoder.tokens_with_spans(" ".join(words))
        ends = np.cumsum([len(word) + 1 for word in words], dtype=np.int64)
        # A token may begin with the space before its word, or be that space alone.
        word_of = np.searchsorted(ends, spans[:, 1], "right").clip(max=len(words) - 1)
        found, firsts = np.unique(word_of, return_index=True)
        if len(found) < len(words):
            encoder.note("some words have no token, such as a lone space, and get no tag")
        labels = np.full_like(ids, IGNORE)
        labels[firsts] = numbers[found]
        before, after = encoder.frame
        return [
            Row(
                np.array([*before, *ids[part], *after], np.int64),
                np.pad(labels[part], (len(before), len(after)), constant_values=IGNORE),
            )
            for part in self._parts(labels, encoder.seq_len - len(before) - len(after), encoder)
        ]

    def _parts(self, labels: Any, room: int, encoder: Encoder) -> Iterator[slice]:
        """A text that is too long is cut between words, and outside an entity where it can be."""
        start, room = 0, max(1, room)
        while len(labels) - start > room:
            encoder.note("long records are cut into several rows, so that every word is tagged")
            words = [at for at in range(start + room, start, -1) if labels[at] != IGNORE]
            outside = (at for at in words if not self.names[labels[at]].startswith(_CONTINUES))
            stop = next(outside, words[0] if words else start + room)
            yield slice(start, stop)
            start = stop
        if len(labels):
            yield slice(start, None)

    def _number(self, tag: str, word: str) -> int:
        if tag in self._numbers:
            return self._numbers[tag]
        if not tag:
            raise UserError(f"the word {word!r:.40} has no tag.")
        raise UserError(
            f"the tag {tag!r:.40} is not one of {', '.join(self.names[:12])}. List them all in "
            "task.labels."
        )

    @cached_property
    def _numbers(self) -> dict[str, int]:
        by_name = {name: number for number, name in enumerate(self.names)}
        by_place = {} if any(map(str.isdecimal, by_name)) else {str(n): n for n in by_name.values()}
        return {str(IGNORE): IGNORE} | by_place | by_name
