"""Turn stop signals to the launcher into a request to save and then stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from isotrain.launch.forkserver import STOP_SIGNALS


class Interrupted(BaseException):
    """A stop request at a moment when there is nothing to save."""


class StopSignals:
    """Catches the stop signals inside its `with` block, if that runs in the main thread."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._interruptible = False
        self._previous: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        return bool(self.received)

    @property
    def hurried(self) -> bool:
        """Whether Ctrl-C followed an earlier request. A scheduler's repeats do not count."""
        return signal.SIGINT in self.received[1:]

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raise `Interrupted` out of this block as soon as a stop is requested."""
        try:
            self._interruptible = True
            if self.requested:
                raise Interrupted
            yield
        finally:
            self._interruptible = False

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            numbers = list(STOP_SIGNALS)
            # Under nohup, SIGHUP is ignored and must stay so.
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._catch) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        if self._interruptible:
            self._interruptible = False  # Clearing up must not be interrupted in turn.
            raise Interrupted
