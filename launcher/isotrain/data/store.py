"""Examples and rows on disk.

A store is the cache entry of one shard, or of one piece of a streamed shard: files of tokens,
labels, values, records and images, and an index. Rows are read from the stores of their sources,
through a table of which examples each row holds.
"""

import json
import mmap
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from isotrain.data.images.image_file import ImageFile
from isotrain.data.rows import IGNORE, Ints, Row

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
        ("prompt_digest", "<u8"),  # 0 unless the row gives its `prompt_length`
        ("value_start", "<i8"),
        ("value_entries", "<i4"),
        ("value_count", "<i4"),
        ("record_start", "<i8"),
        ("record_size", "<i4"),
        ("joined", "?"),  # it shares a row with the example before it
    ]
)
# A span of the file `image_data`, which holds either the image's own bytes or its path.
IMAGE = np.dtype(
    [("example", "<i8"), ("start", "<i8"), ("size", "<i8"), ("digest", "<u8"), ("is_path", "?")]
)
MEMBER = np.dtype([("store", "<i4"), ("example", "<i8")])  # an example of a `JoinedStore`
ROW = np.dtype([("first", "<i8"), ("members", "<i4"), ("length", "<i4"), ("targets", "<i4")])
_LABEL = np.dtype("<i4")
# Only values other than 0 are stored, since few of a classifier's thousands of labels apply.
_VALUE = np.dtype([("place", "<i4"), ("value", "<f8")])
_LARGEST_PAGE = 1 << 21  # A read makes the system map up to this many bytes around it.
_MOST_OPEN = 256  # Each map holds a file open, and a corpus may have thousands of shards.


def token_type(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 2**16 else "<u4"


class StoreWriter(ExitStack):
    """Appends examples to a new store, and closes its files on exit."""

    def __init__(self, folder: Path, tokens: str, *, decoder: bool) -> None:
        super().__init__()
        self._token_type = tokens
        self._first_target = 1 if decoder else 0  # Nothing predicts a decoder's first label.
        names = ("tokens", "labels", "values", "records", "index", "images", "image_data")
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in names}
        self._tokens = self._labels = self._values = self._examples = 0

    def add(self, example: Row, file: int, line: int, joined: bool, at: int | None = None) -> int:
        """Store an example, and return how many of its tokens the loss counts.

        `at` is the offset of its tokens in a Megatron file, which is read in place and not copied.
        """
        input_ids, labels = example.input_ids, example.labels
        label_start = -1
        input_digest = label_digest = _digest(input_ids)
        if labels is not input_ids and not np.array_equal(labels, input_ids):
            label_start, label_digest = self._labels, _digest(labels)
            self._labels += len(labels)
            self._files["labels"].write(labels.astype(_LABEL).tobytes())
        if len(values := np.asarray(example.values, "<f8")):
            label_digest = xxhash.xxh3_64_intdigest(values.tobytes(), seed=label_digest)
        record = b""
        if example.record is not None:
            record = json.dumps(example.record, default=str).encode()
            label_digest = xxhash.xxh3_64_intdigest(record, seed=label_digest)
        record_span = self._files["records"].tell(), self._files["records"].write(record)
        prompt_digest = _digest(input_ids[: example.prompt_length])
        for image in chain(*example.images):
            input_digest = xxhash.xxh3_64_intdigest(image.digest.to_bytes(8), seed=input_digest)
            prompt_digest = xxhash.xxh3_64_intdigest(image.digest.to_bytes(8), seed=prompt_digest)
            self._add_image(image)
        self._examples += 1
        targets = int(np.count_nonzero(labels[self._first_target :] != IGNORE))
        sizes = (
            self._tokens if at is None else at,
            label_start,
            len(input_ids),
            len(labels),
            targets,
        )
        digests = input_digest, label_digest, prompt_digest if example.prompt_length else 0
        entry = (*sizes, file, line, *digests, *self._add_values(values), *record_span, joined)
        self._files["index"].write(np.array(entry, INDEX).tobytes())
        if at is None:
            self._tokens += len(input_ids)
            self._files["tokens"].write(input_ids.astype(self._token_type).tobytes())
        return targets

    def _add_values(self, values: NDArray[Any]) -> tuple[int, int, int]:
        start = self._values
        if len(values) and len(places := np.flatnonzero(values)):
            entries = np.empty(len(places), _VALUE)
            entries["place"], entries["value"] = places, values[places]
            self._files["values"].write(entries.tobytes())
            self._values += len(places)
        return start, self._values - start, len(values)

    def _add_image(self, image: ImageFile) -> None:
        source, data = image.source, self._files["image_data"]
        span = data.tell(), data.write(bytes(source))
        entry = (self._examples, *span, image.digest, isinstance(source, Path))
        self._files["images"].write(np.array(entry, IMAGE).tobytes())


def _digest(values: Ints) -> int:
    return xxhash.xxh3_64_intdigest(values.astype("<i4").tobytes())


@dataclass(frozen=True, eq=False)
class _Mapped:
    """A file as a read-only array, which is mapped while it is in use.

    `span` and `take` unmap what they touched, so a process does not grow over an epoch.
    The pages stay in the system's cache, where the ranks of a host share them.
    """

    path: Path
    dtype: DTypeLike

    @property
    def array(self) -> NDArray[Any]:
        return _opened(self)[1]

    def span(self, start: int, count: int) -> NDArray[Any]:
        values = self.array[start : start + count].copy()
        self._release(start, count)
        return values

    def take(self, indices: Ints, field: str) -> Ints:
        positions = np.asarray(indices, np.int64)
        values = self.array[field][positions].astype(np.int64)
        self._release(0, len(self.array))
        return values

    def _release(self, start: int, count: int) -> None:
        size = self.array.itemsize
        first = max(0, start * size - _LARGEST_PAGE) // mmap.PAGESIZE * mmap.PAGESIZE
        _opened(self)[0].madvise(mmap.MADV_DONTNEED, first, count * size + 2 * _LARGEST_PAGE)


@lru_cache(maxsize=_MOST_OPEN)
def _opened(mapped: _Mapped) -> tuple[Any, NDArray[Any]]:
    with mapped.path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    return mapping, np.frombuffer(mapping, mapped.dtype, size // np.dtype(mapped.dtype).itemsize)


class Store:
    """A handle on stored examples. It carries the files' names, which the cache does not hold."""

    def __init__(
        self,
        folder: Path,
        tokens: str,
        files: Sequence[tuple[str, str]],
        token_file: Path | None = None,
    ) -> None:
        self.folder = folder
        self.files = files  # each one's name, and what it counts: "line" or "row"
        self._index = _Mapped(folder / "index", INDEX)
        self._tokens = _Mapped(token_file or folder / "tokens", tokens)
        self._labels = _Mapped(folder / "labels", _LABEL)
        self._values = _Mapped(folder / "values", _VALUE)
        self._records = _Mapped(folder / "records", "u1")
        self._has_records = self._records.path.stat().st_size > 0
        self._images = _Mapped(folder / "images", IMAGE)
        self._image_data = _Mapped(folder / "image_data", "u1")
        self.has_images = self._images.path.stat().st_size > 0

    def __len__(self) -> int:
        return self._index.path.stat().st_size // INDEX.itemsize

    def column(self, name: str) -> NDArray[Any]:
        return self._index.array[name].copy()

    def example(self, number: int) -> tuple[Ints, Ints]:
        start, label_start, length, label_length, *_ = self._index.span(number, 1).item()
        input_ids = self._tokens.span(start, length).astype(np.int64)
        if label_start < 0:
            return input_ids, input_ids.copy()
        return input_ids, self._labels.span(label_start, label_length).astype(np.int64)

    def values(self, number: int) -> list[float]:
        if not self._has_values:
            return []
        (entry,) = self._index.span(number, 1)
        values = np.zeros(entry["value_count"])
        if count := int(entry["value_entries"]):
            stored = self._values.span(int(entry["value_start"]), count)
            values[stored["place"]] = stored["value"]
        return list(values.tolist())

    @cached_property
    def _has_values(self) -> bool:
        """Every example has as many values as the first."""
        return bool(self._index.array[0]["value_count"])

    def record(self, number: int) -> Any:
        if not self._has_records:
            return None
        start, size = self._index.span(number, 1)[["record_start", "record_size"]].item()
        return json.loads(self._records.span(start, size).tobytes()) if size else None

    def images(self, number: int) -> tuple[ImageFile, ...]:
        if not self.has_images:
            return ()
        first, end = (bisect_left(self._images.array["example"], n) for n in (number, number + 1))
        return tuple(map(self._image, self._images.array[first:end]))

    def image_paths(self) -> Iterator[Path]:
        entries = self._images.array
        return (Path(str(self._image(entry).source)) for entry in entries[entries["is_path"]])

    def _image(self, entry: Any) -> ImageFile:
        _, start, size, digest, is_path = entry.item()
        data = self._image_data.span(start, size).tobytes()
        return ImageFile(Path(os.fsdecode(data)) if is_path else data, digest)

    def is_from(self, name: str, line: int | None) -> NDArray[np.bool_]:
        """For each example, whether it starts in this file, and in this line if one is given."""
        index = self._index.array
        chosen = np.isin(index["file"], [n for n, file in enumerate(self.files) if file[0] == name])
        return chosen if line is None else chosen & (index["line"] == line)

    def origin(self, number: int) -> str:
        (entry,) = self._index.span(number, 1)
        return _where(self.files[entry["file"]], entry["line"])


def _where(file: tuple[str, str], line: int) -> str:
    name, unit = file
    return f"{name}, {unit} {line}"


class JoinedStore:
    """The stores of one source. Its examples and files are numbered through them all."""

    def __init__(self, parts: Sequence[Store]) -> None:
        self.parts, self._starts = parts, list(accumulate(map(len, parts), initial=0))
        self.key = " ".join(part.folder.name for part in parts)
        self.files = [file for part in parts for file in part.files]

    def __len__(self) -> int:
        return self._starts[-1]

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([part.column(name) for part in self.parts])

    def where(self, file: int, line: int) -> str:
        return _where(self.files[file], line)

    def find(self, example: int) -> tuple[Store, int]:
        """The store that holds this example, and the example's number in that store."""
        part = bisect_right(self._starts, example) - 1
        return self.parts[part], example - self._starts[part]


class StoredRows:
    """The folder holds `rows`, each of which is a range of `members`."""

    def __init__(self, stores: Sequence[JoinedStore], folder: Path, aligned: bool = True) -> None:
        self.stores, self._aligned = stores, aligned
        self._rows = _Mapped(folder / "rows", ROW)
        self._members = _Mapped(folder / "members", MEMBER)

    def __len__(self) -> int:
        return len(self._rows.array)

    def lengths(self, indices: Ints) -> Ints:
        return self._rows.take(indices, "length")

    def targets(self, indices: Ints) -> Ints:
        return self._rows.take(indices, "targets")

    def row(self, index: int, epoch: int = 0) -> Row:
        members = self._members_of(index)
        examples = [store.example(number) for store, number in members]
        values = tuple(value for store, number in members for value in store.values(number))
        images = tuple(store.images(number) for store, number in members)
        images = images if any(images) else ()
        if len(examples) == 1:
            store, number = members[0]
            return Row(*examples[0], values=values, images=images, record=store.record(number))
        if self._aligned:  # No example may be predicted from the end of the one before it.
            for _, labels in examples:
                labels[0] = IGNORE
        return Row(
            np.concatenate([input_ids for input_ids, _ in examples]),
            np.concatenate([labels for _, labels in examples]),
            tuple(len(input_ids) for input_ids, _ in examples),
            values,
            images,
        )

    def origin(self, index: int) -> str:
        origins = (store.origin(number) for store, number in self._members_of(index))
        return "; ".join(dict.fromkeys(origins))

    def examples_at(self, name: str, line: int | None) -> list[tuple[int, int]]:
        """The examples from this line of a file, or from all of it: each one's row and place."""
        found, members, firsts = [], self._members.array, self._rows.array["first"]
        for number, store in enumerate(self.stores):
            chosen = np.concatenate([part.is_from(name, line) for part in store.parts])
            own = np.flatnonzero(members["store"] == number)
            for member in own[chosen[members["example"][own]]].tolist():
                row = int(np.searchsorted(firsts, member, "right")) - 1
                found.append((row, member - int(firsts[row])))
        return found

    def _members_of(self, index: int) -> list[tuple[Store, int]]:
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} of {len(self)}")
        first, count, *_ = self._rows.span(int(index), 1).item()
        members = self._members.span(first, count).tolist()
        return [self.stores[store].find(example) for store, example in members]
