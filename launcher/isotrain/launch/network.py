"""The connections between a run's launchers. They carry lines of JSON, and never a pickle.

The ranks meet at torch's TCPStore, but the launchers cannot. Any caller may read and overwrite a
store's keys, and a call to a store whose host has stalled ignores its timeout.
"""

import contextlib
import ipaddress
import json
import os
import secrets
import socket
import threading
from queue import Empty, SimpleQueue
from typing import Any

import psutil

Event = dict[str, Any]
TICK = 0.2  # A launcher looks at its signals and deadlines this often.
GREETING = b"isotrain launcher\n"  # Distinguishes a launcher from a port scanner or other service.
_LONGEST_LINE = 1 << 25


class Inbox(SimpleQueue[Event]):
    def take(self, seconds: float = TICK) -> Event:
        try:
            return self.get(timeout=seconds)
        except Empty:
            return {"type": "tick"}


class Peer:
    """Another launcher. Its messages, and in the end a `lost` event, arrive in the inbox.

    Threads keep both directions moving, so that a long check or export is not taken for silence.
    """

    def __init__(self, connection: socket.socket, inbox: Inbox, timeout: float) -> None:
        self.node_rank: int | None = None  # It is set once host 0 has admitted the peer.
        self.local_address: str = connection.getsockname()[0]
        self.remote_address: str = connection.getpeername()[0]
        self.greeted = False
        self.challenge = secrets.token_hex(16)  # A caller must sign it with the run's token.
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._inbox = inbox
        self._timeout = timeout
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._outbox.put(GREETING)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._writer.start()
        self._reader.start()

    def send(self, event: Event) -> None:
        self._outbox.put(json.dumps(event).encode() + b"\n")

    def hang_up(self) -> None:
        """Shut down the sending direction once all queued messages have been sent."""
        self._outbox.put(None)

    def close(self, seconds: float) -> None:
        """Wait for the peer to hang up too. Closing on unread data could drop our last message."""
        self.hang_up()
        self._reader.join(seconds)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        reason = "closed its connection"
        try:
            with self._connection.makefile("rb") as lines:
                self.greeted = lines.readline(len(GREETING)) == GREETING
                while self.greeted and (line := lines.readline(_LONGEST_LINE)).endswith(b"\n"):
                    if line.strip():
                        event = json.loads(line)
                        self._inbox.put({**event, "type": event["type"], "peer": self})
        except TimeoutError:
            reason = f"was silent for cluster.timeout={self._timeout:g} seconds"
        except OSError as error:
            reason = f"lost its connection ({error.strerror})"
        except (ValueError, TypeError, KeyError, RecursionError):
            reason = "sent something that is not a launcher's message"
        self._inbox.put({"type": "lost", "reason": reason, "peer": self})
        self.hang_up()
        self._writer.join()
        self._connection.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    line = self._outbox.get(timeout=min(self._timeout / 5, 2))
                except Empty:
                    line = b"\n"  # An empty line is a heartbeat.
                if line is None:
                    self._connection.shutdown(socket.SHUT_WR)
                    return
                self._connection.sendall(line)


def listen(host: str, port: int) -> socket.socket:
    """Listen on `host` alone if it is an address of ours, or else on every interface.

    A machine's own name often resolves to loopback for itself, where no other host could reach it.
    """
    host = "127.0.0.1" if host == "localhost" else host
    if interface_of(host):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
        )
    return socket.create_server(("", port), backlog=4096)


def _parse(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        parsed = ipaddress.ip_address(address.partition("%")[0])
    except ValueError:
        return None
    return getattr(parsed, "ipv4_mapped", None) or parsed


def is_loopback(address: str) -> bool:
    parsed = _parse(address)
    return parsed is not None and parsed.is_loopback


def interface_of(address: str) -> str | None:
    """The network interface that has this address, if it is one of this machine's."""
    wanted = _parse("127.0.0.1" if is_loopback(address) else address)
    for name, entries in psutil.net_if_addrs().items():
        if wanted and any(_parse(entry.address) == wanted for entry in entries):
            return name
    return None


def gloo_environment(address: str) -> dict[str, str]:
    """Left to itself, gloo takes the address of the machine's name, which may lead nowhere."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(address)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


def exchange_port(port: int | None) -> int:
    """Post host 0's port in torchrun's store, or with None wait for it. Runs in a worker."""
    from datetime import timedelta

    from torch.distributed import TCPStore

    store = TCPStore(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=10)
    )
    key = f"isotrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/port"
    if port is not None:
        store.set(key, str(port))
    return int(store.get(key))
