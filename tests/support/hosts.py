"""Real launchers for tests and benchmarks: one at a time, or several hosts started by hand.

with Hosts(2, rate="10mbit") as hosts:
    first, second = hosts.train(["train.steps=3"], [tmp_path / "a", tmp_path / "b"])
    print(first.status, first.stderr, hosts.bytes_sent())
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from isotrain.launch import workers

PATIENCE = 240  # seconds; machines that run tests are often busy
ISOTRAIN = [sys.executable, "-m", "isotrain"]
_CLONE_NEWNET = 0x40000000
# The system may hand a port of its own range to any rank of another test, so each of pytest's
# workers takes ports from a block below that range.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 32
_PORTS = iter(range(12000 + 500 * _WORKER, 12500 + 500 * _WORKER))


@dataclass(frozen=True)
class Ended:
    status: int  # negative for a signal
    stdout: str
    stderr: str


class Launcher:
    """`isotrain ARGUMENTS` in a process and a process group of its own.

    It is forked from the fork server, to save the imports, unless `command` says what to execute.
    """

    def __init__(self, arguments, *, cwd=None, env=None, namespace=None, command=None):
        arguments = [str(argument) for argument in arguments]
        self._output = [tempfile.TemporaryFile("a+b") for _ in range(2)]  # noqa: SIM115
        self._child = self._process = None
        if command:
            inside = ["ip", "netns", "exec", namespace] if namespace else []
            self._process = subprocess.Popen(
                [*inside, *command, *arguments],
                cwd=cwd,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=self._output[0],
                stderr=self._output[1],
                process_group=0,
            )
        else:
            self._child = workers.Child(
                _launcher_main,
                *(arguments, cwd, namespace),
                output=tuple(file.fileno() for file in self._output),
                environment=env,
            )
        self.pid = (self._child or self._process).pid

    @property
    def stderr(self):
        return self._text(1)

    def poll(self):
        return self._child.poll() if self._child else self._process.poll()

    def until(self, condition):
        """Wait for `condition()`, which must come true while the launcher still runs."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self.poll() is not None and not condition():
                raise AssertionError(f"the launcher ended with {self.poll()}:\n{self.stderr}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the launcher never got there:\n{self.stderr}")
            time.sleep(0.02)

    def wait(self, seconds=PATIENCE):
        if self._child:
            self._child.wait(seconds)
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
        if self.poll() is None:
            raise TimeoutError(f"the launcher did not end:\n{self.stderr}")
        return Ended(self.poll(), self._text(0), self.stderr)

    def close(self):
        if self._child:
            self._child.close()
        elif self._process.poll() is None:
            family = psutil.Process(self.pid).children(recursive=True)
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            for process in family:  # torchrun puts its processes in sessions of their own
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for file in self._output:
            file.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _text(self, stream):
        return os.pread(self._output[stream].fileno(), 1 << 24, 0).decode(errors="replace")


def _launcher_main(arguments, cwd, namespace):
    from isotrain.cli.main import main

    if cwd:
        os.chdir(cwd)
    if namespace:
        with Path("/run/netns", namespace).open() as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
    workers.warm_up(from_here=True)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main(arguments))


def survivors(folder, seconds=30):
    """The processes that still work in `folder`, after giving them time to go.

    Read each one's `info`, since it may have ended by the time that it is asked.
    """
    deadline = time.monotonic() + seconds
    while True:
        found = [
            process
            for process in psutil.process_iter(["cwd", "name", "status", "cmdline"])
            if process.info["cwd"] and Path(process.info["cwd"]).is_relative_to(folder)
            if process.pid != os.getpid()
        ]
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


def listening_addresses(folder):
    """The addresses at which the processes that work in `folder` listen."""
    return {
        connection.laddr
        for process in survivors(folder, 0)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def free_port():
    """A port that stays free until its test takes it."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("This worker has used all its ports.")


class NoNamespaces(RuntimeError):
    """What was asked needs network namespaces, which need root and iproute2."""


class Hosts:
    """`count` hosts, each in a network namespace of its own, or on loopback if none can be made.

    `rate` limits what each host sends, in the units of `tc`, such as "10mbit".
    """

    def __init__(self, count, *, rate=None, isolate=True):
        self.count = count
        self._prefix = f"isotrain-{uuid.uuid4().hex[:8]}"
        self._namespaces = []
        self._launchers = []
        self.isolated = isolate and self._build_network()
        self.address = "10.0.0.1:29500" if self.isolated else f"127.0.0.1:{free_port()}"
        try:
            if rate:
                self.limit(rate)
        except BaseException:
            self.close()
            raise

    def start(self, host, overrides, **options):
        """Start `isotrain train` as this host. `options` are those of `Launcher`."""
        position = [f"cluster.hosts={self.count}", f"cluster.host_rank={host}"]
        arguments = ["train", *position, f"cluster.address={self.address}", *overrides]
        namespace = self._namespace(host) if self.isolated else None
        self._launchers.append(Launcher(arguments, namespace=namespace, **options))
        return self._launchers[-1]

    def train(self, overrides, folders, *, seconds=PATIENCE, **options):
        """Run one command on every host, each with its `run.dir`, and return how each ended."""
        launchers = [
            self.start(host, [*overrides, f"run.dir={folder}"], **options)
            for host, folder in zip(range(self.count), folders, strict=True)
        ]
        return [launcher.wait(seconds) for launcher in launchers]

    def limit(self, rate):
        shape = ["root", "tbf", "rate", rate, "burst", "32kb", "latency", "400ms"]
        for host in range(self.count):
            _run("tc", "-n", self._namespace(host), "qdisc", "replace", "dev", "eth0", *shape)

    def bytes_sent(self):
        """What each host has put on its link so far, headers included."""
        shown = (
            _run("ip", "-n", self._namespace(host), "-json", "-stats", "link", "show", "eth0")
            for host in range(self.count)
        )
        return [json.loads(text)[0]["stats64"]["tx"]["bytes"] for text in shown]

    def unplug(self, host):
        """Drop the host's packets silently, as if it had lost power."""
        _run("ip", "-n", self._namespace("switch"), "link", "set", f"port{host}", "nomaster")

    def plug_in(self, host):
        _run("ip", "-n", self._namespace("switch"), "link", "set", f"port{host}", "master", "hub")

    def close(self):
        while self._launchers:
            self._launchers.pop().close()
        while self._namespaces:
            _run("ip", "netns", "delete", self._namespaces.pop())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _namespace(self, name):
        if not self.isolated:
            raise NoNamespaces(NoNamespaces.__doc__)
        return f"{self._prefix}-{name}"

    def _build_network(self):
        """A veth pair from each host to a bridge. Nothing leads out of it."""
        try:
            for name in ("switch", *range(self.count)):
                _run("ip", "netns", "add", f"{self._prefix}-{name}")
                self._namespaces.append(f"{self._prefix}-{name}")
            switch, *hosts = self._namespaces
            _run("ip", "-n", switch, "link", "add", "name", "hub", "up", "type", "bridge")
            for host, namespace in enumerate(hosts):
                pair = ["type", "veth", "peer", "name", "eth0", "netns", namespace]
                _run("ip", "-n", switch, "link", "add", f"port{host}", *pair)
                _run("ip", "-n", switch, "link", "set", f"port{host}", "master", "hub", "up")
                _run("ip", "-n", namespace, "addr", "add", f"10.0.0.{host + 1}/24", "dev", "eth0")
                for device in ("lo", "eth0"):
                    _run("ip", "-n", namespace, "link", "set", device, "up")
        except (OSError, subprocess.CalledProcessError):
            self.close()
            return False
        return True


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
