"""Reads pairs, their hard negatives and their scores."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from isotrain import Encoder, Row, Shape, UserError, list_in, number_in
from isotrain_plugins.embed import Embed

_PAIRS = (
    ("anchor", "positive"),
    *(("query", name) for name in ("positive", "pos", "answer", "document", "passage")),
    ("question", "answer"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
)
_NEGATIVES = ("negative", "negatives", "neg", "hard_negative", "hard_negatives", "negative_*")
_SCORES = ("score", "label")
_NLI_CLASSES = {0, 1, 2}
# A text may start with a bracket too, so only quoted texts in brackets make a list.
_LIST = re.compile(r"""\s*\[\s*((np\.str_\()?["'].*["']\)?\s*)?\]\s*""", re.DOTALL)


class Role(IntEnum):
    QUERY, POSITIVE, NEGATIVE, SCORED = range(4)


class Marks(NamedTuple):
    """What an example keeps in `Row.values`."""

    role: int
    prompt_length: int  # the tokens at its start that are not pooled
    score: float


def marks_in(values: Sequence[float]) -> list[Marks]:
    triples = zip(values[::3], values[1::3], values[2::3], strict=True)
    return [Marks(int(role), int(length), score) for role, length, score in triples]


def shapes_for(task: Embed) -> list[Shape]:
    """The first shape that fits is taken, so a pair's score is never passed over."""
    shapes = []
    for pair in _PAIRS:
        reader = _Reader(task, *pair)
        shapes += [
            Shape("pair with negatives", (*pair, name), reader.ranked, _NEGATIVES)
            for name in ("negative", "negative_1", "negatives", "neg")
        ]
        shapes += [Shape("pair with a score", (*pair, name), reader.scored) for name in _SCORES]
        shapes.append(Shape("pair", pair, reader.ranked, _NEGATIVES))
    return shapes


def survey(records: Iterable[dict[str, Any]], max_negatives: int | None) -> int:
    """Returns the most texts in one record. Labels that may be classes are refused."""
    most, labels = 2, set[float | None]()
    for record in records:
        if "label" in record and len(labels) <= len(_NLI_CLASSES):
            labels.add(number_in(record["label"]))
            labels.discard(-1)  # NLI corpora mark a pair without a label so.
        if "negative_*" in record:
            with suppress(UserError):  # Tokenizing reports a bad record, with its line number.
                second = next(pair[1] for pair in _PAIRS if record.keys() >= set(pair))
                others = _texts(record[second], second) + _negatives(record)[:max_negatives]
                most = max(most, 1 + len(others))
    if labels == _NLI_CLASSES:
        raise UserError(
            'In data.train, "label" is always 0, 1 or 2. If 2 marks the closest texts, set '
            "data.columns.score=label. If they are classes, such as entailment, neutral and "
            "contradiction, use task=classify, or keep only the pairs that entail."
        )
    return most


def _texts(value: Any, column: str) -> list[str]:
    if isinstance(value, str) and _LIST.fullmatch(value):
        value = [value] if (items := list_in(value)) is None else items
    items = value if isinstance(value, list) else [value]
    return [Encoder.as_text(item, column) for item in items if Encoder.is_given(item)]


def _negatives(record: dict[str, Any]) -> list[str]:
    return [text for name in _NEGATIVES for text in _texts(record[name], name.rstrip("_*"))]


@dataclass(frozen=True)
class _Reader:
    task: Embed
    first: str
    second: str

    def ranked(self, record: dict[str, Any], encoder: Encoder) -> list[Row]:
        query, positives = self._one(record, self.first), _texts(record[self.second], self.second)
        if not positives:
            raise UserError(f'"{self.second}" has no text. Fill it in, or remove this record.')
        others = [(text, Role.POSITIVE) for text in positives]
        others += [(text, Role.NEGATIVE) for text in _negatives(record)[: self.task.max_negatives]]
        documents = [self._example(text, "document", role, 0, encoder) for text, role in others]
        return [self._example(query, "query", Role.QUERY, 0, encoder), *documents]

    def scored(self, record: dict[str, Any], encoder: Encoder) -> list[Row]:
        column = next(name for name in _SCORES if name in record)
        value = record[column]
        truths = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
        if (score := truths.get(str(value).strip().lower(), number_in(value))) is None:
            raise UserError(
                f'"{column}" must be a number, higher for closer texts, and is {value!r:.40}.'
            )
        texts = (self._one(record, name) for name in (self.first, self.second))
        is_symmetric = self.first.endswith("1")
        prompts = [self.task.default_prompt] * 2 if is_symmetric else ["query", "document"]
        return [
            self._example(text, prompt, Role.SCORED, score, encoder)
            for text, prompt in zip(texts, prompts, strict=True)
        ]

    @staticmethod
    def _one(record: dict[str, Any], column: str) -> str:
        if not (text := Encoder.as_text(record[column], column)).strip():
            raise UserError(f'"{column}" has no text. Fill it in, or remove this record.')
        return text

    def _example(
        self, text: str, name: str | None, role: Role, score: float, encoder: Encoder
    ) -> Row:
        task = self.task
        cased = str.lower if task.lower_case else str
        prompt, skipped = cased(task.prompts.get(name or "", "")), 0
        ids = encoder.framed(prompt + cased(text))
        if prompt and task.pool_prompt is False:
            skipped = min(len(encoder.frame[0]) + len(encoder.tokens(prompt)), len(ids) - 1)
        # The held-out split keeps together the records that have the same query.
        grouped_by = len(ids) if role == Role.QUERY else 0
        values = Marks(role, skipped, score)
        return Row(ids, np.zeros(1, np.int64), values=values, prompt_length=grouped_by)
