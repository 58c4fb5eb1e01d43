"""One source's examples on disk: a file of tokens, a file of labels, and an index of both."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from isotrain.data.mapped import Mapped
from isotrain.data.rows import IGNORE, Ints

INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("label_start", "<i8"),  # -1 where the labels are the tokens themselves
        ("length", "<i4"),
        ("label_length", "<i4"),
        ("targets", "<i4"),
        ("file", "<i4"),
        ("line", "<i8"),
        ("input_digest", "<u8"),
        ("label_digest", "<u8"),
        ("joined", "?"),  # it shares a row with the example before it
    ]
)
_LABEL = np.dtype("<i4")
_INDEX_BLOCK = 4096


def token_type(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 2**16 else "<u4"


class StoreWriter:
    """Appends examples, holding only a few in memory."""

    def __init__(self, folder: Path, tokens: str, *, decoder: bool) -> None:
        self._token_type = tokens
        self._decoder = decoder
        self._files = [(folder / name).open("wb") for name in ("tokens", "labels", "index")]
        self._entries: list[tuple[int, ...]] = []
        self._tokens = self._labels = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._write_entries()
        finally:
            for file in self._files:
                file.close()

    def add(self, input_ids: Ints, labels: Ints, file: int, line: int, joined: bool = False) -> int:
        """Store an example, and return how many of its tokens the loss counts."""
        label_start = -1
        input_digest = label_digest = _digest(input_ids)
        if labels is not input_ids and not np.array_equal(labels, input_ids):
            label_start, label_digest = self._labels, _digest(labels)
            self._labels += len(labels)
            self._files[1].write(labels.astype(_LABEL).tobytes())
        targets = int(np.count_nonzero(labels[int(self._decoder) :] != IGNORE))
        sizes = (self._tokens, label_start, len(input_ids), len(labels), targets)
        self._entries.append((*sizes, file, line, input_digest, label_digest, joined))
        self._tokens += len(input_ids)
        self._files[0].write(input_ids.astype(self._token_type).tobytes())
        if len(self._entries) >= _INDEX_BLOCK:
            self._write_entries()
        return targets

    def _write_entries(self) -> None:
        self._files[2].write(np.array(self._entries, INDEX).tobytes())
        self._entries.clear()


def _digest(values: Ints) -> int:
    return xxhash.xxh3_64_intdigest(values.astype("<i4").tobytes())


@dataclass(frozen=True)
class Store:
    """A handle on stored examples. It carries the files' names, which the cache does not hold."""

    folder: Path
    token_type: str
    files: tuple[tuple[str, str], ...]  # each one's name, and what it counts: "line" or "row"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder, self.token_type, self.files)

    @cached_property
    def _index(self) -> Mapped:
        return Mapped(self.folder / "index", INDEX)

    @cached_property
    def _tokens(self) -> Mapped:
        return Mapped(self.folder / "tokens", self.token_type)

    @cached_property
    def _labels(self) -> Mapped:
        return Mapped(self.folder / "labels", _LABEL)

    @property
    def index(self) -> NDArray[Any]:
        return self._index.array

    def example(self, number: int) -> tuple[Ints, Ints]:
        start, label_start, length, label_length, *_ = self._index.span(number, 1).item()
        input_ids = self._tokens.span(start, length).astype(np.int64)
        if label_start < 0:
            return input_ids, input_ids.copy()
        return input_ids, self._labels.span(label_start, label_length).astype(np.int64)

    def origin(self, number: int) -> str:
        (entry,) = self._index.span(number, 1)
        name, unit = self.files[entry["file"]]
        return f"{name}, {unit} {entry['line']}"
