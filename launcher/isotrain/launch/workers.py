"""Run functions in fresh processes, so that the launcher itself never imports torch."""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing
from multiprocessing import Pipe, Process, context, popen_forkserver, reduction, util
from multiprocessing.connection import Connection, wait
from multiprocessing.forkserver import read_signed
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from isotrain.launch import forkserver
from isotrain.launch.failures import describe_exit
from isotrain.launch.secrets import redact
from isotrain.support import machine
from isotrain.support.errors import IsotrainError, RunFailed
from isotrain.support.out_of_memory import MEMORY_ADVICE, is_out_of_memory

PRELOAD = "isotrain.launch.preload"
_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")

# The libraries read these as they load, so a server that saw other values is of no use.
_READ_AT_IMPORT = (
    *("ATEN_", "BNB_", "CUDA_", "DATASETS_", "DEEPSPEED_", "DNNL_", "DS_", "GOMP_", "HF_", "HOME"),
    *("HUGGINGFACE_", "KMP_", "LD_", "MALLOC_", "MKL_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON"),
    *("PYTORCH_", "TORCH", "TRANSFORMERS_", "TRITON_", "XDG_CACHE_HOME", "GLIBC_"),
)
_servers: dict[frozenset[tuple[str, str]], forkserver.Server] = {}  # The keys are those variables.
_lock = threading.Lock()


class Descriptor(int):
    """A file descriptor among a child's arguments. The child receives a copy of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return methodcaller("detach"), (reduction.DupFd(self),)


class Child(popen_forkserver.Popen):
    """Calls a function in a process group of its own, which ends at `close` or with the caller."""

    def __init__(
        self,
        function: Callable[[*_Args], None],
        *args: *_Args,
        output: tuple[int, int] = (1, 2),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._polling = threading.Lock()
        self._call = (function, args)
        self._surroundings = (
            tuple(map(Descriptor, output)),
            {**os.environ, **(environment or {})},
            os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        )
        self._server = warm_up()
        child_end, self._lifeline = Pipe(duplex=False)
        try:
            with child_end:
                super().__init__(Descriptor(child_end.fileno()))  # type: ignore[arg-type]
        except (EOFError, ConnectionError):
            raise RunFailed(
                "The process that loads torch and DeepSpeed died. To see why, run:\n"
                f"  {sys.executable} -c 'import {PRELOAD}'"
            ) from None
        except BaseException:
            self._lifeline.close()  # The server may still fork the child, which then ends at once.
            raise

    def _launch(self, lifeline: Descriptor) -> None:
        """Do as the base class does, but with our server, and without naming `__main__`."""
        context.set_spawning_popen(self)
        try:
            call = bytes(reduction.ForkingPickler.dumps(self._call))
            arguments = (call, lifeline, *self._surroundings)
            process = Process(target=forkserver.child_main, args=arguments, daemon=False)
            preparation = pickle.dumps({"sys_path": sys.path, "dir": str(Path.cwd())})
            request = preparation + reduction.ForkingPickler.dumps(process)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, pipe = self._server.connect_to_new_process(self._fds)  # type: ignore[attr-defined]
        self.finalizer = util.Finalize(self, os.close, (self.sentinel,))
        with os.fdopen(pipe, "wb") as file:
            file.write(request)
        self.pid = read_signed(self.sentinel)  # This waits while the server imports.

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        with self._polling:
            if self.returncode is None and super().poll(flag) is not None:
                forkserver.kill_group(self.pid)  # This ends whatever it left running.
            return self.returncode

    def close(self) -> None:
        self.kill()
        self._lifeline.close()
        self.wait(30)  # A process that is stuck in a driver cannot die, and must not hold us up.
        super().close()


def warm_up(*, from_here: bool = False) -> forkserver.Server:
    """Return the server for the present environment. A new one imports in the background.

    With `from_here` the server is a fork of this process, which must have imported what the
    children need, run no thread and computed nothing with torch.
    """
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(_READ_AT_IMPORT))
    with _lock:
        server = _servers.pop(settings, None)
        if from_here:
            server = forkserver.Server(preload=None)
        elif not (server and server.alive()):
            # A process that has looked for a GPU cannot fork one that uses it.
            can_preload = sys.platform == "linux" and not machine.cuda_present()
            server = forkserver.Server(PRELOAD if can_preload else "")
        _servers[settings] = server
        if len(_servers) > 2:  # The previous server stays, since a variable is often changed back.
            del _servers[next(iter(_servers))]
        return server


def call(
    function: Callable[[*_Args], _Result],
    *args: *_Args,
    stdout: int = 1,
    seconds: float | None = None,
) -> _Result:
    """Run a module's function in a fresh process, and return its result."""
    who = f"The process that ran {function.__module__}.{function.__name__}"
    kills = machine.oom_kills()
    reader, writer = Pipe(duplex=False)
    output = (stdout, 2)
    with reader, writer, closing(Child(_answer, writer, function, args, output=output)) as child:
        writer.close()
        if not wait([reader, child.sentinel], seconds):
            raise RunFailed(f"{who} gave no answer in {seconds:g} seconds.")
        try:
            answer = reader.recv() if reader.poll() else None
        except (EOFError, OSError):
            answer = None
        code = child.wait(10)
    if answer is None:
        message = f"{who} {describe_exit(code or 0)}."
        if code == -signal.SIGKILL and machine.oom_kills() > kills:
            message += f"\nThe machine ran out of memory.\n{MEMORY_ADVICE}"
        raise RunFailed(message)
    result, error = answer
    if error is not None:
        raise error
    return result


def _answer(channel: Connection, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    forkserver.catch_stop_signals(lambda *_: None)  # The launcher decides when this process ends.
    try:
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


def _forget_servers() -> None:
    """A forked copy of the launcher starts servers of its own."""
    global _lock
    _lock = threading.Lock()
    _servers.clear()


os.register_at_fork(after_in_child=_forget_servers)
