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
from typing import IO, TYPE_CHECKING, cast

from isotrain.config.sections.cluster import split_address
from isotrain.config.text import read_path
from isotrain.launch import failures, network
from isotrain.launch.attempts import with_restarts
from isotrain.launch.clusters.setup_lines import setup_lines
from isotrain.launch.failures import Failure
from isotrain.launch.forkserver import kill_group
from isotrain.launch.host import TOKEN, HostRequest, Launcher, LaunchResult
from isotrain.launch.network import Event, Inbox
from isotrain.launch.nodes import Node
from isotrain.launch.secrets import redact
from isotrain.support.errors import UserError

if TYPE_CHECKING:
    from isotrain.launch.clusters.ssh import SshConfig

MARK = "isotrain: "  # This prefix distinguishes our lines from whatever the login shell prints.
_LEADER_SECONDS = 5.0  # After another host fails, wait this long for host 0 to report the failure.
_RETRY_SECONDS = 60.0  # With `cluster.min_hosts`, a lost host is tried this often.


def run_over_ssh(cluster: "SshConfig", launcher: Launcher) -> LaunchResult:
    if not shutil.which("ssh"):
        raise UserError("cluster=ssh needs the `ssh` command. Install an OpenSSH client.")
    if unset := [name for name in cluster.env if name not in os.environ]:
        raise UserError(f"cluster.env names {', '.join(unset)}, which this shell does not set.")
    nodes = [node for node, _ in cluster.listed()[: cluster.hosts]]
    restarts = 0 if cluster.min_hosts else cluster.restarts  # The hosts then restart by themselves.
    result = with_restarts(launcher, restarts, lambda: _Attempt(cluster, launcher, nodes))
    return dataclasses.replace(result, report=f"{result.report} on {nodes[0]}")


def command_for(cluster: "SshConfig", node: str) -> list[str]:
    """The remote shell reads this command. All else travels on stdin, where it is only data."""
    python = cluster.python or sys.executable
    if python.startswith("~/"):
        python = f".{python[1:]}"  # A login starts at home, and a quoted `~` would stay as it is.
    command = f"exec {shlex.quote(python)} -uP -m isotrain.cli.ssh_host"
    if cluster.setup:  # `module` and `conda` are defined only in a login shell.
        script = "\n".join([*setup_lines(cluster.setup), command])
        command = f"exec bash -lc {shlex.quote(script)}"
    keepalive = math.ceil(cluster.timeout / 3)
    return [
        *_ssh(cluster),
        *("-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={min(3 * keepalive, 60)}"),
        *("-o", f"ServerAliveInterval={keepalive}", "-o", "ServerAliveCountMax=3"),
        *("--", node, command),
    ]


def _ssh(cluster: "SshConfig") -> list[str]:
    return ["ssh", "-F", str(read_path(cluster.ssh_config))] if cluster.ssh_config else ["ssh"]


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
    """One ssh process. Its host's events, and then a `closed` event, arrive in the inbox."""

    def __init__(self, command: list[str], host: int, inbox: Inbox) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (`_read` closes it.)
        pipe = subprocess.PIPE
        # ssh has its own process group, or Ctrl-C would kill it before it sent the stop request.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._errors, process_group=0
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        threading.Thread(target=self._read, args=(host, inbox), daemon=True).start()

    def send(self, message: HostRequest) -> None:
        with contextlib.suppress(OSError):
            self._stdin.write(json.dumps(message).encode() + b"\n")
            self._stdin.flush()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._stdin.close()

    def close(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            kill_group(self._process.pid)
            self._process.wait()

    def _read(self, host: int, inbox: Inbox) -> None:
        with cast(IO[bytes], self._process.stdout) as lines, self._errors as errors:
            for raw_line in lines:
                line = raw_line.decode(errors="replace")
                if line.startswith(MARK + "{"):
                    with contextlib.suppress(ValueError):  # A lost connection may cut it short.
                        inbox.put({**json.loads(line.removeprefix(MARK)), "host": host})
            status = self._process.wait()
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 4096))
            stderr = errors.read().decode(errors="replace")
        inbox.put({"type": "closed", "host": host, "status": status, "stderr": stderr})


class _Attempt:
    """The sessions of one attempt. Host 0 goes first, to find a free port for the others."""

    def __init__(self, cluster: "SshConfig", launcher: Launcher, nodes: list[str]) -> None:
        self._cluster = cluster
        self._launcher = launcher
        self._nodes = nodes
        self._host, self._port = (
            split_address(cluster.address) if cluster.address else (_address(cluster, nodes), 0)
        )
        self._inbox = Inbox()
        self._sessions: list[_Session] = []
        self._reported: set[int] = set()  # These hosts have sent their result or their failure.
        self._follower_failures: list[Failure] = []
        self._training = False
        self._start_again: dict[int, float] = {}  # For each lost host, when to try it next.

    def run(self) -> LaunchResult:
        signals = self._launcher.signals
        self._start(0, self._port)
        stop_sent, deadline = False, math.inf
        while time.monotonic() < deadline:
            if signals.hurried:
                raise failures.stopped(self._launcher.folder, failures.AT_ONCE)
            if signals.requested and not stop_sent:
                stop_sent = True
                self._sessions[0].send({"stop": True})
            if result := self._handle(self._inbox.take()):
                return result
            for host, due in list(self._start_again.items()):
                if due < time.monotonic() and not stop_sent:
                    del self._start_again[host]
                    self._start(host, self._port)
            if self._follower_failures:
                deadline = min(deadline, time.monotonic() + _LEADER_SECONDS)
        raise self._follower_failures[0]

    def close(self, failure: Failure | None) -> None:
        self._launcher.display.end()
        for session in self._sessions:
            session.hang_up()
        deadline = time.monotonic() + 10
        for session in self._sessions:
            session.close(max(0, deadline - time.monotonic()))

    def _start(self, host: int, port: int) -> None:
        passed = [*self._cluster.env, *(name for name in os.environ if name.startswith("NCCL_"))]
        request = self._launcher.host_request(self._cluster.workdir)
        request["environment"] = {name: os.environ[name] for name in passed}
        request["environment"][TOKEN] = self._launcher.token_for_hosts
        node = Node(host, len(self._nodes), host=self._host, port=port)
        request["node"] = dataclasses.asdict(node)
        command = command_for(self._cluster, self._nodes[host])
        self._sessions.append(_Session(command, host, self._inbox))
        self._sessions[-1].send(request)

    def _handle(self, event: Event) -> LaunchResult | None:
        host, display = event.get("host", 0), self._launcher.display
        match event["type"]:
            case "listening" if len(self._sessions) == 1:  # With `min_hosts`, the port then stays.
                self._port = event["port"]
                for other in range(1, len(self._nodes)):
                    self._start(other, self._port)
            case "verdict" if host and self._cluster.min_hosts:
                self._reported.add(host)  # Host 0 has said why it left.
            case "closed" if host and self._cluster.min_hosts:
                if host not in self._reported:
                    display.note(self._loss(host, event["status"], event["stderr"]).message)
                self._reported.add(host)
                self._start_again[host] = time.monotonic() + min(
                    self._cluster.timeout, _RETRY_SECONDS
                )
            case "note":
                display.note(event["text"])
            case "begin":
                self._training = True
                display.begin(event["done_steps"], event["steps"])
            case "step":
                display.step(event["metrics"])
            case "end":
                display.end()
            case "verdict" if host == 0:
                return LaunchResult.of(event["verdict"])
            case "verdict":
                self._reported.add(host)
                if "failure" in event["verdict"]:
                    failure = Failure(**event["verdict"]["failure"])
                    failure.message = f"Host {host} ({self._nodes[host]}) says:\n{failure.message}"
                    failure.relayed = False  # The restart is for this machine to decide.
                    self._follower_failures.append(failure)
            case "closed" if host not in self._reported:
                failure = self._loss(host, event["status"], event["stderr"])
                if host == 0 or not self._training:
                    raise failure
                self._follower_failures.append(failure)
        return None

    def _loss(self, host: int, status: int, stderr: str) -> Failure:
        node = self._nodes[host]
        lines = [line for line in stderr.splitlines() if line.strip()]
        last_lines = "".join(f"\n  {line}" for line in lines[-20:])
        message = redact(f"ssh to host {host} ({node}) ended with status {status}.{last_lines}")
        if "cluster.setup: this line failed" in last_lines:
            return Failure(message, "UserError", final=True)
        if status in (126, 127) or "No module named" in last_lines:
            advice = "Install Isotrain there, and name its Python in cluster.python."
            return Failure(f"{message}\n{advice}", "UserError", final=True)
        if not self._training:
            message += f"\nCheck that `ssh {node}` logs in without asking anything."
        return Failure(message)
