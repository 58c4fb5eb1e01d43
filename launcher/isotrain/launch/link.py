"""This runs inside a rank's process, and reports its progress and its end to the launcher."""

import faulthandler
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
from typing import Any, NamedTuple

from isotrain.launch import failures, forkserver
from isotrain.launch.network import Event
from isotrain.launch.workers import Descriptor
from isotrain.runtime.job import Job, Link, Outcome, RankInfo

RunRank = Callable[[Job, RankInfo, Link], Outcome]
DUMP_STACK = signal.SIGQUIT
STARTING = "starting"
IMPORT_SECONDS = 300.0  # Without a preloaded fork server, a rank's imports may take this long.
_TORCH_MARGIN = 120.0  # The launcher must time out before torch, since it can name the hung rank.


@dataclass(frozen=True)
class Start:
    """What every rank of a host is given, once the hosts agree."""

    run_rank: RunRank
    job: Job
    store: tuple[str, int]  # The ranks meet at a TCPStore with this host and port.
    address: str  # The other hosts reach this one here.
    logs: str  # Messages name the run's folder by this path, which is host 0's.
    listener: Descriptor | None = None  # Rank 0 serves the store on this socket.
    lock: Descriptor | None = None  # The run's folder stays locked for as long as a rank lives.

    def title(self, info: RankInfo) -> str:
        on_host = f" on host {info.host_rank}" if self.job.config.cluster.hosts > 1 else ""
        return f"Rank {info.rank}{on_host}"

    def log(self, info: RankInfo) -> str:
        return f"{self.logs}/{failures.log_of(info.rank)}"


class Status(NamedTuple):
    phase: str
    since: float
    training: bool = False  # The rank has begun work that is worth saving before it stops.
    signalled: bool = False


class HeartbeatFile:
    """A nameless file where a rank posts its status, and then its stack when asked.

    A message per phase would wake the launcher several times a step, on cores that are training.
    """

    _RECORD = struct.Struct("246sd??")

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):  # This works on a full disk too.
            self.fd = Descriptor(os.memfd_create("isotrain-heartbeat"))
        else:
            with tempfile.TemporaryFile() as file:
                self.fd = Descriptor(os.dup(file.fileno()))
        self.post(Status(STARTING, time.monotonic()))
        os.lseek(self.fd, 0, os.SEEK_END)

    def post(self, status: Status) -> None:
        os.pwrite(self.fd, self._RECORD.pack(status.phase.encode(), *status[1:]), 0)

    def read(self) -> Status:
        phase, *rest = self._RECORD.unpack(os.pread(self.fd, self._RECORD.size, 0))
        return Status(phase.rstrip(b"\0").decode(errors="ignore"), *rest)

    def stack(self) -> str:
        return os.pread(self.fd, 1 << 20, self._RECORD.size).decode(errors="replace")


class RankLink:
    """Implements the `Link` of job.py."""

    def __init__(
        self, start: Start, info: RankInfo, channel: Connection, heartbeat_file: HeartbeatFile
    ) -> None:
        self._start = start
        self._info = info
        self._channel = channel
        self._heartbeat_file = heartbeat_file
        self._sending = threading.Lock()  # The checkpoint's writer has a thread of its own.
        self._store: Any = None
        self._training = False
        self._signalled = False

    @property
    def stop_requested(self) -> bool:
        # During training the launcher sends only "stop". It is left unread, so `poll` stays true.
        return self._signalled or self._channel.poll()

    def store(self) -> Any:
        from torch.distributed import TCPStore

        start, is_master = self._start, self._info.rank == 0
        seconds = max(start.job.config.cluster.timeout, IMPORT_SECONDS) + _TORCH_MARGIN
        if self._store is None:
            self._store = TCPStore(
                *start.store,
                self._info.world_size,
                is_master=is_master,
                timeout=timedelta(seconds=seconds),
                wait_for_workers=False,
                master_listen_fd=start.listener if is_master else None,
            )
        return self._store

    def begin_training(self) -> None:
        self._training = True

    def phase(self, text: str) -> None:
        self._heartbeat_file.post(Status(text, time.monotonic(), self._training, self._signalled))

    def watch(self, counts: Callable[[], dict[str, int]]) -> None:
        def post() -> None:
            while True:
                self.send({"type": "collectives", "counts": counts()})
                time.sleep(1)

        threading.Thread(target=post, daemon=True).start()

    def note(self, text: str) -> None:
        print(text, flush=True)
        self.send({"type": "note", "text": text})

    def progress(self, metrics: dict[str, Any]) -> None:
        numbers = {key: value for key, value in metrics.items() if type(value) in (int, float)}
        self.send({"type": "progress", "metrics": numbers})

    def send(self, event: Event) -> None:
        with self._sending:
            self._channel.send(event)

    def catch_signal(self, *_: object) -> None:
        self._signalled = True
        self.phase(self._heartbeat_file.read().phase)


def rank_main(start: Start, info: RankInfo, channel: Connection, file: HeartbeatFile) -> None:
    faulthandler.enable()
    faulthandler.register(DUMP_STACK, file=file.fd)
    link = RankLink(start, info, channel, file)
    forkserver.catch_stop_signals(link.catch_signal)
    try:
        ending: Event = {"type": "ended", "outcome": start.run_rank(start.job, info, link)}
    except BaseException as error:
        where = f"{start.title(info)} ({file.read().phase})"
        ending = failures.rank_raised(error, where, start.log(info)).event()
        traceback.print_exc()
    forkserver.flush_output()
    link.send(ending)
    # Rank 0 holds the store, and any rank's exit breaks connections that slower ranks still use.
    while channel.recv() != "leave":
        pass
