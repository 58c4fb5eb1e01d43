"""At the rendezvous, host 0 admits the other launchers and checks that they all agree."""

import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from queue import Empty, SimpleQueue
from typing import Any

from isotrain.config.schema import Config
from isotrain.errors import UserError
from isotrain.job import Job
from isotrain.launch import handshake, network, workers
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.network import Peer
from isotrain.launch.nodes import Node
from isotrain.launch.progress import Display
from isotrain.launch.ranks import Event, Inbox
from isotrain.launch.secrets import redact

LATE_SECONDS = 20.0  # A refusal waits this long for hosts that have not yet arrived to hear it.
_NOT_EXPECTED = "The caller is not a host of the run at this address."
LATE_NOTE = "The run cannot start. Waiting briefly to tell the other hosts why; Ctrl-C skips this."


class Rendezvous:
    """The launchers of one attempt, as host 0 sees them. On one host there are no others."""

    def __init__(
        self, config: Config, node: Node, display: Display, listening: Callable[[int], None] | None
    ) -> None:
        self.inbox: Inbox = SimpleQueue()
        self.peers: dict[int, Peer] = {}
        self.node = node
        self._timeout = config.cluster.timeout
        self._display = display
        self._introductions = {0: handshake.introduction(config) if node.count > 1 else {}}
        self._connections: list[Peer] = []
        self._acceptor: threading.Thread | None = None
        self._accepting = True
        self._port = node.port
        self._listening = listening

    def open(self) -> None:
        """Admit the others in the background, while this host runs its own checks."""
        node = self.node
        if node.count == 1:
            return
        try:
            listener = network.listen(node.host, 0 if node.port_in_store else node.port)
        except OSError as error:
            raise UserError(
                f"Host 0 cannot listen on {node.host}:{node.port}: {error.strerror}. Choose "
                f"another port in {'MASTER_PORT' if node.outer else 'cluster.address'}, and check "
                "that only one host has number 0."
            ) from None
        self._port = listener.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, args=(listener,), daemon=True)
        self._acceptor.start()
        if node.port_in_store:
            workers.call(network.exchange_port, self._port)
        if self._listening:
            self._listening(self._port)

    def title(self, node_rank: int) -> str:
        name = self._introductions.get(node_rank, {}).get("name")
        return self.node.title(node_rank).capitalize() + (f" ({name})" if name else "")

    def gather(self, job: Job) -> None:
        """Wait until every host has passed its checks with our config, data and model."""
        ready = {0}
        began = time.monotonic()
        announced = False
        while len(ready) < self.node.count:
            absent = [i for i in range(1, self.node.count) if i not in self.peers]
            waited = time.monotonic() - began
            if absent and (waited > self._timeout or (waited > 2 and not announced)):
                who = ", ".join(map(self.node.title, absent[:8])) + ", ..." * (len(absent) > 8)
                address = f"{self.node.host}:{self._port}"
                if waited > self._timeout:
                    message = (
                        f"No word from {who} within cluster.timeout={self._timeout:g} seconds. "
                        f"Start the same command there, and check that it can reach {address}."
                    )
                    raise Failed(Failure(message, final=True))
                self._display.note(f"Waiting at {address} for {who}.")
                announced = True
            event = self.next_event(0.2)
            if event is None:
                continue
            node_rank = event["peer"].node_rank
            if event["type"] == "ready" and event["rules"] != job.config.model.rules:
                event["peer"].send({"type": "rules", "rules": job.config.model.rules})
            elif event["type"] == "ready":
                title = self.node.title(node_rank)
                if lines := handshake.identity_differences(job.identity, event["identity"], title):
                    raise UserError(*lines)
                if event["device"] != job.facts.device:
                    raise UserError(
                        f"Host 0 would train on {job.facts.device}, and {title} on "
                        f"{event['device']}. Run `isotrain doctor` on the one without a GPU."
                    )
                ready.add(node_rank)
            elif event["type"] == "failed":
                raise Failed(self.failure_of(event))
            elif event["type"] == "lost":
                raise Failed(
                    Failure(f"{self.title(node_rank)} {event['reason']} before the start.")
                )
        self._stop_accepting()

    def failure_of(self, event: Event) -> Failure:
        failure = Failure(**event["failure"])
        if failure.error == "RunStopped":
            return failure
        message = f"{self.title(event['peer'].node_rank)} cannot run:\n{failure.message}"
        return dataclasses.replace(failure, message=message)

    def next_event(self, seconds: float) -> Event | None:
        """The next event of a local rank or an admitted launcher."""
        try:
            event = self.inbox.get(timeout=seconds)
        except Empty:
            return None
        peer = event.get("peer")
        if peer is None or peer.node_rank is not None:
            if peer and event["type"] == "lost":
                self.peers.pop(peer.node_rank, None)
            return event
        if event["type"] == "hello":
            self._welcome(peer, event)
        elif event["type"] == "lost":
            with contextlib.suppress(ValueError):  # It left before it was even listed.
                self._connections.remove(peer)
            peer.close(0)
        return None

    def neighbours(self, node_rank: int) -> int:
        cores = [introduction.get("cores") for introduction in self._introductions.values()]
        return cores.count(self._introductions[node_rank].get("cores"))

    def own_address(self) -> str:
        """The address at which the other machines reached this one."""
        addresses = [peer.local_address for peer in self.peers.values()]
        return next((one for one in addresses if not network.is_loopback(one)), "127.0.0.1")

    def broadcast(self, event: Event) -> None:
        for peer in self.peers.values():
            peer.send(event)

    def await_latecomers(self) -> None:
        """Give hosts that have not arrived a moment to hear why the run cannot start."""
        began = time.monotonic()
        announced = False
        while self._acceptor and len(self._introductions) < self.node.count:
            with contextlib.suppress(UserError):
                self.next_event(0.2)
            waited = time.monotonic() - began
            if waited > min(LATE_SECONDS, self._timeout):
                return
            if waited > 1 and not announced:
                announced = True
                self._display.note(LATE_NOTE)

    def close(self, verdict: dict[str, Any] | None) -> None:
        """Tell the run's hosts how the attempt ended, and close every connection."""
        self._stop_accepting()
        for _ in range(self.inbox.qsize()):  # A host may have introduced itself meanwhile.
            with contextlib.suppress(UserError):
                self.next_event(0)
        for peer in self._connections:
            if verdict is not None and peer.node_rank is not None:
                peer.send({"type": "end", **verdict})
            peer.hang_up()
        deadline = time.monotonic() + 4
        for peer in self._connections:
            peer.close(0 if peer.node_rank is None else max(0, deadline - time.monotonic()))

    def _welcome(self, peer: Peer, hello: Event) -> None:
        """Admit one of our hosts, or turn the caller away and tell it nothing about the run."""
        ours, node_rank = self._introductions[0], hello.get("node_rank")
        expected = isinstance(node_rank, int) and 0 < node_rank < self.node.count
        if not (expected and handshake.is_of_this_run(ours, hello)):
            return self._turn_away(peer, _NOT_EXPECTED)
        title = self.node.title(hello["node_rank"])
        if node_rank in self._introductions:
            return self._turn_away(peer, f"Two launchers say that they are {title}.")
        peer.node_rank = node_rank = hello["node_rank"]
        self.peers[node_rank], self._introductions[node_rank] = peer, hello
        if lines := handshake.config_differences(ours, hello, title):
            raise UserError(*map(redact, lines))

    def _turn_away(self, peer: Peer, reason: str) -> None:
        message = (
            f"{reason} Give every host the same cluster.hosts and version of Isotrain, each host "
            "its own cluster.host_rank, and each run its own cluster.address."
        )
        failure = dataclasses.asdict(Failure.of(UserError(message)))
        peer.send({"type": "end", "failure": failure, "again": False})
        peer.hang_up()
        self._display.note(f"Turned away a caller from {peer.remote_address}. {message}")

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while self._accepting:
                if wait([listener], 0.1):
                    with contextlib.suppress(OSError):
                        connection, _ = listener.accept()
                        self._connections.append(Peer(connection, self.inbox, self._timeout))

    def _stop_accepting(self) -> None:
        self._accepting = False
        if self._acceptor:
            self._acceptor.join()
            self._acceptor = None
