"""In an attempt, every host but host 0 checks the run, reports, and does as host 0 says."""

import contextlib
import socket
import threading
from dataclasses import replace
from typing import Any

from isotrain.launch import failures, handshake, network, workers
from isotrain.launch.failures import Failure
from isotrain.launch.host import Finish, Launcher, LaunchResult, Prepare
from isotrain.launch.link import RunRank, Start
from isotrain.launch.network import TICK, Event, Inbox, Peer
from isotrain.launch.ranks import LocalRanks
from isotrain.launch.rendezvous import LATE_NOTE, LATE_SECONDS
from isotrain.launch.signals import Interrupted
from isotrain.runtime.job import Job
from isotrain.support.errors import IsotrainError, RunFailed

_REJOIN_SECONDS = 3600.0  # A host that was cut off from its run tries this long to return.


class Follower:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._address = f"{launcher.node.host}:{launcher.node.port}"
        self._timeout = launcher.config.cluster.timeout
        self._is_elastic = bool(launcher.config.cluster.min_hosts)
        self._rejoins = self._is_elastic and launcher.roster.has_trained
        self._patience = max(self._timeout, _REJOIN_SECONDS) if self._rejoins else self._timeout
        self._inbox = Inbox()
        self._leader: Peer | None = None
        self._connect_error = "no answer"
        self._given_up = threading.Event()
        self._connector = threading.Thread(target=self._connect, daemon=True)
        self._summary: dict[str, Any] = {}
        self._start: Event = {}  # Host 0's "start" message.
        self._rank_failure = ""

    def run(self) -> LaunchResult:
        self._connector.start()
        self._launcher.attempt(self)
        return LaunchResult(self._summary, "The run is finished. Its model is on host 0.")

    def check(self, prepare: Prepare) -> Job | None:
        with self._launcher.signals.interruptible():
            job = self._launcher.prepare(prepare, self._launcher.config)
            self._await_leader().send({"type": "ready", **handshake.findings(job)})
            message = self._await("start", "finished")
        if message["type"] == "finished":
            self._summary = message["summary"]
            return None
        self._start = message
        return handshake.accept(job, message["terms"])

    def launch_ranks(self, run_rank: RunRank, job: Job) -> None:
        launcher, command, leader = self._launcher, self._start, self._await_leader()

        def post(event: Event) -> None:
            leader.send(event)
            if event["type"] == "failed" and not event["failure"]["echo"]:
                self._rank_failure = f"\n{event['failure']['message']}"

        # Over loopback we are on host 0's machine, and must use the interface that it uses.
        same_machine = network.is_loopback(leader.local_address)
        address = command["address"] if same_machine else leader.local_address
        store = (leader.remote_address, command["store_port"])
        start = Start(run_rank, job, store, address, command["logs"])
        place = command["members"].index(launcher.node.rank)
        node = replace(launcher.node, rank=place)
        rank_infos = node.rank_infos(job.config, command["neighbours"][place])
        launcher.roster.has_trained = True
        with contextlib.closing(LocalRanks(start, rank_infos, post)) as ranks:
            launcher.display.note("Training. Host 0 shows the progress and keeps the logs.")
            while command["type"] != "halt":
                if launcher.signals.hurried:
                    raise failures.stopped(launcher.folder, failures.AT_ONCE)
                ranks.report(launcher.signals.requested)
                command = self._take()
                ranks.handle(command)

    def export(self, finish: Finish, job: Job) -> None:
        with self._launcher.signals.interruptible():
            self._summary = self._await("finished")["summary"]

    def close(self, failure: Failure | None) -> None:
        launcher = self._launcher
        if failure and not self._leader and not self._given_up.is_set():
            with contextlib.suppress(Interrupted), launcher.signals.interruptible():
                launcher.display.note(LATE_NOTE)
                self._connector.join(min(LATE_SECONDS, self._timeout))
        self._given_up.set()
        if self._leader is None:
            return
        if failure and failure.error != "RunStopped":
            title = launcher.node.title(launcher.node.rank).capitalize()
            message = f"{title} ({socket.gethostname()}) cannot run:\n{failure.message}"
            failure = replace(failure, message=message)
        if failure and not failure.relayed and failure.cause != failures.HOSTS:
            self._leader.send(failure.event())
        self._leader.close(4)

    def _connect(self) -> None:
        """Reach host 0 in the background, however much later it starts."""
        node = self._launcher.node
        hello = handshake.introduction(self._launcher.config)
        while not self._given_up.is_set():
            try:
                port = node.port
                if node.port_in_store:
                    port = workers.call(network.exchange_port, None)
                connection = socket.create_connection((node.host, port), timeout=5)
                if connection.getsockname() == connection.getpeername():
                    connection.close()  # TCP can connect a free local port to itself.
                    continue
                leader = Peer(connection, self._inbox, self._timeout)
            except (OSError, IsotrainError) as error:
                self._connect_error = getattr(error, "strerror", None) or str(error)
                self._given_up.wait(TICK)
            else:
                first = self._inbox.take(self._timeout)
                if first["type"] != "challenge":
                    self._inbox.put(first)  # The main thread reports it as the failure.
                proof = handshake.proof(self._launcher.token, str(first.get("challenge")))
                leader.send({"type": "hello", "node_rank": node.rank, "proof": proof, **hello})
                self._leader = leader
                if self._given_up.is_set():
                    leader.close(0)
                return

    def _await_leader(self) -> Peer:
        self._connector.join(min(2, self._timeout))
        if self._leader is None:
            self._launcher.display.note(f"Waiting for host 0 at {self._address}.")
            self._connector.join(self._patience)
        if self._leader is None:
            self._given_up.set()
            raise RunFailed(
                f"Could not reach host 0 at {self._address} within "
                f"{self._patience:g} seconds ({self._connect_error}). Start it, and check "
                "cluster.address, cluster.timeout and the firewall."
            )
        return self._leader

    def _await(self, *kinds: str) -> Event:
        event = self._take()
        while event["type"] not in kinds:
            event = self._take()
        return event

    def _take(self) -> Event:
        """Return host 0's next message. Raises if the attempt has failed or host 0 is lost."""
        event = self._inbox.take()
        if event["type"] == "failed":
            raise replace(Failure(**event["failure"]), relayed=True)
        if event["type"] == "lost" and not (event["peer"].greeted or self._rejoins):
            raise RunFailed(
                f"What listens at {self._address} did not answer as host 0 of an Isotrain run. "
                "Choose a free port in cluster.address."
            )
        if event["type"] == "lost":
            loss = f"Host 0 {event['reason']}: it died, or the network failed."
            cause = failures.HOSTS if self._is_elastic else ""
            raise Failure(loss + self._rank_failure, cause=cause)
        return event
