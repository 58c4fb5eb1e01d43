"""Tokenizes documents of any length in bounded memory, with the tokens of the whole text.

A document is read in windows that overlap. Each is tokenized alone, many at once, and two
neighbours are joined in the middle of their overlap, where both begin a token.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from isotrain.data.encoding.vocabulary import Vocabulary
from isotrain.data.rows import Ints

WINDOW = 1 << 15  # characters
OVERLAP = 1 << 10
_BATCH = 1 << 18


@dataclass(frozen=True)
class Document:
    blocks: Iterable[str]
    file: int
    line: int | None  # This is its record's line, or None if the document is a whole file.


@dataclass
class Window:
    document: Document
    text: str
    line: int
    last: bool
    whole_record: bool = False  # If so, its tokens' character offsets are never needed.
    encoding: Any = None
    skip: int = 0  # The window before this one has already given this many of its tokens.

    def start_of(self, token: int) -> int:
        return int(self.encoding.token_to_chars(token)[0])

    def first_token_from(self, character: int) -> int:
        return bisect_left(range(len(self.encoding)), character, key=self.start_of)


@dataclass(frozen=True)
class Passage:
    """The next tokens of a document."""

    ids: Ints
    typed_tokens: int
    window: Window

    def place_of(self, token: int) -> tuple[int, int]:
        """Return a token's file and line. A position past the end counts as the last token."""
        window = self.window
        line = window.document.line or window.line
        if window.document.line is None and window.encoding is not None and len(self.ids):
            start = window.start_of(window.skip + min(token, len(self.ids) - 1))
            line += window.text.count("\n", 0, start)
        return window.document.file, line


def tokenize_documents(documents: Iterable[Document], vocabulary: Vocabulary) -> Iterator[Passage]:
    if not vocabulary.fast:
        yield from _without_offsets(documents, vocabulary)
        return
    held = None
    for window in _encoded(_windows(documents, OVERLAP), vocabulary):
        if held is not None:
            yield _passage(held, _join(held, window, vocabulary), vocabulary)
        held = None if window.last else window
        if window.last:
            yield _passage(window, len(window.encoding), vocabulary)


def _windows(documents: Iterable[Document], overlap: int) -> Iterator[Window]:
    for document in documents:
        rest, line, whole_record = "", 1, document.line is not None
        for block in document.blocks:
            rest += block
            start = 0
            while len(rest) - start > WINDOW + overlap:
                yield Window(document, rest[start : start + WINDOW + overlap], line, last=False)
                line += rest.count("\n", start, start + WINDOW)
                start, whole_record = start + WINDOW, False
            rest = rest[start:]
        yield Window(document, rest, line, True, whole_record)


def _encoded(windows: Iterable[Window], vocabulary: Vocabulary) -> Iterator[Window]:
    batch: list[Window] = []
    size = 0
    for window in windows:
        batch.append(window)
        size += len(window.text)
        if size >= _BATCH:
            yield from _encode(batch, vocabulary)
            batch, size = [], 0
    yield from _encode(batch, vocabulary)


def _encode(windows: list[Window], vocabulary: Vocabulary) -> list[Window]:
    """Offsets take a third of the tokenizer's time, so whole records are encoded without them."""
    backend = vocabulary.backend_for(window.text for window in windows)
    for whole, encode in ((True, backend.encode_batch_fast), (False, backend.encode_batch)):
        group = [window for window in windows if window.whole_record is whole]
        encodings = encode([window.text for window in group], add_special_tokens=False)
        for window, encoding in zip(group, encodings, strict=True):
            window.encoding = encoding
    return windows


def _join(left: Window, right: Window, vocabulary: Vocabulary) -> int:
    """Return the token at which the left window stops, and make the right go on from there."""
    middle = len(left.text) - OVERLAP // 2
    shift = len(left.text) - OVERLAP
    first = left.first_token_from(middle)
    for stop in range(first, left.first_token_from(middle + OVERLAP // 4)):
        skip = right.first_token_from(left.start_of(stop) - shift)
        if skip < len(right.encoding) and right.start_of(skip) + shift == left.start_of(stop):
            right.skip = skip
            return stop
    # Inside a long run of one character, the windows' tokens may never start at the same place. The
    # right window is then tokenized again, from the start of a token of the left. If the left has
    # no token there, the run is white space that the tokenizer drops.
    if first == len(left.encoding):
        right.skip = right.first_token_from(middle - shift)
    else:
        cut = left.start_of(first) - shift
        right.line += right.text.count("\n", 0, cut)
        right.text = right.text[cut:]
        _encode([right], vocabulary)
    return first


def _passage(window: Window, stop: int, vocabulary: Vocabulary) -> Passage:
    ids = np.array(window.encoding.ids[window.skip : stop], np.int64)
    end = len(window.text) - (0 if window.last else OVERLAP)
    typed = sum(found.start() < end for found in vocabulary.typed_special.finditer(window.text))
    return Passage(ids, typed, window)


def _without_offsets(documents: Iterable[Document], vocabulary: Vocabulary) -> Iterator[Passage]:
    """A tokenizer written in Python gives no offsets, so its windows end before a space."""
    carried = ""
    for window in _windows(documents, 0):
        text = carried + window.text
        space = text.rfind(" ", len(text) - OVERLAP)
        cut = len(text) if window.last or space < 0 else space
        text, carried = text[:cut], text[cut:]
        typed = len(vocabulary.typed_special.findall(text))
        yield Passage(vocabulary.encode(text), typed, window)
