"""The source `megatron`: a `.bin` file of token ids, whose documents an `.idx` file lists."""

import glob
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from isotrain.data.files import pieces
from isotrain.data.rows import Ints
from isotrain.data.source_api import DataItem
from isotrain.support.digests import digest_of, file_stamp, files_digest
from isotrain.support.errors import UserError
from isotrain.support.quantities import natural_order

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def index_files(path: Path) -> list[Path]:
    """The `.idx` files that a path names. It is a prefix, a `.bin` or `.idx` file, or a glob."""
    pattern = str(path.with_suffix("") if path.suffix in (".bin", ".idx") else path) + ".idx"
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207 (may be absolute)
    return sorted(map(Path, found), key=natural_order)


def is_megatron(path: Path) -> bool:
    if path.suffix not in (".bin", ".idx") and (path.exists() or glob.has_magic(str(path))):
        return False
    if not (indexes := index_files(path)):
        return False
    with indexes[0].open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def megatron_files(item: DataItem) -> "list[TokenFile]":
    if not (found := index_files(item.path)):
        raise UserError(f"{item.key}={item.name}: there is no such pair of .bin and .idx files.")
    return list(map(TokenFile.from_index, found))


@dataclass
class TokenFile:
    """All of a file's documents, or with `most_bytes` a piece that starts at document `offset`."""

    path: Path
    token_type: str
    sequences: int
    documents: int
    size: int
    offset: int = 0
    most_bytes: int | None = None
    following: tuple[int, int] | None = None  # as in `Piece`
    stamp: str = ""  # `stamp`, `content` and `has_checksum` are as in `ShardFile`.
    content: str | None = None
    has_checksum = False
    unit = "document"

    @classmethod
    def from_index(cls, index: Path) -> "TokenFile":
        path = index.with_suffix(".bin")
        try:
            with index.open("rb") as file:
                magic, version, kind, sequences, bounds = _HEADER.unpack(file.read(_HEADER.size))
            whole = index.stat().st_size >= _HEADER.size + 12 * sequences + 8 * bounds
            if magic != _MAGIC or version != 1 or kind not in _TYPES or not whole or bounds < 2:
                raise ValueError("it is empty, cut short, or not Megatron's index of whole numbers")
            stamp, size = digest_of([file_stamp(path), file_stamp(index)]), path.stat().st_size
            return cls(path, _TYPES[kind], sequences, bounds - 1, size, stamp=stamp)
        except (OSError, ValueError, struct.error) as error:
            raise UserError(f"{index}: cannot read this pair of files: {error}.") from None

    @property
    def name(self) -> str:
        return str(self.path)

    def piece(self, offset: int) -> "TokenFile":
        return replace(self, offset=offset, most_bytes=pieces.PIECE_BYTES)

    def read_digest(self) -> str:
        return files_digest([self.path, self.path.with_suffix(".idx")])

    def digest(self) -> str:
        if self.most_bytes is None:
            return self.read_digest()
        if self.from_index(self.path.with_suffix(".idx")).stamp != self.stamp:
            raise UserError(f"{self.name} has changed since the run began.")
        return digest_of([self.content or self.stamp, self.offset])

    def read(self) -> Iterator[tuple[int, int, Ints]]:
        """Each document's number from 1, its first token's place in the file, and its ids."""
        count, item, taken = self.sequences, np.dtype(self.token_type).itemsize, 0
        table = np.asarray(np.memmap(self.path.with_suffix(".idx"), "u1", "r", _HEADER.size))
        sizes, starts = table[: 4 * count].view("<i4"), table[4 * count : 12 * count].view("<i8")
        bounds = table[12 * count :][: 8 * (self.documents + 1)].view("<i8")
        if bounds[0] != 0 or bounds[-1] != count:
            raise UserError(f"{self.name}: the documents in its index leave out some sequences.")
        with self.path.open("rb") as file:
            for number in range(self.offset, self.documents):
                if self.most_bytes and taken >= self.most_bytes:
                    self.following = number, number + 1
                    return
                first, stop = bounds[number : number + 2].tolist()
                if first == stop:
                    continue
                size = int(sizes[first:stop].sum()) * item
                if not (0 <= first < stop <= count and 0 <= starts[first] <= self.size - size):
                    raise UserError(f"{self.name}, document {number + 1}: it is not in the file.")
                start, taken = file.seek(int(starts[first])), taken + size
                ids = np.frombuffer(file.read(size), self.token_type).astype(np.int64)
                yield number + 1, start // item, ids
