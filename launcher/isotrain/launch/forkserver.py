"""The process that imports the heavy libraries once and forks every worker and rank.

It is also their undertaker. When its launcher goes, by any signal, its socket closes and it kills
each child's process group. It must never compute with torch: thread pools do not survive a fork.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import struct
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

NUMBER = struct.Struct("q")  # on a child's status pipe: its pid, then its exit code
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Task:
    """What a child runs, and the caller's surroundings that it takes on first."""

    target: bytes  # a pickled function of the channel, the extra descriptors and the arguments
    arguments: bytes  # pickled apart, since loading them may need `path` and `cwd`
    cwd: str
    environment: dict[str, str]
    path: list[str]
    cores: set[int] | None


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def main(control_fd: int, preload: str) -> NoReturn:
    control = socket.socket(fileno=control_fd)
    _ignore_stop_signals()
    before = dict(os.environ)
    if preload and not _preload(preload, control):
        # Start clean: the child that needs the broken import then shows the real error.
        os.execv(sys.executable, [*sys.orig_argv[:-1], ""])
    serve(control, {key: value for key, value in os.environ.items() if before.get(key) != value})


def serve(control: socket.socket, defaults: dict[str, str]) -> NoReturn:
    """Fork a child per request. `defaults` are the variables that the imports set."""
    _ignore_stop_signals()
    gc.freeze()  # a collection in a child would copy every page
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    statuses: dict[int, int] = {}
    server = os.getpid()
    try:
        while True:
            ready = _readable(control.fileno(), woken)
            if woken in ready:
                os.read(woken, 4096)
                _reap(statuses)
            if control.fileno() not in ready:
                continue
            request, fds, _, _ = socket.recv_fds(control, 1, 32)
            if not request:
                break
            status, *handed = fds
            pid = os.fork()
            if pid == 0:
                signal.set_wakeup_fd(-1)
                for fd in (control.detach(), woken, wake, status, *statuses.values()):
                    os.close(fd)
                _be_child(server, handed, defaults)
            with contextlib.suppress(OSError):  # both sides set it, so that neither waits
                os.setpgid(pid, pid)
            statuses[pid] = status
            _report(status, pid)
            for fd in handed:
                os.close(fd)
    finally:
        for pid in statuses:
            kill_group(pid)
        for pid in statuses:
            os.waitpid(pid, 0)
        os._exit(0)


def catch_stop_signals(handler: Callable[..., None]) -> None:
    """For this child alone: a process pool inside it ends its members with SIGTERM."""

    def restore() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, handler)
        signal.siginterrupt(number, False)  # libraries below Python may not retry a system call
    os.register_at_fork(after_in_child=restore)


def _ignore_stop_signals() -> None:
    # A scheduler signals every process of a job, and the ranks need time to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _readable(*fds: int) -> list[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll()]


def _preload(module: str, control: socket.socket) -> bool:
    """Import for some seconds, and leave at once if the launcher does meanwhile."""
    done, finish = os.pipe()

    def watch() -> None:
        poller = select.poll()
        poller.register(control, select.POLLHUP)
        poller.register(done, select.POLLIN)
        if control.fileno() in dict(poller.poll()):
            os._exit(0)

    watcher = threading.Thread(target=watch)
    watcher.start()
    gc.disable()  # imports make little garbage, and collecting it is a fifth of their time
    try:
        importlib.import_module(module)
    except Exception:
        return False
    finally:
        gc.enable()
        os.close(finish)
        watcher.join()
        os.close(done)
    return True


def _reap(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            kill_group(pid)  # whatever it started and left behind
            _report(statuses[pid], os.waitstatus_to_exitcode(status))
            os.close(statuses.pop(pid))


def _report(fd: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(fd, NUMBER.pack(number))


def _be_child(server: int, fds: list[int], defaults: dict[str, str]) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            os._exit(1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        atexit._clear()
        channel_fd, stdout, stderr, *extra = fds
        for source, destination in ((stdout, 1), (stderr, 2)):
            os.dup2(source, destination)
            os.close(source)
        for fd in (channel_fd, *extra):
            os.set_inheritable(fd, False)
        channel = Connection(channel_fd)
        try:
            task: Task = channel.recv()
        except (EOFError, ConnectionError):
            os._exit(1)  # the caller was interrupted while it waited for the imports
        _take_on(task, defaults)
        pickle.loads(task.target)(channel, extra, task.arguments)
        code = 0
        atexit._run_exitfuncs()
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _take_on(task: Task, defaults: dict[str, str]) -> None:
    os.chdir(task.cwd)
    os.environ.clear()
    os.environ.update(defaults | task.environment)
    sys.path[:] = task.path
    importlib.invalidate_caches()
    tempfile.tempdir = None
    if task.cores and sys.platform == "linux":
        os.sched_setaffinity(0, task.cores)
