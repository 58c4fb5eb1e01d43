"""`cluster=ssh` runs this on each host. The request comes on stdin, and events go to stdout."""

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

from isotrain.cli.host import run_request
from isotrain.launch.clusters.ssh_sessions import MARK
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.secrets import redact
from isotrain.launch.signals import StopSignals


class _Relay(Display):
    """Sends the progress to the machine that started us, which shows it."""

    def __init__(self, send: Callable[..., None]) -> None:
        super().__init__()
        self._send = send

    def note(self, text: str) -> None:
        self._send("note", text=redact(text))

    def begin(self, done_steps: int, steps: int) -> None:
        self._send("begin", done_steps=done_steps, steps=steps)

    def step(self, metrics: dict[str, Any]) -> None:
        self._send("step", metrics=metrics)

    def end(self) -> None:
        self._send("end")


def main() -> None:
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = os.fdopen(os.dup(0), "rb")

    def send(kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            print(f"\n{MARK}{json.dumps({'type': kind, **fields})}", file=events, flush=True)

    with StopSignals() as signals:
        if not (line := requests.readline()):
            sys.exit(1)
        request = json.loads(line)
        os.environ.update(request["environment"])
        threading.Thread(target=_watch_stdin, args=(requests,), daemon=True).start()
        # Unless the run can go on without a dead host, the launching machine does the restarts.
        node, cluster = Node(**request["node"]), request["config"]["cluster"]
        outcome = run_request(
            request,
            node,
            signals,
            Display(quiet=True) if node.rank else _Relay(send),
            restarts=cluster["restarts"] if cluster["min_hosts"] else None,
            listening=lambda port: send("listening", port=port),
        )
        send("verdict", verdict=outcome)
        os._exit(0)  # An orderly exit would wait for the thread that reads stdin.


def _watch_stdin(requests: BinaryIO) -> None:
    """Any further line asks to stop. The end of stdin means that the ssh session has ended."""
    with contextlib.suppress(OSError):
        for _ in requests:
            os.kill(os.getpid(), signal.SIGTERM)
    os._exit(1)


if __name__ == "__main__":
    main()
