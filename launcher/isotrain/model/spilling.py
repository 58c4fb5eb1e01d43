"""Keeps a model's weights in a file where memory is short."""

import ctypes
import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

_SEGMENT_BYTES = 1 << 32  # each mapping holds a file descriptor, so one serves many weights
_RELEASE_SECONDS = 0.01
# glibc would keep the memory of each weight that has been written out, and seldom use it again.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda spare: None)


Spill = Callable[[Tensor], Tensor]  # moves a weight to other storage on the host


@contextmanager
def spilling(folder: Path, room: int) -> Iterator[Spill]:
    """Yields a function that keeps `room` bytes of weights in memory, and the rest in mapped files.

    Merging and saving touch every page, so a thread keeps releasing the pages to the files.
    """
    segments: list[mmap.mmap] = []
    files, done = ExitStack(), threading.Event()
    file: IO[bytes]

    def place(value: Tensor) -> Tensor:
        nonlocal room, file
        room -= value.nbytes
        if room >= 0 or not value.nbytes:
            return value
        if not segments or file.tell() + value.nbytes > len(segments[-1]):
            # The file is sparse and unnamed: it uses only the disk that is written, until exit.
            file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            file.truncate(max(_SEGMENT_BYTES, value.nbytes))
            segments.append(mmap.mmap(file.fileno(), 0))
        start = file.tell()
        # On a full disk `write` raises, while a store into the mapping would die of SIGBUS.
        file.write(value.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.seek(-value.nbytes % mmap.PAGESIZE, os.SEEK_CUR)
        file.flush()
        _trim(0)
        flat = torch.frombuffer(segments[-1], dtype=value.dtype, count=value.numel(), offset=start)
        return flat.view(value.shape)

    def release() -> None:
        while not done.wait(_RELEASE_SECONDS):
            for segment in segments:
                segment.madvise(mmap.MADV_DONTNEED)

    thread = threading.Thread(target=release, daemon=True)
    thread.start()
    try:
        with files:
            yield place
    finally:
        done.set()
        thread.join()
