"""Reads one source from end to end, and writes its examples to a store."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from isotrain.data.builtin_shapes import BUILTIN_SHAPES, TEXT, TOKEN_IDS
from isotrain.data.encoder import Encoder
from isotrain.data.encoding.documents import Document, tokenize_documents
from isotrain.data.encoding.values import is_blank, optional_text
from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.files.inputs import RecordFile, as_read_by
from isotrain.data.files.megatron import TokenFile
from isotrain.data.files.records import Record, column_key
from isotrain.data.files.shard_files import ShardFile
from isotrain.data.findings import Findings
from isotrain.data.helpers import results_ahead
from isotrain.data.images.vision import Vision, why_no_images
from isotrain.data.record_encoder import Encoded, RecordEncoder
from isotrain.data.rows import Row
from isotrain.data.settings import DataSettings
from isotrain.data.shapes import Columns, Shape
from isotrain.data.sources import Source, TextInput
from isotrain.data.store import StoreWriter
from isotrain.data.unread import IMAGE_COLUMNS, advice_on_tasks, check_unread, has_reserved_column
from isotrain.support.digests import LARGE_FILE
from isotrain.support.errors import UserError

_PROGRESS_SECONDS = 20


def starts_with_text(source: Source, shapes: Sequence[Shape]) -> bool:
    first = source.inputs[0]
    if isinstance(first, TextInput | TokenFile | ShardFile):
        return True
    columns = Columns(shapes, source.columns)
    for line, record in first.records(columns.is_header, lambda _: None):
        try:
            return columns.detect(record) is TEXT
        except UserError as error:
            raise UserError(f"{first.name}, {first.unit} {line}: {error}") from None
    return False


class _LimitReached(Exception):
    """`data.limit` is reached, so the rest is not read."""


class SourceTokenizer:
    def __init__(
        self,
        source: Source,
        shapes: Sequence[Shape],
        settings: DataSettings,
        vocabulary: Vocabulary | None,
        writer: StoreWriter,
        vision: Vision | None = None,
    ) -> None:
        self._vision = vision
        ignores_images = any(name in settings.ignored_columns for name in IMAGE_COLUMNS)
        takes_images = vision is not None and not ignores_images
        self._reads_images = takes_images or "images" in source.columns
        self._source, self._settings, self._writer = source, settings, writer
        self._vocabulary = vocabulary
        self._columns = Columns(shapes, source.columns)
        self._findings = Findings()
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS
        self._record_number = 0  # in its file, if the record shares its line; otherwise 0
        self._raw_record: Record = {}  # the record being read, with all its columns
        self._written = 0
        self._task_shapes = {shape.name for shape in settings.task.shapes()}
        files = [file.name for file in source.inputs]
        self.encoder = Encoder(settings, vocabulary, self._findings, source.prefix, vision, files)
        self._records = RecordEncoder(
            self.encoder,
            settings,
            self._findings,
            vision,
            lambda: self._where(self._findings.place),
        )

    def run(self, processes: int = 1) -> Findings:
        items: Any
        if isinstance(first := self._source.inputs[0], TokenFile):
            return self._index_tokens(first)
        processes = processes if self._is_worth_dividing() else 1
        helpers = results_ahead(self._builtin_records, self._records.encode_ahead, processes)
        with helpers as ahead, suppress(_LimitReached):
            for is_text, items in groupby(self._items(), lambda item: isinstance(item, Document)):
                if is_text:
                    self._write_documents(items)
                else:
                    for shape, record in items:
                        self._write_record(shape, record, next(ahead))
        return self._findings

    def _is_worth_dividing(self) -> bool:
        """Each helper reads the whole source, and only files are cheap to read again."""
        files = self._source.inputs
        if self._vision or self._settings.limit or self._task_shapes:
            return False
        if not all(type(file) is RecordFile for file in files):
            return False
        return sum(file.path.stat().st_size for file in files) >= LARGE_FILE

    def _builtin_records(self) -> Iterator[tuple[Shape, Record]]:
        """The records up to the first of another kind. A plugin's shape may keep state."""
        for item in self._items():
            if isinstance(item, Document) or item[0] not in BUILTIN_SHAPES:
                return
            yield item

    def _index_tokens(self, file: TokenFile) -> Findings:
        """A Megatron file's ids are read in place, so only the index is written."""
        size, task = self._settings.text_length, self._settings.task
        if not task.aligned or task.shapes() or self._settings.limit:
            raise UserError(f"{file.name} is for next-token training, and takes no data.limit.")
        self._findings.shapes["Megatron's token ids"] = None
        for number, place, ids in file.read():
            try:
                self._records.check_range(ids, "tokens")
            except UserError as error:
                self._findings.place = (0, number)
                self._refuse(error)
                continue
            for start in range(0, len(ids), size):
                example = ids[start : start + size]
                self._writer.add(Row(example, example), 0, number, False, place + start)
        return self._findings

    def _where(self, place: tuple[int, int]) -> str:
        file = self._source.inputs[place[0]]
        where = f"{file.name}, {file.unit} {place[1]}"
        if self._record_number and place == self._findings.place:
            where += f", record {self._record_number}"
        return where

    def _refuse(self, error: UserError) -> None:
        """Shapes refuse a record without knowing its file and line, which are added here."""
        if self._settings.skips:
            return self._findings.skip(self._findings.place[1], str(error))
        advice = advice_on_tasks(self._settings.task, self._columns, self._raw_record)
        raise UserError(f"{self._where(self._findings.place)}: {error}{advice}") from None

    def _items(self) -> Iterator[Document | tuple[Shape, Record]]:
        findings = self._findings
        for number, file in enumerate(self._source.inputs):
            findings.place, self._record_number = (number, 1), 0
            file = as_read_by(self._settings.task, file)
            if isinstance(file, TextInput):
                self._check_shape(TEXT, file.name)
                findings.shapes["plain text"] = None
                yield Document(file.blocks(findings.remark), number, None)
                continue
            shape = None
            skip = findings.skip if self._settings.skips else None
            records = file.records(self._columns.is_header, findings.remark, skip)
            for count, (line, record) in enumerate(records, 1):
                shares_line = count > 1 and findings.place == (number, line)
                self._record_number = count if shares_line else 0
                findings.place, self._raw_record = (number, line), record
                try:
                    detected = shape or self._detect(record)
                    selected = self._columns.select(detected, record)
                    self._check_unread(detected, record, selected)
                    text = optional_text(selected["text"], "text") if detected is TEXT else ""
                except UserError as error:
                    self._refuse(error)
                    continue
                if shape is None:
                    self._check_shape(shape := detected, file.name)
                yield Document([text], number, line) if shape is TEXT else (shape, selected)

    def _detect(self, record: Record) -> Shape:
        shape = self._columns.detect(record)
        unused = self._columns.unused(shape, record, self._withheld(shape))
        listed = ", ".join(unused[:8]) + (", ..." if len(unused) > 8 else "")
        self._findings.shapes[shape.name + (f" (not read: {listed})" if unused else "")] = None
        mapped = self._columns.mapped(shape, record)
        self._findings.options_used.update(f"columns.{name}" for name in mapped)
        return shape

    def _withheld(self, shape: Shape) -> list[str]:
        """The shape's optional columns that it is not given: `images`, in a run that reads none.

        A plugin's shape gets them all, since it may have another use for a column of images.
        """
        of_plugin = shape not in BUILTIN_SHAPES and shape.name not in self._task_shapes
        if self._reads_images or of_plugin or "images" not in shape.optional:
            return []
        return ["images"]

    def _check_unread(self, shape: Shape, record: Record, selected: Record) -> None:
        settings, withheld = self._settings, self._withheld(shape)
        selected.update(dict.fromkeys(withheld))
        # No column changes what a text means, and a plugin's shape checks its own columns.
        built_in = shape in BUILTIN_SHAPES and shape is not TEXT
        if shape.name in self._task_shapes:
            names = self._columns.unused(shape, record)
            kept = (name for name in names if column_key(name) not in settings.ignored_columns)
            self.encoder.record = record
            self.encoder.unread = {name: record.get(name) for name in kept}
        if (built_in or shape.name in self._task_shapes) and has_reserved_column(record):
            names = self._columns.unused(shape, record, withheld)
            if shape is TOKEN_IDS and not is_blank(selected["labels"]):
                names = [name for name in names if "mask" not in name]
            unread = {name: record.get(name) for name in names}
            cause = "only a chat can show it" if self._vision else why_no_images(settings.task)
            check_unread(unread, settings.ignored_columns, self._findings.remark, cause)

    def _check_shape(self, shape: Shape, name: str) -> None:
        """Refuse a file whose shape the task or the tokenizer cannot take."""
        task = self._settings.task
        task.check_shape(shape, name)
        if shape is not TEXT:
            return
        if task_shapes := task.shapes():
            kinds = "; ".join(" + ".join(wanted.columns) for wanted in task_shapes)
            raise UserError(f"{name} is plain text. task={task.name} needs records of {kinds}.")
        try:
            self.encoder.tokens("")  # This fails if the model has no tokenizer.
        except UserError as error:
            raise UserError(f"{name}: {error}") from None

    def _write_documents(self, documents: Iterator[Document]) -> None:
        """Cut each document into examples of the row length. No token is dropped."""
        vocabulary, findings = self._vocabulary, self._findings
        assert vocabulary is not None
        size = self._settings.text_length
        aligned = self._settings.task.aligned
        before, after = (vocabulary.input_frame[0], vocabulary.ending) if aligned else ([], [])
        findings.stop_ids.update(vocabulary.ending[-1:])
        frame = np.array([*before, *after], np.int64)
        held, held_place = np.empty(0, np.int64), (0, 1)  # These tokens begin the next example.
        for passage in tokenize_documents(documents, vocabulary):
            place = passage.place_of(0)
            findings.count("typed_control_tokens", passage.typed_tokens, place)
            try:
                self._records.check_range(np.concatenate([passage.ids, frame]), "text")
            except UserError as error:
                raise UserError(f"{self._where(place)}: {error}") from None
            if not len(held) and len(passage.ids) and passage.ids[: len(before)].tolist() != before:
                held, held_place = np.array(before, np.int64), place
            ids = np.concatenate([held, passage.ids])
            if passage.window.last and not len(ids):
                findings.count("empty_documents", place=place)
            elif passage.window.last and ids[len(ids) - len(after) :].tolist() != after:
                ids = np.concatenate([ids, np.array(after, np.int64)])
            # One token at least is held back, so that the next passage gets no second BOS.
            stop = len(ids) if passage.window.last else max(0, len(ids) - 1) // size * size
            for start in range(0, len(ids), size):
                if start >= len(held):
                    held_place = passage.place_of(start - len(held))
                if start < stop:
                    example = ids[start : start + size]
                    self._write(Row(example, example), held_place)
                    self._count_written()
            held = ids[stop:]

    def _write_record(self, shape: Shape, record: Record, ahead: Encoded | None) -> None:
        try:
            examples = self._records.examples(shape, record, ahead)
        except UserError as error:
            return self._refuse(error)
        task = self._settings.task
        share_a_row = task.aligned or task.examples_per_row > 1
        for number, example in enumerate(examples):
            self._write(example, self._findings.place, joined=share_a_row and number > 0)
        if examples:
            self._count_written()

    def _count_written(self) -> None:
        self._written += 1
        if self._written == self._settings.limit:
            raise _LimitReached

    def _write(self, example: Row, place: tuple[int, int], joined: bool = False) -> None:
        targets = self._writer.add(example, *place, joined)
        if not targets:
            self._findings.count("unlabelled", place=place)
        if self._vision and not example.images and self._vision.token_id in example.input_ids:
            self._findings.count("bare_image_tokens", place=place)
        if time.monotonic() > self._next_progress:
            print(f"Tokenizing {self._where(place)}", file=sys.stderr, flush=True)
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
        if self._vocabulary and (unknown := self._vocabulary.unknown) is not None:
            input_ids, labels = example.input_ids, example.labels
            found = np.count_nonzero(input_ids == unknown)
            if self._settings.task.encoder_decoder and not np.array_equal(input_ids, labels):
                found += np.count_nonzero(labels == unknown)
            self._findings.count("unknown_tokens", int(found), place)
