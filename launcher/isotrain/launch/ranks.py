"""The ranks that one launcher starts. What they do arrives in its inbox as events."""

import contextlib
import dataclasses
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from queue import SimpleQueue
from typing import Any

import psutil

from isotrain import machine
from isotrain.job import Job, Place
from isotrain.launch import failures
from isotrain.launch.failures import Failure
from isotrain.launch.hangs import Heartbeat, innermost_frame
from isotrain.launch.host import RunRank
from isotrain.launch.link import (
    DUMP_STACK,
    STARTING,
    HeartbeatFile,
    RankTask,
    StoreAddress,
    rank_main,
)
from isotrain.launch.secrets import find_secrets, redact
from isotrain.launch.workers import Child, Descriptor

Event = dict[str, Any]
Inbox = SimpleQueue[Event]

_IMPORT_SECONDS = 300.0  # A rank that is not forked warm may need this long to say its first word.
_TORCH_MARGIN = 120.0  # We must give up before torch does, since only we can name the culprit.


@dataclass(frozen=True)
class Start:
    """Holds what a launcher needs to start its ranks, once the hosts agree."""

    run_rank: RunRank
    job: Job
    places: tuple[Place, ...]
    store_host: str
    store_port: int
    environment: Mapping[str, str]
    logs: str  # Messages name the run's folder by this path, which is host 0's.
    store_listener: Descriptor | None = None  # Only host 0 has this and the folder's lock.
    lock: Descriptor | None = None


class _Rank:
    def __init__(self, start: Start, place: Place, inbox: Inbox) -> None:
        cluster = start.job.config.cluster
        self.number = place.rank
        self.title = f"Rank {place.rank}" + (f" on host {place.host_rank}" * (cluster.hosts > 1))
        self.log = f"{start.logs}/{failures.log_of(place.rank)}"
        self.ended = False
        self.heartbeat_file = HeartbeatFile()
        self._inbox = inbox
        self._kills = machine.oom_kills()
        self._secrets = find_secrets()
        self._partial = b""
        self._output, writer = os.pipe()
        os.set_blocking(self._output, False)
        store = StoreAddress(
            start.store_host,
            start.store_port,
            max(cluster.timeout, _IMPORT_SECONDS) + _TORCH_MARGIN,
            start.store_listener if place.rank == 0 else None,
        )
        task = RankTask(start.run_rank, start.job, place, store, self.title, self.log, start.lock)
        self._channel, theirs = Pipe()
        try:
            self.child = Child(
                rank_main,
                task,
                theirs,
                self.heartbeat_file,
                output=(writer, writer),
                environment={
                    **start.environment,
                    "RANK": str(place.rank),
                    "LOCAL_RANK": str(place.local_rank),
                    "WORLD_SIZE": str(place.world_size),
                    "LOCAL_SIZE": str(cluster.devices),
                    "LOCAL_WORLD_SIZE": str(cluster.devices),
                },
            )
        except BaseException:
            os.close(self._output)
            os.close(self.heartbeat_file.fd)
            raise
        finally:
            os.close(writer)
            theirs.close()
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        began = (
            f"{self.title} starts at {now} on {socket.gethostname()}, as pid {self.child.pid}.\n"
        )
        self.post({"type": "log", "text": began})
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def tell(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def close(self) -> None:
        self.ended = True
        self.child.kill()
        self._watcher.join(30)
        self.child.close()
        self._channel.close()
        os.close(self._output)
        os.close(self.heartbeat_file.fd)

    def post(self, event: Event) -> None:
        if "text" in event:
            event["text"] = redact(event["text"], self._secrets)
        self._inbox.put({**event, "rank": self.number})

    def _watch(self) -> None:
        channel = self._channel
        sources: list[Any] = [self._output, channel, self.child.sentinel]
        while True:
            ready = wait(sources)
            if self._output in ready and not self._pass_output():
                sources.remove(self._output)
            if channel in ready:
                try:
                    event = channel.recv()
                except (EOFError, OSError):
                    sources.remove(channel)
                else:
                    self.ended = self.ended or event["type"] == "ended"
                    self.post(event)
            elif (code := self.child.poll()) is not None:
                break
        self._pass_output()
        if self._partial:
            self.post({"type": "log", "text": self._partial.decode(errors="replace") + "\n"})
        if not self.ended:
            self.ended = True
            self.post({"type": "ended", "failure": dataclasses.asdict(self._death(code))})

    def _pass_output(self) -> bool:
        """Post whole lines, so that no secret is cut in two. Return whether the pipe is open."""
        try:
            read = os.read(self._output, 1 << 20)
        except BlockingIOError:
            return True
        text = self._partial + read
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 or len(text) * (len(text) > 1 << 20)
        self._partial = text[cut:]
        if cut:
            self.post({"type": "log", "text": text[:cut].decode(errors="replace")})
        return bool(read)

    def _death(self, code: int) -> Failure:
        where = f"{self.title} ({self.heartbeat_file.read()[3]})"
        if code == -signal.SIGKILL and machine.oom_kills() > self._kills:
            return failures.out_of_memory(where, "the kernel killed it with SIGKILL.", self.log)
        return Failure(f"{where} {failures.describe_exit(code)}. Its log: {self.log}")


class LocalRanks:
    """Leaving the `with` block ends every rank, after which all their events are in the inbox."""

    def __init__(self, start: Start, inbox: Inbox) -> None:
        self._timeout = start.job.config.cluster.timeout
        self._ranks: list[_Rank] = []
        try:
            for place in start.places:
                self._ranks.append(_Rank(start, place, inbox))
        except BaseException:
            self.close()
            raise
        self._awake_since = self._last_look = time.monotonic()

    @property
    def training(self) -> bool:
        return any(rank.heartbeat_file.read()[1] for rank in self._ranks)

    @property
    def signalled(self) -> bool:
        return any(rank.heartbeat_file.read()[2] for rank in self._ranks)

    def overdue(self) -> bool:
        """Whether a rank has been silent for too long. Call it several times a second."""
        now = time.monotonic()
        if now - self._last_look > 5:  # We were suspended, and may have held the ranks up.
            self._awake_since = now
        self._last_look = now
        return any(
            min(heartbeat.silent, now - self._awake_since)
            > max(self._timeout, _IMPORT_SECONDS * (heartbeat.phase == STARTING))
            for heartbeat in self.heartbeats()
        )

    def heartbeats(self) -> list[Heartbeat]:
        return [self._heartbeat(rank) for rank in self._ranks if not rank.ended]

    def examine(self) -> list[Heartbeat]:
        """Add each rank's stack to its heartbeat, and write the stack to its log."""
        running = [rank for rank in self._ranks if not rank.ended]
        frozen = {rank.number for rank in running if _is_frozen(rank.child.pid)}
        awake = [rank for rank in running if rank.number not in frozen]
        for rank in awake:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.child.pid, DUMP_STACK)
        deadline = time.monotonic() + 3
        while (
            not all(rank.heartbeat_file.stack() for rank in awake) and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        time.sleep(0.2)  # A stack is written in many small pieces.
        heartbeats = []
        for rank in running:
            stack = rank.heartbeat_file.stack()
            rank.post({"type": "log", "text": stack})
            frame, waiting = innermost_frame(stack)
            heartbeats.append(
                dataclasses.replace(
                    self._heartbeat(rank),
                    frozen=rank.number in frozen,
                    frame=frame,
                    waiting=waiting,
                    collectives=rank.heartbeat_file.counts(),
                )
            )
        return heartbeats

    def request_stop(self) -> None:
        for rank in self._ranks:
            rank.tell("stop")

    def dismiss(self) -> None:
        """Let ranks that have all ended well run their exit handlers."""
        for rank in self._ranks:
            rank.tell("leave")
        deadline = time.monotonic() + 30
        for rank in self._ranks:
            rank.child.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        for rank in self._ranks:
            rank.ended = True
        for rank in self._ranks:
            rank.child.kill()
        while self._ranks:
            self._ranks.pop().close()

    def __enter__(self) -> "LocalRanks":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _heartbeat(rank: _Rank) -> Heartbeat:
        posted, _, _, phase = rank.heartbeat_file.read()
        return Heartbeat(rank.number, rank.title, phase, round(time.monotonic() - posted, 4))


def _is_frozen(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
