"""Turns one record into examples that are checked and cut to length."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isotrain.data.builtin_shapes import BUILTIN_SHAPES
from isotrain.data.encoder import Encoder
from isotrain.data.files.records import Record
from isotrain.data.findings import Findings
from isotrain.data.images.vision import Vision
from isotrain.data.rows import IGNORE, Ints, Row
from isotrain.data.settings import DataSettings
from isotrain.data.shapes import Shape
from isotrain.support.errors import IsotrainError, PluginError, UserError
from isotrain.support.quantities import counted


@dataclass(frozen=True)
class Encoded:
    """A record's examples from a helper process, and what encoding it found."""

    examples: list[Row]
    findings: Findings
    features_found: frozenset[tuple[int, str]]
    features_denied: frozenset[tuple[int, str]]


class RecordEncoder:
    def __init__(
        self,
        encoder: Encoder,
        settings: DataSettings,
        findings: Findings,
        vision: Vision | None,
        where: Callable[[], str],
    ) -> None:
        self._encoder, self._settings, self._findings = encoder, settings, findings
        self._vision, self._where = vision, where
        self._value_count: int | None = None

    def examples(self, shape: Shape, record: Record, ahead: Encoded | None = None) -> list[Row]:
        """An empty list if the record is left out. `ahead` is a helper's result for it."""
        # A helper sees only some records, so it may have missed a feature that changes this one.
        if ahead and ahead.features_found == self._encoder.features_found:
            self._findings.add(ahead.findings)
            self._encoder.features_denied |= ahead.features_denied
            return ahead.examples
        examples = self._encode(shape, record)
        longest = max((len(example.input_ids) for example in examples), default=0)
        if self._settings.drop_long and longest > self._settings.seq_len:
            self._findings.count("too_long")
            return []
        for example in examples:
            self._check_example(example)
        examples = self._truncated(examples)
        self._check_count(shape, examples)
        if not examples:
            self._findings.count("left_out")
        if self._settings.train_on_prompts:
            return list(map(self._all_labelled, examples))
        return examples

    def encode_ahead(self, item: tuple[Shape, Record]) -> Encoded | None:
        """For a helper process. A bad record gives None, so that the parent meets its fault."""
        self._findings.take()  # The parent reads the file too, and finds all this itself.
        self._encoder.features_denied.clear()
        try:
            examples = self.examples(*item)
        except UserError:
            return None
        features = self._encoder.features_found, self._encoder.features_denied
        return Encoded(examples, self._findings.take(), *map(frozenset, features))

    def _all_labelled(self, example: Row) -> Row:
        """An image's tokens stand for pixels, which a model does not predict."""
        ids, image = example.input_ids, self._vision.token_id if self._vision else IGNORE
        return replace(example, labels=np.where(ids == image, IGNORE, ids))

    def _check_count(self, shape: Shape, examples: list[Row]) -> None:
        task, count = self._settings.task, len(examples)
        if task.takes_scores or task.takes_tokens or task.examples_per_row > 1:
            if count not in (0, task.examples_per_row) and not task.takes_batch:
                raise UserError(
                    f"the shape {shape.name} gives {counted(count, 'example')}, and "
                    f"task={task.name} takes {task.examples_per_row} from each record."
                )
        elif count > 1 and any(example.images for example in examples):
            raise UserError(
                f"the shape {shape.name} keeps several examples with images in one row."
            )
        elif count > 1 and self._settings.pack:
            raise UserError(
                f"the shape {shape.name} keeps several examples in one row, which "
                "needs data.pack=false."
            )

    def _encode(self, shape: Shape, record: Record) -> list[Row]:
        try:
            encoded = shape.encode(record, self._encoder)
            examples = [encoded] if isinstance(encoded, Row) else list(encoded)
            if not all(isinstance(row, Row) and not row.segments for row in examples):
                raise TypeError("encode must return a Row without segments, or a list of them")
            return [
                replace(
                    row,
                    input_ids=_ints(row.input_ids),
                    labels=_ints(row.labels),
                    values=self._values(row),
                )
                for row in examples
            ]
        except RecursionError:
            raise UserError("this record is nested too deeply.") from None
        except Exception as error:
            if isinstance(error, IsotrainError) or shape in BUILTIN_SHAPES:
                raise
            raise PluginError(
                f"The data shape {shape.name}, from a plugin or a task, failed on "
                f"{self._where()}: {type(error).__name__}: {error}"
            ) from error

    def _values(self, example: Row) -> Any:
        if self._value_count not in (None, count := len(example.values)):
            raise TypeError(f"an example has {count} values, and others have {self._value_count}")
        self._value_count = count
        return np.asarray(example.values, np.float64) if count else ()

    def _check_example(self, example: Row) -> None:
        input_ids, labels = example.input_ids, example.labels
        if not len(input_ids) or not len(labels):
            raise UserError(f"this record has no {'labels' if len(input_ids) else 'input tokens'}.")
        task = self._settings.task
        if task.aligned and len(labels) != len(input_ids):
            raise UserError(
                f'"labels" has {len(labels)} values, and "input_ids" has {len(input_ids)}. For a '
                f"decoder they line up, unshifted, with {IGNORE} where nothing is trained."
            )
        task.check_example(example)
        for column, ids in (("input_ids", input_ids), ("labels", labels[labels != IGNORE])):
            self.check_range(ids, column)

    def _truncated(self, examples: list[Row]) -> list[Row]:
        limit = self._settings.text_length
        if all(max(len(row.input_ids), len(row.labels)) <= limit for row in examples):
            return examples
        self._findings.count("truncated")
        return [
            replace(row, input_ids=row.input_ids[:limit], labels=row.labels[:limit])
            for row in examples
        ]

    def check_range(self, ids: Ints, column: str) -> None:
        size = self._settings.vocab_size
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise UserError(
                f'"{column}" holds the token id {outside[0]}, outside the model\'s vocabulary of '
                f"{size} (0 to {size - 1}). Use the tokenizer that belongs to this model."
            )


def _ints(values: Any) -> Ints:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError("input_ids and labels must be flat sequences of whole numbers")
    return array.astype(np.int64, copy=False)
