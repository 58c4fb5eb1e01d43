"""`data.stream`: rows that are prepared while the run trains on the ones before them.

A source is read in windows. Each has the next piece of several shards, and is packed and shuffled
alone. So a row follows from the seed and its position, and no table outgrows a window.
"""

import functools
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np

from isotrain.data.files.inputs import RecordFile, TextFile
from isotrain.data.files.megatron import TokenFile
from isotrain.data.files.pieces import piece_of
from isotrain.data.files.shard_files import ShardFile
from isotrain.data.helpers import Helpers
from isotrain.data.rows import Ints, Row
from isotrain.data.selection import selection
from isotrain.data.shard_log import ShardLog
from isotrain.data.shards import Preparer, Tokenized
from isotrain.data.sources import Source
from isotrain.data.store import StoredRows
from isotrain.support.digests import digest_of
from isotrain.support.errors import UserError
from isotrain.support.randomness import permuted

_LANES = 8  # shards in a window; stored runs' order depends on this
_SMALL_CORPUS = 1 << 27  # bytes; hashing so many does not hold up the start


@dataclass(frozen=True)
class Cursor:
    """Where a window starts. A checkpoint keeps one for each source."""

    row: int = 0
    epoch: int = 0
    opened: int = 0  # shards, in this epoch
    lanes: Sequence[Sequence[int]] = ()  # each a shard's number, and its piece's offset and line
    bad_records: int = 0  # before it


@dataclass(frozen=True)
class Stream:
    """What a job carries."""

    sources: tuple[Source, ...]
    seed: int
    shuffle: bool

    @classmethod
    def of(cls, sources: Sequence[Source], seed: int, shuffle: bool) -> "Stream":
        """Without weights, each source has the share that its files have of the bytes."""
        weighted, found = any(source.weight for source in sources), []
        for source in sources:
            files = tuple(_as_shard(file, source.name) for file in source.inputs)
            weight = (source.weight or 1) if weighted else max(1, sum(f.size for f in files))
            found.append(replace(source, inputs=files, weight=weight))
        if sum(file.size for source in found for file in source.inputs) <= _SMALL_CORPUS:
            found = list(map(_hashed, found))
        return cls(tuple(found), seed, shuffle)

    @property
    def digest(self) -> str | None:
        """Of all the shards' content, if the corpus is small."""
        contents = [file.content for source in self.sources for file in source.inputs]
        return digest_of(contents) if all(contents) else None

    @property
    def listing(self) -> list[Any]:
        """All that tells one corpus from another without reading it."""
        return [
            [one.weight, [(PurePath(file.name).name, file.size) for file in one.inputs]]
            for one in self.sources
        ]

    def first_windows(self, preparer: Preparer) -> list[Tokenized]:
        firsts = (self.pieces(n, self.filled(n, Cursor())) for n in range(len(self.sources)))
        joined = map(Tokenized.joined, self.sources, map(preparer.several, firsts))
        return [replace(one, source=replace(one.source, weight=None)) for one in joined]

    def filled(self, number: int, cursor: Cursor) -> Cursor:
        """Open shards in the free lanes. An epoch ends when all its shards have."""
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


def _piece(file: ShardFile | TokenFile, offset: int, line: int) -> Any:
    return file.piece(offset) if isinstance(file, TokenFile) else piece_of(file, offset, line)


@dataclass(frozen=True)
class _Window:
    start: Cursor
    following: Cursor
    rows: StoredRows | None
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
        starts = [stream.filled(number, Cursor()) for number in range(len(weights))]
        if stored:
            starts = [self._resumed(number, Cursor(*one)) for number, one in enumerate(stored)]
        self._cursors = [[start] for start in starts]
        self._window = functools.lru_cache(4 * len(weights))(self._read_window)
        self._turns: dict[tuple[int, int], int] = {}  # by source and shard
        self._lock = threading.Lock()
        work = functools.partial(preparer.shard, wait=False)
        self.helpers = Helpers(min(preparer.workers, _LANES) if helped else 0, work)
        for number, start in enumerate(starts):
            self._prepare_ahead(number, start)

    def _resumed(self, number: int, cursor: Cursor) -> Cursor:
        """A cursor without lanes has lost its place, since the list of shards was corrected."""
        return cursor if cursor.lanes else self._stream.filled(number, cursor)

    def __len__(self) -> int:
        return 1 << 53

    def lengths(self, indices: Ints) -> Ints:
        return np.concatenate([rows.lengths(own) for rows, own in self._runs(indices)])

    def targets(self, indices: Ints) -> Ints:
        return np.concatenate([rows.targets(own) for rows, own in self._runs(indices)])

    def row(self, index: int, epoch: int = 0) -> Row:
        return StoredRows.row(*self._find(index))

    def origin(self, index: int) -> str:
        return StoredRows.origin(*self._find(index))

    def state(self, position: int) -> list[Any]:
        """For each source, the last known window that starts no later than this position."""
        taken = enumerate(self._taken(position))
        return [astuple(self._cursors[n][self._window_number(n, row)]) for n, row in taken]

    def progress(self, position: int) -> list[dict[str, Any]]:
        """Bad records are counted up to the end of the window that holds the last row taken."""
        found = []
        for number, rows in enumerate(self._taken(position)):
            known = self._cursors[number]
            window = max(0, self._window_number(number, rows - 1))
            bad = known[min(window + 1, len(known) - 1)].bad_records
            name, epoch = self._stream.sources[number].name, known[window].epoch
            found.append({"name": name, "rows": rows, "epoch": epoch, "bad_records": bad})
        return found

    def _taken(self, position: int) -> list[int]:
        """Each source in turn takes its share of the positions that those before it have left."""
        counts = []
        for share in self._shares:
            counts.append(position * share.numerator // share.denominator)
            position -= counts[-1]
        return counts

    def _runs(self, indices: Ints) -> Iterator[tuple[StoredRows, Ints]]:
        return ((rows, np.array([own])) for rows, own in map(self._find, indices.tolist()))

    def _find(self, position: int) -> tuple[StoredRows, int]:
        pairs = zip(self._taken(position), self._taken(position + 1), strict=True)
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
        pieces = list(map(self._preparer.shard, stream.pieces(number, start)))
        if self.log:
            for shard, *_ in start.lanes:
                self.log.opened(number, shard)
        rows, stores = None, [piece.store for piece in pieces]
        if any(map(len, stores)):
            pack_to = settings.seq_len if settings.pack else None
            rows = StoredRows(stores, selection(stores, "train", None, None, pack_to)[0])
        count = len(rows) if rows else 0
        going_on = zip(start.lanes, (piece.facts["following"] for piece in pieces), strict=True)
        lanes = tuple((lane[0], *place) for lane, place in going_on if place)
        bad = start.bad_records + sum(one.facts["counts"].get("bad_records", 0) for one in pieces)
        following = replace(start, row=start.row + count, lanes=lanes, bad_records=bad)
        following = stream.filled(number, following)
        if window == len(known) - 1:
            known.append(following)
            self._prepare_ahead(number, following)
            # The launch has listed those of the first window.
            for fault in (fault for one in pieces if start.row for fault in one.faults):
                self._note(f"Skipped {fault}")
        order = stream.shuffled(np.arange(count), count, "rows", number, start.row)
        return _Window(start, following, rows, order)

    def _prepare_ahead(self, number: int, cursor: Cursor) -> None:
        """A shard stays with one helper, which has it open."""
        if not (count := len(self.helpers)):
            return
        jobs: list[list[Source]] = [[] for _ in range(count)]
        for lane, piece in zip(cursor.lanes, self._stream.pieces(number, cursor), strict=True):
            turn = self._turns.setdefault((number, lane[0]), len(self._turns))
            jobs[turn % count].append(piece)
        self.helpers.give(jobs)
