"""This runs inside a rank's process, and reports its progress and its end to the launcher."""

import dataclasses
import faulthandler
import json
import os
import signal
import struct
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from isotrain.job import Job, Place
from isotrain.launch import failures, forkserver
from isotrain.launch.host import RunRank
from isotrain.launch.workers import Descriptor

DUMP_STACK = signal.SIGQUIT
STARTING = "starting"


@dataclass(frozen=True)
class StoreAddress:
    """The ranks of an attempt meet at this TCPStore."""

    host: str
    port: int
    timeout: float
    listener: Descriptor | None  # Rank 0 serves the store on this socket.


class HeartbeatFile:
    """A nameless file where a rank posts its phase and its counts, then its stack when asked.

    A message per phase would wake the launcher several times a step, on cores that are training.
    """

    _RECORD = struct.Struct("d??246s")
    _COUNTS = struct.Struct("4096s")

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):  # This works on a full disk too.
            self.fd = Descriptor(os.memfd_create("isotrain-heartbeat"))
        else:
            with tempfile.TemporaryFile() as file:
                self.fd = Descriptor(os.dup(file.fileno()))
        self.post(STARTING, training=False, signalled=False)
        self.post_counts({})
        os.lseek(self.fd, 0, os.SEEK_END)

    def post(self, phase: str, *, training: bool, signalled: bool) -> None:
        record = self._RECORD.pack(time.monotonic(), training, signalled, phase.encode())
        os.pwrite(self.fd, record, 0)

    def read(self) -> tuple[float, bool, bool, str]:
        """Return when it was posted, whether training began and a signal came, and the phase."""
        *facts, phase = self._RECORD.unpack(os.pread(self.fd, self._RECORD.size, 0))
        return facts[0], facts[1], facts[2], phase.rstrip(b"\0").decode(errors="ignore")

    def post_counts(self, counts: dict[str, int]) -> None:
        os.pwrite(self.fd, self._COUNTS.pack(json.dumps(counts).encode()), self._RECORD.size)

    def counts(self) -> dict[str, int]:
        text = os.pread(self.fd, self._COUNTS.size, self._RECORD.size).rstrip(b"\0")
        try:
            return dict(json.loads(text))
        except ValueError:  # There are more groups than it has room for.
            return {}

    def stack(self) -> str:
        start = self._RECORD.size + self._COUNTS.size
        return os.pread(self.fd, 1 << 20, start).decode(errors="replace")


class RankLink:
    """Implements the `Link` of job.py."""

    def __init__(
        self, channel: Connection, heartbeat_file: HeartbeatFile, place: Place, store: StoreAddress
    ) -> None:
        self.current_phase = STARTING
        self._channel = channel
        self._heartbeat_file = heartbeat_file
        self._place = place
        self._address = store
        self._sending = threading.Lock()  # The checkpoint's writer has a thread of its own.
        self._store: Any = None
        self._training = False
        self._signalled = False

    @property
    def stop_requested(self) -> bool:
        # The launcher's only message asks to stop, and is left unread so that it keeps asking.
        return self._signalled or self._channel.poll()

    def store(self) -> Any:
        if self._store is None:
            from torch.distributed import TCPStore

            self._store = TCPStore(
                self._address.host,
                self._address.port,
                self._place.world_size,
                is_master=self._place.rank == 0,
                timeout=timedelta(seconds=self._address.timeout),
                wait_for_workers=False,
                master_listen_fd=self._address.listener,
            )
        return self._store

    def phase(self, text: str) -> None:
        self.current_phase = text
        self._training = self._training or text.startswith("step ")
        self._heartbeat_file.post(text, training=self._training, signalled=self._signalled)

    def watch(self, counts: Callable[[], dict[str, int]]) -> None:
        def post() -> None:
            while True:
                self._heartbeat_file.post_counts(counts())
                time.sleep(1)

        threading.Thread(target=post, daemon=True).start()

    def note(self, text: str) -> None:
        print(text, flush=True)
        self.send({"type": "note", "text": text})

    def progress(self, metrics: dict[str, Any]) -> None:
        plain = {key: value for key, value in metrics.items() if type(value) in (int, float)}
        self.send({"type": "progress", "metrics": plain})

    def send(self, event: dict[str, Any]) -> None:
        with self._sending:
            self._channel.send(event)

    def catch_signal(self, *_: object) -> None:
        self._signalled = True
        self.phase(self.current_phase)


@dataclass(frozen=True)
class RankTask:
    """Everything that a rank's process is given."""

    run_rank: RunRank
    job: Job
    place: Place
    store: StoreAddress
    title: str
    log: str
    lock: Descriptor | None  # The run's folder stays locked for as long as a rank lives.


def rank_main(task: RankTask, channel: Connection, heartbeat_file: HeartbeatFile) -> None:
    faulthandler.enable()
    faulthandler.register(DUMP_STACK, file=heartbeat_file.fd)
    link = RankLink(channel, heartbeat_file, task.place, task.store)
    forkserver.catch_stop_signals(link.catch_signal)
    ending: dict[str, Any]
    try:
        ending = {"outcome": task.run_rank(task.job, task.place, link)}
    except BaseException as error:
        failure = failures.rank_raised(error, f"{task.title} ({link.current_phase})", task.log)
        ending = {"failure": dataclasses.asdict(failure)}
        traceback.print_exc()
    forkserver.flush_output()
    link.send({"type": "ended", **ending})
    # Rank 0 holds the store, and any rank's exit breaks connections that a slower one still uses.
    while channel.recv() != "leave":
        pass
