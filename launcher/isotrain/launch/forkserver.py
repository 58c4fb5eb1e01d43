"""multiprocessing's fork server, which imports torch once and forks every worker and rank.

`get_context("forkserver")` would not do: its children run the user's script again, and a program
has only one such server, which stays in its process group and may be the user's own. So the server
is started here. It must never compute with torch, because thread pools do not survive a fork.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing import forkserver, util
from multiprocessing.connection import wait
from pathlib import Path
from typing import NoReturn

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_BOOT = (
    "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); "
    "from isotrain.launch.forkserver import serve; serve(*map(int, sys.argv[2:4]), *sys.argv[4:])"
)
# glibc's per-thread cache pins the scraps around torch's aligned blocks, so freed tensors cannot
# merge, and the heap grows with every pass. The thresholds keep it from returning memory to the
# kernel that the next pass would fault in again. glibc reads these only as a process starts.
_MALLOC = {"tcache_count": 0, "mmap_threshold": 32 << 20, "trim_threshold": 1 << 30}
_set_by_imports: dict[str, str] = {}


class Server(forkserver.ForkServer):
    """The server lives as long as this object. With `preload=None` it is a fork of this process."""

    def __init__(self, preload: str | None) -> None:
        super().__init__()
        # A socket's path holds about 100 bytes, which a scheduler's TMPDIR may exceed.
        short_parent = "/tmp" if os.access("/tmp", os.W_OK) else None
        folder = tempfile.mkdtemp(prefix="isotrain-server-", dir=short_parent)
        self._forkserver_address = f"{folder}/socket"
        alive, self._forkserver_alive_fd = os.pipe()
        with socket.create_server(self._forkserver_address, family=socket.AF_UNIX) as listener:
            fds = (listener.fileno(), alive)
            if preload is not None:
                path = os.pathsep.join(map(str, sys.path))
                self._process: psutil.Process = psutil.Popen(
                    [sys.executable, "-u", "-c", _BOOT, path, *map(str, fds), folder, preload],
                    pass_fds=fds,
                    env=_tuned(os.environ) if preload else None,
                    stdin=subprocess.DEVNULL,
                    process_group=0,
                )
            elif pid := os.fork():
                self._process = psutil.Process(pid)
            else:
                os.setpgid(0, 0)
                os.close(self._forkserver_alive_fd)
                serve(*fds, folder, "")
        os.close(alive)
        util.Finalize(self, _stop, (self._process, self._forkserver_alive_fd, folder), None, 0)

    def ensure_running(self) -> None:
        """The base class would start a server of its own kind."""

    def alive(self) -> bool:
        _, running = psutil.wait_procs([self._process], timeout=0)
        return bool(running) and Path(self._forkserver_address).exists()


def _tuned(environment: Mapping[str, str]) -> Mapping[str, str]:
    """For a server whose children keep their tensors on the CPU. A user's own settings win."""
    if any(name.startswith(("GLIBC_TUNABLES", "MALLOC_")) for name in environment):
        return environment
    tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
    return {**environment, "GLIBC_TUNABLES": tunables}


def _stop(process: psutil.Process, alive: int, folder: str) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
        process.wait()
    os.close(alive)
    shutil.rmtree(folder, ignore_errors=True)


def serve(listener: int, alive: int, folder: str, preload: str) -> None:
    """The server's process. It ends when the launcher and the children have all closed `alive`."""

    def leave(*_: object) -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    for number in STOP_SIGNALS:  # A scheduler signals every process, and ranks need time to save.
        signal.signal(number, signal.SIG_IGN)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    _when_closed(alive, leave)
    before = dict(os.environ)
    if preload:
        gc.disable()  # Imports make little garbage, and collecting it takes a fifth of their time.
        try:
            importlib.import_module(preload)
        except Exception:
            # Start again without it. The child that needs the broken import shows the real error.
            fcntl.fcntl(alive, fcntl.F_SETFL, 0)
            os.execv(sys.executable, [*sys.orig_argv[:-1], ""])
        gc.enable()
    _set_by_imports.update(os.environ.items() - before.items())
    gc.freeze()  # Otherwise a collection in a child would copy every page.
    try:
        forkserver.main(listener, alive, [])
    finally:
        leave()


def child_main(
    call: bytes,
    lifeline: int,
    output: tuple[int, int],
    environment: Mapping[str, str],
    cores: set[int] | None,
) -> None:
    """Adopt the launcher's output, environment and CPU affinity, and then run the pickled call.

    Unpickling comes last, because it imports modules that read the environment.
    """
    os.setpgid(0, 0)
    if sys.platform == "linux":  # The kernel then kills the group even if it is stopped or stuck.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    _when_closed(lifeline, lambda *_: os.killpg(0, signal.SIGKILL), whole_group=True)
    for fd in forkserver.get_inherited_fds() or ():
        os.set_inheritable(fd, False)
    for stream, fd in enumerate(output, 1):
        os.dup2(fd, stream)
        os.close(fd)
    os.environ.clear()
    os.environ.update({**_set_by_imports, **environment})
    importlib.invalidate_caches()
    tempfile.tempdir = None
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)
    atexit._clear()
    function, args = pickle.loads(call)
    function(*args)
    atexit._run_exitfuncs()
    flush_output()
    os._exit(0)  # multiprocessing would wait for any thread that a plugin left running.


def _when_closed(pipe: int, handler: Callable[..., None], whole_group: bool = False) -> None:
    """Have the kernel signal this process when the other end of an unused pipe closes."""
    signal.signal(signal.SIGIO, handler)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid() if whole_group else os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if wait([pipe], 0):
        handler()


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def catch_stop_signals(handler: Callable[..., None]) -> None:
    """Forks get the default handlers back, because a process pool ends its workers by SIGTERM."""

    def restore() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, handler)
        signal.siginterrupt(number, False)  # Libraries below Python may not retry a system call.
    os.register_at_fork(after_in_child=restore)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
