"""Forked processes that fill the data cache ahead of the one that reads it."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, NoReturn


class Helpers(ExitStack):
    """Helpers return neither results nor errors.

    The parent builds any cache entry that it finds missing, and so meets the same error itself.
    """

    def __init__(self, count: int, work: Callable[[Any], Any]) -> None:
        super().__init__()
        self._pipes: list[Any] = []
        for _ in range(count):
            receiving, sending = multiprocessing.Pipe(duplex=False)
            self._pipes.append(sending)
            if (pid := os.fork()) == 0:  # A tokenizer and a plugin's shapes need not pickle.
                self._serve(receiving, work)
            receiving.close()
            self.callback(os.waitpid, pid, 0)
            self.callback(sending.close)
            self.callback(os.kill, pid, signal.SIGKILL)

    def __len__(self) -> int:
        return len(self._pipes)

    def give(self, jobs: Sequence[Sequence[Any]]) -> None:
        """`jobs` has a list for each helper."""
        for pipe, queue in zip(self._pipes, jobs, strict=True):
            with suppress(OSError):
                pipe.send(queue)

    def _serve(self, receiving: Any, work: Callable[[Any], Any]) -> NoReturn:
        """The work has a thread of its own, so that a helper ends as soon as its parent does."""
        try:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            for pipe in self._pipes:
                pipe.close()
            pool = ThreadPoolExecutor(1)
            while True:
                for job in receiving.recv():
                    pool.submit(work, job)
        finally:
            os._exit(0)
