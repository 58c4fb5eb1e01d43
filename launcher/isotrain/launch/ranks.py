"""The ranks that one launcher starts. They post events for host 0, and follow its commands."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait
from typing import TextIO

import psutil

from isotrain.launch import failures
from isotrain.launch.failures import Failure
from isotrain.launch.hangs import Heartbeat, innermost_frame
from isotrain.launch.link import (
    DUMP_STACK,
    IMPORT_SECONDS,
    STARTING,
    HeartbeatFile,
    Start,
    rank_main,
)
from isotrain.launch.network import Event, gloo_environment
from isotrain.launch.secrets import find_secrets, redact
from isotrain.launch.workers import Child
from isotrain.runtime.job import Job, RankInfo
from isotrain.support import machine

Post = Callable[[Event], None]
_REPORT_SECONDS = 1.0  # A host sends its ranks' heartbeats to host 0 this often.


def _cuda_environment(job: Job) -> dict[str, str]:
    """Variables that torch reads once, at its first use of a GPU. The user's values are kept."""
    if job.facts.device != "cuda":
        return {}
    variables = {}
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Micro-batches differ in size, which would leave gaps between segments of fixed sizes.
        variables["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if job.config.train.exact:  # cuBLAS chooses its algorithms by the size of its workspace.
        variables["CUBLAS_WORKSPACE_CONFIG"] = os.getenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return variables


class _Rank:
    def __init__(self, start: Start, info: RankInfo, post: Post) -> None:
        self.ended = False
        self.heartbeat_file = HeartbeatFile()
        self._number, self._title, self._log = info.rank, start.title(info), start.log(info)
        self._post = post
        self._oom_kills = machine.oom_kills()
        self._secrets = find_secrets()
        self._collectives: dict[str, int] = {}
        self._channel, child_channel = Pipe()
        reader, writer = os.pipe()
        output = os.fdopen(reader, encoding="utf-8", errors="replace", newline="")
        variables = _cuda_environment(start.job) | gloo_environment(start.address)
        variables |= {
            "RANK": str(info.rank),
            "LOCAL_RANK": str(info.local_rank),
            "WORLD_SIZE": str(info.world_size),
            "LOCAL_SIZE": str(start.job.config.cluster.devices),
            "LOCAL_WORLD_SIZE": str(start.job.config.cluster.devices),
        }
        try:
            arguments = (start, info, child_channel, self.heartbeat_file)
            self.child = Child(
                rank_main, *arguments, output=(writer, writer), environment=variables
            )
        except BaseException:
            output.close()
            os.close(self.heartbeat_file.fd)
            raise
        finally:
            os.close(writer)
            child_channel.close()
        now, host = time.strftime("%Y-%m-%d %H:%M:%S"), socket.gethostname()
        self._write_log(f"{self._title} starts at {now} on {host}, as pid {self.child.pid}.\n")
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._reader = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._watcher.start()
        self._reader.start()

    def send(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def heartbeat(self) -> Heartbeat:
        status = self.heartbeat_file.read()
        silent = round(time.monotonic() - status.since, 4)
        return Heartbeat(self._number, self._title, status.phase, silent)

    def is_frozen(self) -> bool:
        stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        try:
            return psutil.Process(self.child.pid).status() in stopped
        except psutil.Error:
            return False

    def heartbeat_with_stack(self) -> Heartbeat:
        """Write the rank's dumped stack to its log, and return a heartbeat that describes it."""
        stack = self.heartbeat_file.stack()
        self._write_log(stack)
        frame, waiting = innermost_frame(stack)
        return self.heartbeat()._replace(
            frozen=self.is_frozen(), frame=frame, waiting=waiting, collectives=self._collectives
        )

    def close(self) -> None:
        self._watcher.join(30)
        self.child.close()
        self._reader.join(2)  # A process that has left the rank's group may keep the pipe open.
        self._channel.close()
        os.close(self.heartbeat_file.fd)

    def _write_log(self, text: str) -> None:
        self._post({"type": "log", "rank": self._number, "text": redact(text, self._secrets)})

    def _read(self, output: TextIO) -> None:
        """Post whole lines, so that no secret is cut in two."""
        with output:
            while line := output.readline(1 << 20):
                self._write_log(line if line.endswith(("\n", "\r")) else f"{line}\n")

    def _watch(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while self._channel in wait([self._channel, self.child.sentinel]):
                event = self._channel.recv()
                self.ended = self.ended or event["type"] in ("ended", "failed")
                if event["type"] == "collectives":
                    self._collectives = event["counts"]
                else:
                    self._post(event)
        code = self.child.wait()
        if not self.ended:
            self.ended = True
            self._post(self._exit_failure(code or 0).event())

    def _exit_failure(self, code: int) -> Failure:
        where = f"{self._title} ({self.heartbeat_file.read().phase})"
        if code == -signal.SIGKILL and machine.oom_kills() > self._oom_kills:
            return failures.out_of_memory(where, "the kernel killed it with SIGKILL.", self._log)
        return Failure(f"{where} {failures.describe_exit(code)}. Its log: {self._log}")


class LocalRanks:
    def __init__(self, start: Start, rank_infos: Sequence[RankInfo], post: Post) -> None:
        self._timeout = start.job.config.cluster.timeout
        self._post = post
        self._stopping = False
        self._awake_since = self._reported = 0.0
        self._ranks: list[_Rank] = []
        try:
            for info in rank_infos:
                self._ranks.append(_Rank(start, info, post))
        except BaseException:
            self.close()
            raise

    @property
    def training(self) -> bool:
        return any(rank.heartbeat_file.read().training for rank in self._ranks)

    def report(self, stop_requested: bool) -> None:
        """Post the heartbeats, and any request to stop. Call it several times a second."""
        signalled = any(rank.heartbeat_file.read().signalled for rank in self._ranks)
        if (stop_requested or signalled) and not self._stopping:
            self.handle({"type": "stop"})
            self._post({"type": "stop"})
        now = time.monotonic()
        if now - self._reported < _REPORT_SECONDS:
            return
        if now - self._reported > 5:  # We were suspended, and may have held the ranks up.
            self._awake_since = now
        self._reported = now
        heartbeats = [rank.heartbeat() for rank in self._ranks if not rank.ended]
        overdue = any(self._is_overdue(heartbeat, now) for heartbeat in heartbeats)
        self._post({"type": "heartbeats", "heartbeats": heartbeats, "overdue": overdue})

    def handle(self, command: Event) -> None:
        match command["type"]:
            case "stop" if not self._stopping:
                self._stopping = True
                for rank in self._ranks:
                    rank.send("stop")
            case "examine":
                self._post({"type": "answer", "heartbeats": self._examine()})
            case "halt":
                if command["well"]:
                    self._let_exit()
                self.close()
                self._post({"type": "answer", "heartbeats": []})

    def close(self) -> None:
        """End every rank. By then all its events have been posted."""
        for rank in self._ranks:
            rank.ended = True
        for rank in self._ranks:
            rank.child.kill()
        while self._ranks:
            self._ranks.pop().close()

    def _is_overdue(self, heartbeat: Heartbeat, now: float) -> bool:
        timeout = self._timeout
        if heartbeat.phase == STARTING:
            timeout = max(timeout, IMPORT_SECONDS)
        return min(heartbeat.silent, now - self._awake_since) > timeout

    def _examine(self) -> list[Heartbeat]:
        running = [rank for rank in self._ranks if not rank.ended]
        awake = [rank for rank in running if not rank.is_frozen()]
        for rank in awake:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.child.pid, DUMP_STACK)
        deadline = time.monotonic() + 3
        for rank in awake:
            while not rank.heartbeat_file.stack() and time.monotonic() < deadline:
                time.sleep(0.05)
        time.sleep(0.2)  # A stack is written in many small pieces.
        return [rank.heartbeat_with_stack() for rank in running]

    def _let_exit(self) -> None:
        """Once every rank has ended without a failure, let them run their exit handlers."""
        for rank in self._ranks:
            rank.send("leave")
        deadline = time.monotonic() + 30
        for rank in self._ranks:
            rank.child.wait(max(0, deadline - time.monotonic()))
