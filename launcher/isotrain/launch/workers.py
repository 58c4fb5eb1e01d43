"""Run functions in fresh processes, so that the launcher itself never imports torch."""

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from isotrain import machine
from isotrain.errors import IsotrainError, RunFailed
from isotrain.launch import forkserver
from isotrain.launch.failures import describe_exit
from isotrain.launch.forkserver import NUMBER, Task
from isotrain.launch.secrets import redact
from isotrain.out_of_memory import MEMORY_ADVICE, is_out_of_memory

PRELOAD = "isotrain.launch.preload"
_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")

# The libraries read these as they load, so a server that saw other values is of no use.
_READ_AT_IMPORT = (
    *("ATEN_", "BNB_", "CUDA_", "DATASETS_", "DEEPSPEED_", "DNNL_", "DS_", "GOMP_", "HF_", "HOME"),
    *("HUGGINGFACE_", "KMP_", "LD_", "MALLOC_", "MKL_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON"),
    *("PYTORCH_", "TORCH", "TRANSFORMERS_", "TRITON_", "XDG_CACHE_HOME"),
)
_BOOT = (
    "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); "
    "from isotrain.launch.forkserver import main; main(int(sys.argv[2]), sys.argv[3])"
)


class _Server:
    """The launcher's end of a fork server, which lives for as long as this socket is open."""

    def __init__(self, from_here: bool) -> None:
        self.settings = _import_settings()
        self.control, theirs = socket.socketpair()
        with theirs:
            if from_here:
                self.pid = self._fork(theirs)
                return
            # A process that has looked for a GPU cannot fork one that uses it.
            preload = PRELOAD if sys.platform == "linux" and not machine.cuda_present() else ""
            path = os.pathsep.join(map(str, sys.path))
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, path, str(theirs.fileno()), preload],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # it must outlive a signal to ours, to clear up
            )
            self.pid = self._process.pid

    def _fork(self, theirs: socket.socket) -> int:
        pid = os.fork()
        if pid == 0:
            os.setpgid(0, 0)
            self.control.close()
            for fd in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
            forkserver.serve(theirs, {})
        return pid

    def alive(self) -> bool:
        return not wait([self.control], 0)  # it never writes, so readable means closed

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        self.control.close()
        if hasattr(self, "_process"):
            self._process.wait()
        else:
            os.waitpid(self.pid, 0)

    def __del__(self) -> None:
        if self.control.fileno() >= 0:
            with contextlib.suppress(Exception):
                self.close()


_servers: list[_Server] = []  # the latest first
_lock = threading.RLock()


class Child:
    """A forked process in a process group of its own. Leaving the `with` block ends it.

    It calls `entry(channel, fds, arguments)`, where `arguments` is the pickled `(target, args)`.
    """

    def __init__(
        self,
        entry: Callable[[Connection, list[int], bytes], None],
        target: Callable[..., Any],
        *args: Any,
        output: tuple[int, int] = (1, 2),
        fds: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        task = Task(
            target=pickle.dumps(entry),
            arguments=pickle.dumps((target, args)),
            cwd=str(Path.cwd()),
            environment={**os.environ, **(environment or {})},
            path=list(sys.path),
            cores=os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        )
        forkserver.flush_output()
        ours, theirs = socket.socketpair()
        self.channel = Connection(ours.detach())
        self._status, status = os.pipe()
        self._code: int | None = None
        self._reading = threading.Lock()
        self.pid = 0
        try:
            with _lock, theirs:
                self._server = _server()
                try:
                    handed = [status, theirs.fileno(), *output, *fds]
                    socket.send_fds(self._server.control, [b"f"], handed)
                finally:
                    os.close(status)
            started = os.read(self._status, NUMBER.size)  # waits while the server imports
            if not started:
                raise RunFailed(
                    "The process that loads torch and DeepSpeed died. To see why, run:\n"
                    f"  {sys.executable} -c 'import {PRELOAD}'"
                )
            (self.pid,) = NUMBER.unpack(started)
            self.channel.send(task)
        except BaseException:
            self.close()
            raise

    def wait(self, seconds: float | None = None) -> int | None:
        """Its exit code, negative for a signal, or None if it still runs after `seconds`."""
        if self._code is None and wait([self._status], seconds):
            with self._reading:
                if self._code is None:
                    report = os.read(self._status, NUMBER.size)
                    if not report:  # the server was killed
                        forkserver.kill_group(self.pid)
                    self._code = NUMBER.unpack(report)[0] if report else -signal.SIGKILL
        return self._code

    def fileno(self) -> int:
        """Readable once the process has ended."""
        return self._status

    def send_signal(self, number: int) -> None:
        if self.wait(0) is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if self.pid and self.wait(0) is None:
            forkserver.kill_group(self.pid)

    def close(self) -> None:
        if self.channel.closed:
            return
        if self.pid:
            self.kill()
            self.wait(30)  # a process stuck in a driver cannot die, and must not hold us
        self.channel.close()
        os.close(self._status)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def warm_up(*, from_here: bool = False) -> None:
    """Start the imports now, in the background.

    With `from_here` the server is a fork of this process, which must have imported what the
    children need, run no thread and computed nothing with torch.
    """
    with _lock:
        if from_here:
            _servers.insert(0, _Server(from_here=True))
        _server()


def call(
    function: Callable[[*_Args], _Result],
    *args: *_Args,
    stdout: int = 1,
    seconds: float | None = None,
) -> _Result:
    """Run a module's function in a fresh process, and return its result."""
    target = f"{function.__module__}.{function.__name__}"
    kills = machine.oom_kills()
    with Child(_answer, function, *args, output=(stdout, 2)) as child:
        if not wait([child.channel, child.fileno()], seconds):
            raise RunFailed(f"The process that ran {target} gave no answer in {seconds:g} seconds.")
        try:
            answer = child.channel.recv() if child.channel.poll() else None
        except (EOFError, ConnectionError):
            answer = None
        code = child.wait(10)
    if answer is None:
        message = f"The process that ran {target} {describe_exit(code or 0)}."
        if code == -signal.SIGKILL and machine.oom_kills() > kills:
            message += f"\nThe machine ran out of memory.\n{MEMORY_ADVICE}"
        raise RunFailed(message)
    result, error = answer
    if error is not None:
        raise error
    return result


def _answer(channel: Connection, fds: list[int], arguments: bytes) -> None:
    forkserver.catch_stop_signals(lambda *_: None)  # the launcher decides when this process ends
    try:
        function, args = pickle.loads(arguments)
        answer = pickle.dumps((function(*args), None))
    except IsotrainError as error:
        answer = pickle.dumps((None, error))
    except Exception as error:
        message = traceback.format_exc().rstrip()
        if is_out_of_memory(error):
            message = f"Out of memory: {error}\n{MEMORY_ADVICE}"
        answer = pickle.dumps((None, RunFailed(redact(message))))
    forkserver.flush_output()
    channel.send_bytes(answer)


def _import_settings() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key.startswith(_READ_AT_IMPORT)}


def _server() -> _Server:
    settings = _import_settings()
    living = [server for server in _servers if server.alive()]
    chosen = next((server for server in living if server.settings == settings), None)
    chosen = chosen or _Server(from_here=False)
    # One spare, since a variable that was changed is often changed back.
    _servers[:] = [chosen, *(server for server in living if server is not chosen)][:2]
    return chosen


def _forget_servers() -> None:
    """A forked copy of the launcher must not keep the original's servers alive."""
    global _lock
    _lock = threading.RLock()
    for server in _servers:
        server.control.close()
    _servers.clear()


@atexit.register
def _close_servers() -> None:
    while _servers:
        _servers.pop().close()


os.register_at_fork(after_in_child=_forget_servers)
