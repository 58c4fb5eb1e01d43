"""A file as a read-only array whose pages load as they are read."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from isotrain.data.rows import Ints

_LARGEST_PAGE = 1 << 21  # A read makes the system map up to this many bytes around it.


class Mapped:
    """`span` and `take` unmap what they touched, so a process does not grow over an epoch.

    The pages stay in the system's cache, where the ranks of a host share them.
    """

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self._map: mmap.mmap | None = None
        self.array: NDArray[Any] = np.empty(0, dtype)
        if path.stat().st_size:
            with path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self.array = np.frombuffer(self._map, dtype)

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
        if self._map is not None:
            size = self.array.itemsize
            first = max(0, start * size - _LARGEST_PAGE) // mmap.PAGESIZE * mmap.PAGESIZE
            self._map.madvise(mmap.MADV_DONTNEED, first, count * size + 2 * _LARGEST_PAGE)
