"""Forked processes that work ahead of the one that reads the data.

They return no errors. The parent does any work that it finds undone, and so meets the same error.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_BLOCK = 128  # items that a process takes in each of its turns
_MOST_PROCESSES = 8  # More would only wait for the parent, which reads and stores every item.


def _fork(stack: ExitStack, work: Callable[[], None], parents_pipes: Sequence[Any]) -> None:
    """The process ends with `stack`. It is forked, since tokenizers and shapes need not pickle."""
    if (pid := os.fork()) == 0:
        try:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            for pipe in parents_pipes:  # Otherwise it would not notice the parent's death.
                pipe.close()
            work()
        finally:
            os._exit(0)
    stack.callback(os.waitpid, pid, 0)
    stack.callback(os.kill, pid, signal.SIGKILL)


class Helpers(ExitStack):
    """Processes that fill the data cache, and return nothing."""

    def __init__(self, count: int, work: Callable[[Any], Any]) -> None:
        super().__init__()
        self._pipes: list[Any] = []
        for _ in range(count):
            receiving, sending = multiprocessing.Pipe(duplex=False)
            self._pipes.append(self.enter_context(sending))
            with receiving:
                _fork(self, partial(self._serve, receiving, work), self._pipes)

    def __len__(self) -> int:
        return len(self._pipes)

    def give(self, jobs: Sequence[Sequence[Any]]) -> None:
        """`jobs` has a list for each helper."""
        for pipe, queue in zip(self._pipes, jobs, strict=True):
            with suppress(OSError):
                pipe.send(queue)

    @staticmethod
    def _serve(receiving: Any, work: Callable[[Any], Any]) -> None:
        """The work has a thread of its own, so that a helper ends as soon as its parent does."""
        pool = ThreadPoolExecutor(1)
        while True:
            for job in receiving.recv():
                pool.submit(work, job)


@contextmanager
def results_ahead(
    read: Callable[[], Iterable[Item]], work: Callable[[Item], Result | None], processes: int
) -> Iterator[Iterator[Result | None]]:
    """Gives `work(item)` for each item of `read()` in order, or None where the caller must do it.

    The caller and its helpers take turns at blocks of items. Each helper calls `read` for itself.
    """
    processes = min(processes, _MOST_PROCESSES)

    def send_blocks(turn: int, pipe: Any) -> None:
        block = []
        for number, item in enumerate(read()):
            if number // _BLOCK % processes == turn:
                block.append(work(item))
            if len(block) == _BLOCK:  # An incomplete last block is left to the caller.
                pipe.send(block)
                block = []

    def results(pipes: Sequence[Any]) -> Iterator[Result | None]:
        with suppress(EOFError, OSError):  # A helper has ended.
            while True:
                yield from repeat(None, _BLOCK)
                for pipe in pipes:
                    yield from pipe.recv()
        yield from repeat(None)

    with ExitStack() as stack:
        pipes: list[Any] = []
        for turn in range(1, processes):
            receiving, sending = multiprocessing.Pipe(duplex=False)
            pipes.append(stack.enter_context(receiving))
            with sending:
                _fork(stack, partial(send_blocks, turn, sending), pipes)
        yield results(pipes)
