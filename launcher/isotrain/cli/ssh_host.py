"""`cluster=ssh` runs this on each host. The order comes on stdin, and events go to stdout."""

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

from isotrain.cli.host import carry_out
from isotrain.launch.clusters.ssh_sessions import MARK
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.secrets import redact
from isotrain.launch.signals import StopSignals


class _Relay(Display):
    """Sends the progress to the machine that started us, which shows it."""

    def __init__(self, tell: Callable[..., None]) -> None:
        super().__init__()
        self._tell = tell

    def note(self, text: str) -> None:
        self._tell("note", text=redact(text))

    def begin(self, done_steps: int, steps: int) -> None:
        self._tell("begin", done_steps=done_steps, steps=steps)

    def step(self, metrics: dict[str, Any]) -> None:
        self._tell("step", metrics=metrics)

    def end(self) -> None:
        self._tell("end")


def main() -> None:
    news = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    orders = os.fdopen(os.dup(0), "rb")

    def tell(kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            print(f"\n{MARK}{json.dumps({'type': kind, **fields})}", file=news, flush=True)

    with StopSignals() as signals:
        order = json.loads(orders.readline() or sys.exit(1))
        os.environ.update(order["environment"])
        threading.Thread(target=_obey, args=(orders,), daemon=True).start()
        node = Node(**order["node"])
        verdict = carry_out(
            order,
            node,
            signals,
            Display(quiet=True) if node.rank else _Relay(tell),
            restarts=None,  # The starter restarts, since only it can replace a host that died.
            listening=lambda port: tell("listening", port=port),
        )
        tell("verdict", verdict=verdict)
        os._exit(0)  # An orderly exit would wait for the thread that reads stdin.


def _obey(orders: BinaryIO) -> None:
    """Any further line asks to stop. The end of stdin means that nobody is watching any more."""
    with contextlib.suppress(OSError):
        for _ in orders:
            os.kill(os.getpid(), signal.SIGTERM)
    os._exit(1)


if __name__ == "__main__":
    main()
