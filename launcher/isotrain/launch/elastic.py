"""`cluster.min_hosts`: the rendezvous of a run whose hosts come and go. Host 0 must stay."""

import time

from isotrain.config.schema import Config
from isotrain.launch import handshake, worker_calls, workers
from isotrain.launch.failures import Failure
from isotrain.launch.host import Launcher
from isotrain.launch.network import TICK, Event, Peer
from isotrain.launch.rendezvous import Rendezvous
from isotrain.runtime.job import Job
from isotrain.support.errors import RunFailed, UserError

_GRACE_SECONDS = 60.0  # The run waits this long for a host that it could do without.


class ElasticRendezvous(Rendezvous):
    """The events of hosts that are not members are handled here, and end no attempt."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher)
        self._roster = launcher.roster
        self._port = self._roster.port or self._port
        self._is_settled = False
        self._waiting: dict[int, Peer] = {}  # These hosts came after the members were settled.

    def config_for_members(self) -> Config:
        config, began = self._launcher.config, time.monotonic()
        fewest, self._roster.port = config.cluster.min_hosts or 1, self._port
        while True:
            expected = set(range(1, self._node.count)) - self._roster.absent
            present, waited = 1 + len(self.peers), time.monotonic() - began
            is_late = waited > min(_GRACE_SECONDS, self._timeout)
            if present >= fewest and (expected <= self.peers.keys() or is_late):
                break
            if waited > self._timeout:
                raise RunFailed(
                    f"Only {present} of cluster.min_hosts={fewest} hosts came within "
                    f"cluster.timeout={self._timeout:g} seconds. Start the others."
                )
            self.take()
        self.members, self._is_settled = [0, *sorted(self.peers)], True
        self._roster.absent = set(range(self._node.count)) - set(self.members)
        if present == self._node.count:
            return config
        hosts = ", ".join(map(str, self.members))
        self._launcher.display.note(f"Training on {present} of {self._node.count} hosts: {hosts}.")
        return workers.call(worker_calls.on_fewer_hosts, config, present, stdout=2)

    def returned(self, job: Job) -> str | None:
        for host in self._waiting.keys() & self._findings.keys():
            try:
                handshake.compare_jobs(job, self._findings[host], self._node.title(host))
            except UserError as error:
                self._turn_away(host, error)
            else:
                self._roster.absent.discard(host)
                return self.title(host)
        return None

    def lets_leave(self, host: int) -> bool:
        if host:
            self._roster.absent.add(host)
        return bool(host)

    def take(self, seconds: float = TICK) -> tuple[int, Event]:
        host, event = super().take(seconds)
        if host == 0 or (self._is_settled and host in self.members):
            return host, event
        match event["type"]:
            case "hello":
                if self._is_settled:
                    self._waiting[host] = self.peers.pop(host)
                try:
                    handshake.compare_configs(self._hellos[0], event, self._node.title(host))
                except UserError as error:
                    self._turn_away(host, error)
            case "failed":
                self._launcher.display.note(event["failure"]["message"])
                self._forget(host, event["peer"])
            case "lost":
                self._forget(host, event["peer"])
        return 0, {"type": "tick"}

    def broadcast(self, event: Event) -> None:
        super().broadcast(event)
        for peer in self._waiting.values() if event["type"] == "finished" else ():
            peer.send(event)

    def _await_latecomers(self) -> None:
        """A host that is late finds the next attempt, or gives up by itself."""

    def _turn_away(self, host: int, error: UserError) -> None:
        peer = (self.peers | self._waiting)[host]
        peer.send(Failure.of(error).event())
        self._launcher.display.note(f"Turned away {self._node.title(host)}. {error}")
        self._forget(host, peer)

    def _forget(self, host: int, peer: Peer) -> None:
        for known in (self.peers, self._waiting, self._hellos, self._findings):
            known.pop(host, None)
        self._roster.absent.add(host)
        peer.node_rank = None
        peer.hang_up()
