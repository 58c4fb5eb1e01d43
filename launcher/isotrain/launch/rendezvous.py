"""At the rendezvous, host 0 admits the other launchers and checks that they all agree."""

import contextlib
import hmac
import socket
import threading
import time

from isotrain.config.schema import Config
from isotrain.launch import handshake, network, workers
from isotrain.launch.failures import HOSTS, Failure
from isotrain.launch.host import TOKEN, Launcher
from isotrain.launch.network import TICK, Event, Inbox, Peer
from isotrain.launch.signals import Interrupted
from isotrain.runtime.job import Job
from isotrain.support.errors import RunFailed, UserError

LATE_SECONDS = 20.0  # If the run cannot start, wait this long to tell late hosts why.
LATE_NOTE = "The run cannot start. Waiting briefly to tell the other hosts why; Ctrl-C skips this."


class Rendezvous:
    """The launchers of one attempt, as host 0 sees them. On one host there are no others."""

    def __init__(self, launcher: Launcher) -> None:
        self.inbox = Inbox()
        self.peers: dict[int, Peer] = {}  # These hosts are admitted, and are not lost.
        self.members = list(range(launcher.node.count))  # These hosts train, in this order.
        self._findings: dict[int, Event] = {}  # of the hosts that have passed their checks
        self._launcher = launcher
        self._node = launcher.node
        self._timeout = launcher.config.cluster.timeout
        self._hellos = {0: handshake.introduction(launcher.config) if self._node.count > 1 else {}}
        self._callers: list[Peer] = []
        self._acceptor: threading.Thread | None = None
        self._port = launcher.node.port

    def open(self) -> None:
        """Accept callers in the background, while this host runs its own checks."""
        node = self._node
        if node.count == 1:
            return
        try:
            listener = network.listen(node.host, 0 if node.port_in_store else self._port)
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
        if self._launcher.listening:
            self._launcher.listening(self._port)

    def config_for_members(self) -> Config:
        """Settle which hosts train in this attempt, and return the config for them."""
        return self._launcher.config

    def returned(self, job: Job) -> str | None:
        """The title of a host that is ready to join the run, if there is one."""
        return None

    def lets_leave(self, host: int) -> bool:
        """Whether the run goes on without this host, which is then no longer waited for."""
        return False

    def loss(self, host: int, failure: Failure) -> Failure:
        """What it means for the attempt that this host has failed or is gone."""
        if not self.lets_leave(host):
            return failure
        return Failure(f"{failure.message}\nThe run goes on without it.", cause=HOSTS)

    def gather(self, job: Job) -> None:
        """Wait until every host has passed its checks with our config, data and model."""
        node, address = self._node, f"{self._node.host}:{self._port}"
        ready, began, announced = {0}, time.monotonic(), False
        while True:
            for host in self._findings.keys() & set(self.members) - ready:
                handshake.compare_jobs(job, self._findings[host], node.title(host))
                ready.add(host)
            if len(ready) == len(self.members):
                break
            absent = [node.title(host) for host in self.members[1:] if host not in self.peers]
            who = ", ".join(absent[:8]) + (", ..." if len(absent) > 8 else "")
            waited = time.monotonic() - began
            if absent and waited > self._timeout:
                raise RunFailed(
                    f"No word from {who} within cluster.timeout={self._timeout:g} seconds. "
                    f"Start the same command there, and check that it can reach {address}."
                )
            if absent and waited > 2 and not announced:
                self._launcher.display.note(f"Waiting at {address} for {who}.")
                announced = True
            host, event = self.take()
            match event["type"]:
                case "hello":
                    handshake.compare_configs(self._hellos[0], event, node.title(host))
                case "failed":
                    raise self.loss(host, Failure(**event["failure"]))
                case "lost":
                    message = f"{self.title(host)} {event['reason']} before the start."
                    raise self.loss(host, Failure(message))
        if len(self.members) == node.count:
            self._stop_accepting()

    def take(self, seconds: float = TICK) -> tuple[int, Event]:
        """Return the next event and its host's node rank. An unknown caller's becomes a tick."""
        event = self.inbox.take(seconds)
        peer = event.get("peer")
        if peer is None:
            return 0, event
        if peer.node_rank is None and event["type"] == "hello":
            self._admit(peer, event)
        if peer.node_rank is None:
            return 0, {"type": "tick"}
        if event["type"] == "ready":
            self._findings[peer.node_rank] = event
        if event["type"] == "lost":
            self.peers.pop(peer.node_rank, None)
        return peer.node_rank, event

    def broadcast(self, event: Event) -> None:
        for peer in self.peers.values():
            peer.send(event)

    def title(self, host: int) -> str:
        return f"{self._node.title(host).capitalize()} ({self._hellos[host]['name']})"

    def neighbours(self) -> list[int]:
        """For each launcher, count those that run on the same cores, itself included."""
        cores = [self._hellos[host].get("cores") for host in self.members]
        return [cores.count(core_set) for core_set in cores]

    def own_address(self) -> str:
        """The address at which the other machines reached this one."""
        for peer in self.peers.values():
            if not network.is_loopback(peer.local_address):
                return peer.local_address
        return "127.0.0.1"

    def close(self, failure: Failure | None) -> None:
        """Tell the run's hosts of the failure, if there is one, and close every connection."""
        if failure:
            with contextlib.suppress(Interrupted), self._launcher.signals.interruptible():
                self._await_latecomers()
        self._stop_accepting()
        for _ in range(self.inbox.qsize()):  # A host may have introduced itself meanwhile.
            self.take(0)
        for peer in self._callers:
            if failure and peer.node_rank is not None:
                peer.send(failure.event())
            peer.hang_up()
        deadline = time.monotonic() + 4
        for peer in self._callers:
            peer.close(0 if peer.node_rank is None else deadline - time.monotonic())

    def _await_latecomers(self) -> None:
        """Give hosts that have not arrived a moment to hear why the run cannot start."""
        began, announced = time.monotonic(), False
        while self._acceptor and len(self._hellos) < self._node.count:
            self.take()
            waited = time.monotonic() - began
            if waited > min(LATE_SECONDS, self._timeout):
                return
            if waited > 1 and not announced:
                self._launcher.display.note(LATE_NOTE)
                announced = True

    def _admit(self, peer: Peer, hello: Event) -> None:
        """Admit one of our hosts, or turn the caller away and tell it nothing about the run."""
        host = hello.get("node_rank")
        expected = isinstance(host, int) and 0 < host < self._node.count
        token, offered = self._launcher.token, str(hello.get("proof")).encode(errors="replace")
        if token and not hmac.compare_digest(
            offered, handshake.proof(token, peer.challenge).encode()
        ):
            reason = f"The caller does not have the {TOKEN} of the run at this address."
        elif not (expected and handshake.is_of_this_run(self._hellos[0], hello)):
            reason = "The caller is not a host of the run at this address."
        elif host in self._hellos and self._launcher.config.cluster.min_hosts:
            peer.hang_up()  # It tries again, by when its former connection may count as lost.
            return
        elif host in self._hellos:
            reason = f"Two launchers say that they are {self._node.title(host)}."
        else:
            peer.node_rank = host = hello["node_rank"]
            self.peers[host], self._hellos[host] = peer, hello
            return
        message = (
            f"{reason} Give every host the same cluster.hosts and version of Isotrain, each host "
            "its own cluster.host_rank, and each run its own cluster.address."
        )
        peer.send(Failure.of(UserError(message)).event())
        peer.hang_up()
        self._launcher.display.note(f"Turned away a caller from {peer.remote_address}. {message}")

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.settimeout(0.1)
            while self._acceptor:
                with contextlib.suppress(OSError):
                    connection, _ = listener.accept()
                    self._callers.append(peer := Peer(connection, self.inbox, self._timeout))
                    peer.send({"type": "challenge", "challenge": peer.challenge})

    def _stop_accepting(self) -> None:
        acceptor, self._acceptor = self._acceptor, None
        if acceptor:
            acceptor.join()
