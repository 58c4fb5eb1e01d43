"""`cluster=ssh`: start a launcher on each host, and stay until they have all ended."""

import contextlib
import dataclasses
import json
import math
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from isotrain.config.sections.cluster import split_address
from isotrain.errors import UserError
from isotrain.launch import failures, network
from isotrain.launch.attempts import Restarts
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.forkserver import kill_group
from isotrain.launch.host import Launcher, LaunchResult, Order
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.ranks import Event, Inbox
from isotrain.launch.secrets import redact
from isotrain.launch.signals import StopSignals
from isotrain.launch.supervise import TICK

if TYPE_CHECKING:
    from isotrain.launch.clusters.ssh import SshConfig

MARK = "isotrain: "  # It tells our lines from whatever the login shell prints.
_LEADER_SECONDS = 5.0  # Another host's failure waits this long for host 0's account of it.


def run_over_ssh(cluster: "SshConfig", launcher: Launcher) -> LaunchResult:
    signals, display = launcher.signals, launcher.display
    if not shutil.which("ssh"):
        raise UserError("cluster=ssh needs the `ssh` command. Install an OpenSSH client.")
    if unset := [name for name in cluster.env if name not in os.environ]:
        raise UserError(f"cluster.env names {', '.join(unset)}, which this shell does not set.")
    nodes = [node for node, _ in cluster.listed()[: cluster.hosts]]
    order = launcher.order(cluster.workdir)
    passed = [*cluster.env, *(name for name in os.environ if name.startswith("NCCL_"))]
    order["environment"] = {name: os.environ[name] for name in passed}
    host, port = (
        split_address(cluster.address) if cluster.address else (_address(cluster, nodes), 0)
    )
    restarts = Restarts(cluster.restarts)

    def attempt() -> LaunchResult:
        fleet = _Fleet(cluster, nodes, order, Node(0, len(nodes), host=host, port=port), display)
        try:
            return fleet.watch(signals, launcher.folder)
        except Failed as failed:
            again = not signals.requested and restarts.allow(failed.failure)
            raise Failed(failed.failure, again) from None
        finally:
            fleet.close()

    result = restarts.run(attempt, display)
    return dataclasses.replace(result, report=f"{result.report} on {nodes[0]}")


def command_for(cluster: "SshConfig", node: str) -> list[str]:
    """The remote shell reads this command. All else travels on stdin, where it is only data."""
    python = cluster.python or sys.executable
    if python.startswith("~/"):
        python = f".{python[1:]}"  # A login starts at home, and a quoted `~` would stay as it is.
    patience = math.ceil(cluster.timeout / 3)
    return [
        *_ssh(cluster),
        *("-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={min(3 * patience, 60)}"),
        *("-o", f"ServerAliveInterval={patience}", "-o", "ServerAliveCountMax=3"),
        *("--", node, f"exec {shlex.quote(python)} -uP -m isotrain.cli.ssh_host"),
    ]


def _ssh(cluster: "SshConfig") -> list[str]:
    return (
        ["ssh", "-F", str(Path(cluster.ssh_config).expanduser())] if cluster.ssh_config else ["ssh"]
    )


def _address(cluster: "SshConfig", nodes: list[str]) -> str:
    """Host 0 as the others can reach it. They do not know the aliases of our ssh config."""

    def real_name(node: str) -> str:
        shown = subprocess.run([*_ssh(cluster), "-G", "--", node], capture_output=True, text=True)
        settings = dict(line.partition(" ")[::2] for line in shown.stdout.splitlines())
        return settings.get("hostname", node.rpartition("@")[2])

    def is_here(name: str) -> bool:
        return name == "localhost" or network.is_loopback(name)

    first = real_name(nodes[0])
    if is_here(first) and not all(is_here(real_name(node)) for node in nodes[1:]):
        return socket.gethostname()
    return first


class _Session:
    """One ssh process. Its host's news, and then a `closed` event, arrive in the inbox."""

    def __init__(self, command: list[str], index: int, inbox: Inbox) -> None:
        self.index = index
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it.)
        self._inbox = inbox
        pipe = subprocess.PIPE
        # In a group of its own, Ctrl-C does not cut the line that the request to save must take.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._errors, process_group=0
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def tell(self, message: Order) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def hang_up(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def close(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            kill_group(self._process.pid)
            self._process.wait()
        self._errors.close()

    def last_errors(self) -> list[str]:
        start = max(0, os.fstat(self._errors.fileno()).st_size - 4096)
        text = os.pread(self._errors.fileno(), 4096, start).decode(errors="replace")
        return [line for line in text.splitlines() if line.strip()][-20:]

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in (raw.decode(errors="replace").rstrip() for raw in lines):
                if line.startswith(MARK):
                    self._inbox.put({**json.loads(line.removeprefix(MARK)), "host": self.index})
        self._inbox.put({"type": "closed", "host": self.index, "status": self._process.wait()})


class _Fleet:
    """The sessions of one attempt. Host 0 goes first, to find a free port for the others."""

    def __init__(
        self, cluster: "SshConfig", nodes: list[str], order: Order, first: Node, display: Display
    ) -> None:
        self._cluster = cluster
        self._nodes = nodes
        self._order = order
        self._first = first
        self._display = display
        self._inbox: Inbox = SimpleQueue()
        self._sessions: list[_Session] = []
        self._judged: set[int] = set()
        self._trouble: Failure | None = None
        self._trouble_at = math.inf
        self._training = False

    def watch(self, signals: StopSignals, folder: Path) -> LaunchResult:
        self._start(self._first)
        stop_sent = False
        while time.monotonic() - self._trouble_at < _LEADER_SECONDS:
            if signals.hurried:
                raise Failed(failures.stopped(folder, failures.AT_ONCE))
            if signals.requested and not stop_sent:
                stop_sent = True
                self._sessions[0].tell({"stop": True})
            with contextlib.suppress(Empty):
                if result := self._take(self._inbox.get(timeout=TICK)):
                    return result
        assert self._trouble
        raise Failed(self._trouble)

    def close(self) -> None:
        self._display.end()
        for session in self._sessions:
            session.hang_up()
        deadline = time.monotonic() + 10
        for session in self._sessions:
            session.close(max(0, deadline - time.monotonic()))

    def _start(self, node: Node) -> None:
        command = command_for(self._cluster, self._nodes[node.rank])
        self._sessions.append(_Session(command, node.rank, self._inbox))
        self._sessions[-1].tell({**self._order, "node": dataclasses.asdict(node)})

    def _take(self, event: Event) -> LaunchResult | None:
        host = event["host"]
        match event["type"]:
            case "listening":
                for index in range(1, len(self._nodes)):
                    self._start(dataclasses.replace(self._first, rank=index, port=event["port"]))
            case "note":
                self._display.note(event["text"])
            case "begin":
                self._training = True
                self._display.begin(event["done_steps"], event["steps"])
            case "step":
                self._display.step(event["metrics"])
            case "end":
                self._display.end()
            case "verdict" if host == 0:
                return LaunchResult.of(event["verdict"])
            case "verdict":
                self._judged.add(host)
                if "failure" in event["verdict"]:
                    failure = Failure(**event["verdict"]["failure"])
                    message = f"Host {host} ({self._nodes[host]}) says:\n{failure.message}"
                    self._note_trouble(dataclasses.replace(failure, message=message))
            case "closed" if host not in self._judged:
                failure = self._loss(host, event["status"])
                if host == 0 or not self._training:
                    raise Failed(failure)
                self._note_trouble(failure)
        return None

    def _note_trouble(self, failure: Failure) -> None:
        if self._trouble is None:
            self._trouble, self._trouble_at = failure, time.monotonic()

    def _loss(self, host: int, status: int) -> Failure:
        node = self._nodes[host]
        said = "".join(f"\n  {line}" for line in self._sessions[host].last_errors())
        message = redact(f"ssh to host {host} ({node}) ended with status {status}.{said}")
        if status in (126, 127) or "No module named" in said:
            advice = "Install Isotrain there, and name its Python in cluster.python."
            return Failure(f"{message}\n{advice}", "UserError", final=True)
        if not self._training:
            message += f"\nCheck that `ssh {node}` logs in without asking anything."
        return Failure(message)
