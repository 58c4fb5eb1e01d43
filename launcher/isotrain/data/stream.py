"""`data.stream`: rows that are prepared while the run trains on the ones before them.

A shard is one input file, and a piece is a few megabytes of a shard. Each source reads several
shards side by side, one in each lane. A window has the next piece from every lane, and is packed
and shuffled alone. So a row follows from the seed and its position, and no table of rows is
larger than a window. Throughout, `number` is a source's index in `Stream.sources`.
"""

import functools
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np

from isotrain.data.files.inputs import RecordFile, TextFile
from isotrain.data.files.megatron import TokenFile
from isotrain.data.files.pieces import Piece, TextPiece
from isotrain.data.files.shard_files import ShardFile
from isotrain.data.helpers import Helpers
from isotrain.data.rows import ENDLESS, Ints, Row, Rows
from isotrain.data.selection import selection
from isotrain.data.shard_log import ShardLog
from isotrain.data.shards import Preparer, Tokenized
from isotrain.data.skipping import Place, SkippingRows
from isotrain.data.sources import Source
from isotrain.data.store import StoredRows
from isotrain.support.digests import digest_of
from isotrain.support.errors import UserError
from isotrain.support.randomness import permuted

_LANES = 8  # shards in a window; stored runs' order depends on this
_SMALL_CORPUS = 1 << 27  # bytes; a corpus up to this size is hashed before the run starts


@dataclass(frozen=True)
class Cursor:
    """Where a window starts. A checkpoint keeps one for each source."""

    row: int = 0
    epoch: int = 0
    opened: int = 0  # how many shards have been opened in this epoch
    lanes: Sequence[Sequence[int]] = ()  # each a shard's number, and its piece's offset and line
    bad_records: int = 0  # in the windows before this one


@dataclass(frozen=True)
class Stream:
    """A stream's shards and shuffle, which the launcher sends to the ranks."""

    sources: tuple[Source, ...]
    seed: int
    shuffle: bool
    skipped: Sequence[Place] = ()

    @classmethod
    def of(
        cls, sources: Sequence[Source], seed: int, shuffle: bool, skipped: Sequence[Place] = ()
    ) -> "Stream":
        """Without weights, each source has the share that its files have of the bytes."""
        weighted, found = any(source.weight for source in sources), []
        for source in sources:
            files = tuple(_as_shard(file, source.name) for file in source.inputs)
            weight = (source.weight or 1) if weighted else max(1, sum(f.size for f in files))
            found.append(replace(source, inputs=files, weight=weight))
        if sum(file.size for source in found for file in source.inputs) <= _SMALL_CORPUS:
            found = list(map(_hashed, found))
        return cls(tuple(found), seed, shuffle, skipped)

    @property
    def digest(self) -> str | None:
        """A digest of all the shards' content, if the corpus is small."""
        contents = [file.content for source in self.sources for file in source.inputs]
        return digest_of(contents) if all(contents) else None

    @property
    def listing(self) -> list[Any]:
        """Weights, file names and sizes, which identify a corpus without reading it."""
        return [
            [source.weight, [(PurePath(file.name).name, file.size) for file in source.inputs]]
            for source in self.sources
        ]

    def first_windows(self, preparer: Preparer) -> list[Tokenized]:
        windows = []
        for number, source in enumerate(self.sources):
            pieces = self.pieces(number, self.fill_lanes(number, Cursor()))
            window = Tokenized.joined(source, preparer.tokenize_parts(pieces))
            windows.append(replace(window, source=replace(window.source, weight=None)))
        return windows

    def fill_lanes(self, number: int, cursor: Cursor) -> Cursor:
        """Open shards in the free lanes. An epoch ends when all its shards have been read."""
        shards = len(self.sources[number].inputs)
        if cursor.opened == shards and not cursor.lanes:
            cursor = replace(cursor, epoch=cursor.epoch + 1, opened=0)
        new = np.arange(cursor.opened, min(shards, cursor.opened + _LANES - len(cursor.lanes)))
        new = self.shuffled(new, shards, "shards", number, cursor.epoch)
        lanes = (*cursor.lanes, *((shard, 0, 1) for shard in new.tolist()))
        return replace(cursor, opened=cursor.opened + len(new), lanes=lanes)

    def pieces(self, number: int, cursor: Cursor) -> list[Source]:
        source = self.sources[number]
        pieces = (_piece(source.inputs[shard], *place) for shard, *place in cursor.lanes)
        return [replace(source, inputs=(piece,)) for piece in pieces]

    def shuffled(self, places: Ints, size: int, *key: int | str) -> Ints:
        return permuted(places, size, "stream", self.seed, *key) if self.shuffle else places


def _as_shard(file: Any, source: str) -> ShardFile | TokenFile:
    if isinstance(file, TextFile | RecordFile):
        file = ShardFile.local(file.path, file.format, file.encoding)
    if isinstance(file, TokenFile):
        return file
    if not isinstance(file, ShardFile) or file.format not in ("text", "json", "parquet"):
        raise UserError(
            f"{source}: data.stream reads Parquet, Megatron's files, JSON Lines and text. "
            "Convert it, or set data.stream=false."
        )
    return file


def _hashed(source: Source) -> Source:
    with ThreadPoolExecutor(_LANES) as pool:
        files = pool.map(lambda file: replace(file, content=file.read_digest()), source.inputs)
    return replace(source, inputs=tuple(files))


def _piece(shard: ShardFile | TokenFile, offset: int, line: int) -> Piece | TokenFile:
    if isinstance(shard, TokenFile):
        return shard.piece(offset)
    kind = TextPiece if shard.format == "text" else Piece
    return kind(shard, offset, line)


@dataclass(frozen=True)
class _Window:
    start: Cursor
    following: Cursor
    rows: Rows | None
    order: Ints


class StreamedRows:
    """Rows by their position in the run, without an end. Threads may share it."""

    def __init__(
        self,
        stream: Stream,
        preparer: Preparer,
        stored: Sequence[Sequence[Any]] | None = None,
        helped: bool = False,
        note: Callable[[str], None] = lambda text: None,
        log: ShardLog | None = None,
    ) -> None:
        self._stream, self._preparer, self._note = stream, preparer, note
        self.log = log
        weights = [Fraction(str(source.weight)) for source in stream.sources]
        self._shares = [weight / sum(weights[n:]) for n, weight in enumerate(weights)]
        # A stored cursor has its lanes filled already, unless the training data has changed.
        cursors = [Cursor(*saved) for saved in stored] if stored else [Cursor()] * len(weights)
        starts = [stream.fill_lanes(number, cursor) for number, cursor in enumerate(cursors)]
        self._cursors = [[start] for start in starts]
        self._window = functools.lru_cache(4 * len(weights))(self._read_window)
        self._helper_of: dict[tuple[int, int], int] = {}  # by source and shard
        self._lock = threading.Lock()
        work = functools.partial(preparer.tokenize_part, wait=False)
        self.helpers = Helpers(min(preparer.workers, _LANES) if helped else 0, work)
        for number, start in enumerate(starts):
            self._prepare_ahead(number, start)

    def __len__(self) -> int:
        return ENDLESS

    def lengths(self, indices: Ints) -> Ints:
        found = map(self._find, indices.tolist())
        return np.concatenate([rows.lengths(np.array([index])) for rows, index in found])

    def targets(self, indices: Ints) -> Ints:
        found = map(self._find, indices.tolist())
        return np.concatenate([rows.targets(np.array([index])) for rows, index in found])

    def row(self, index: int, epoch: int = 0) -> Row:
        rows, number = self._find(index)
        return rows.row(number)

    def origin(self, index: int) -> str:
        rows, number = self._find(index)
        return rows.origin(number)

    def state(self, position: int) -> list[Any]:
        """For each source, the last known window that starts no later than this position."""
        taken = enumerate(self._rows_taken(position))
        return [astuple(self._cursors[n][self._window_number(n, row)]) for n, row in taken]

    def progress(self, position: int) -> list[dict[str, Any]]:
        """Bad records are counted up to the end of the window that holds the last row taken."""
        found = []
        for number, rows in enumerate(self._rows_taken(position)):
            known = self._cursors[number]
            window = max(0, self._window_number(number, rows - 1))
            bad = known[min(window + 1, len(known) - 1)].bad_records
            name, epoch = self._stream.sources[number].name, known[window].epoch
            found.append({"name": name, "rows": rows, "epoch": epoch, "bad_records": bad})
        return found

    def _rows_taken(self, position: int) -> list[int]:
        """How many rows each source has given before this position.

        Each source in turn takes its share of the positions that the earlier sources have left.
        """
        counts = []
        for share in self._shares:
            counts.append(position * share.numerator // share.denominator)
            position -= counts[-1]
        return counts

    def _find(self, position: int) -> tuple[Rows, int]:
        """The rows of the window that holds this position, and the position's index in them."""
        pairs = zip(self._rows_taken(position), self._rows_taken(position + 1), strict=True)
        number, row = next((n, row) for n, (row, after) in enumerate(pairs) if after > row)
        with self._lock:
            while True:
                window = self._window(number, self._window_number(number, row))
                if window.rows and row < window.following.row:
                    return window.rows, int(window.order[row - window.start.row])

    def _window_number(self, number: int, row: int) -> int:
        return bisect_right(self._cursors[number], row, key=lambda cursor: cursor.row) - 1

    def _read_window(self, number: int, window: int) -> _Window:
        stream, settings, known = self._stream, self._preparer.settings, self._cursors[number]
        start = known[window]
        pieces = list(map(self._preparer.tokenize_part, stream.pieces(number, start)))
        if self.log:
            for shard, *_ in start.lanes:
                self.log.opened(number, shard)
        rows: Rows | None = None
        stores = [piece.store for piece in pieces]
        if any(map(len, stores)):
            pack_to = settings.seq_len if settings.pack else None
            stored = StoredRows(stores, selection(stores, "train", None, None, pack_to)[0])
            rows = SkippingRows.of(stored, stream.skipped) if stream.skipped else stored
        count = len(rows) if rows else 0
        continued = zip(start.lanes, (piece.facts["following"] for piece in pieces), strict=True)
        lanes = tuple((lane[0], *place) for lane, place in continued if place)
        bad = start.bad_records
        bad += sum(piece.facts["counts"].get("bad_records", 0) for piece in pieces)
        following = replace(start, row=start.row + count, lanes=lanes, bad_records=bad)
        following = stream.fill_lanes(number, following)
        if window == len(known) - 1:
            known.append(following)
            self._prepare_ahead(number, following)
            if start.row:  # The launcher has already listed the first window's bad records.
                for fault in chain.from_iterable(piece.faults for piece in pieces):
                    self._note(f"Skipped {fault}")
        order = stream.shuffled(np.arange(count), count, "rows", number, start.row)
        return _Window(start, following, rows, order)

    def _prepare_ahead(self, number: int, cursor: Cursor) -> None:
        """All pieces of a shard go to the same helper, which keeps the shard open."""
        if not (count := len(self.helpers)):
            return
        jobs: list[list[Source]] = [[] for _ in range(count)]
        for lane, piece in zip(cursor.lanes, self._stream.pieces(number, cursor), strict=True):
            helper = self._helper_of.setdefault((number, lane[0]), len(self._helper_of) % count)
            jobs[helper].append(piece)
        self.helpers.give(jobs)
