"""In an attempt, every host but host 0 checks the run, reports, and does as host 0 says."""

import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from isotrain.errors import IsotrainError
from isotrain.job import Job
from isotrain.launch import failures, handshake, network, workers
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.hangs import Heartbeat
from isotrain.launch.host import Finish, Launcher, LaunchResult, Prepare, RunRank
from isotrain.launch.network import Peer
from isotrain.launch.ranks import Event, Inbox, LocalRanks, Start
from isotrain.launch.rendezvous import LATE_NOTE, LATE_SECONDS
from isotrain.launch.signals import Interrupted
from isotrain.launch.supervise import TICK

_REPORT_SECONDS = 1.0  # A host sends its ranks' heartbeats to host 0 this often.


def follow(launcher: Launcher, may_restart: Callable[[Failure], bool]) -> LaunchResult:
    """Make one attempt, or raise `Failed`. Host 0 decides on a restart, unless it was lost."""
    follower = Follower(launcher, may_restart)
    try:
        launcher.attempt(follower)
        return LaunchResult(follower.summary, "The run is finished. Its model is on host 0.")
    except Interrupted:
        failure = failures.stopped(launcher.folder, "with nothing to save")
        follower.give_up(failure, wait=False)
    except IsotrainError as error:
        failure = Failure.of(error)
        follower.give_up(failure, wait=True)
    finally:
        follower.close()
    raise Failed(failure)


class Follower:
    def __init__(self, launcher: Launcher, may_restart: Callable[[Failure], bool]) -> None:
        self._launcher = launcher
        self._may_restart = may_restart
        self._timeout = launcher.config.cluster.timeout
        self._inbox: Inbox = SimpleQueue()
        self._leader: Peer | None = None
        self._obstacle = "no answer"
        self._closed = threading.Event()
        self._caller = threading.Thread(target=self._call, daemon=True)
        self._last_failure: Failure | None = None
        self._start: Event = {}
        self.summary: Event = {}

    def check(self, prepare: Prepare) -> Job | None:
        launcher = self._launcher
        with launcher.signals.interruptible():
            self._caller.start()
            job = launcher.prepare(prepare, launcher.config)
            leader = self._await_leader()
            event = self._offer(leader, job)
            if event["type"] == "rules":  # The run is older than this host could see.
                model = dataclasses.replace(launcher.config.model, rules=event["rules"])
                job = launcher.prepare(prepare, dataclasses.replace(launcher.config, model=model))
                event = self._offer(leader, job)
        if event["type"] == "end":
            self.summary = event["summary"]
            return None
        self._start = event
        return handshake.accept(job, event["terms"])

    def export(self, finish: Finish, job: Job) -> None:
        with self._launcher.signals.interruptible():
            self.summary = self._await("end")["summary"]

    def give_up(self, failure: Failure, wait: bool) -> None:
        with contextlib.suppress(Interrupted):
            if wait and self._leader is None:
                self._launcher.display.note(LATE_NOTE)
                with self._launcher.signals.interruptible():
                    self._caller.join(min(LATE_SECONDS, self._timeout))
        if self._leader:
            self._leader.send({"type": "failed", "failure": dataclasses.asdict(failure)})

    def close(self) -> None:
        self._closed.set()
        if self._leader:
            self._leader.close(4)

    def _call(self) -> None:
        """Reach host 0 in the background, however much later it starts."""
        node = self._launcher.node
        hello = {
            "type": "hello",
            "node_rank": node.rank,
            **handshake.introduction(self._launcher.config),
        }
        while not self._closed.is_set():
            try:
                port = node.port
                if node.port_in_store:
                    port = workers.call(network.exchange_port, None)
                connection = socket.create_connection((node.host, port), timeout=5)
                if connection.getsockname() == connection.getpeername():
                    connection.close()  # TCP can connect a free local port to itself
                    continue
                leader = Peer(connection, self._inbox, self._timeout)
            except (OSError, IsotrainError) as error:
                self._obstacle = getattr(error, "strerror", None) or str(error)
                self._closed.wait(0.2)
            else:
                leader.send(hello)
                self._leader = leader
                if self._closed.is_set():
                    leader.close(0)
                return

    def _await_leader(self) -> Peer:
        node = self._launcher.node
        self._caller.join(min(2, self._timeout))
        if self._leader is None:
            self._launcher.display.note(f"Waiting for host 0 at {node.host}:{node.port}.")
            self._caller.join(self._timeout)
        if self._leader is None:
            message = (
                f"Could not reach host 0 at {node.host}:{node.port} within cluster.timeout="
                f"{self._timeout:g} seconds ({self._obstacle}). Start it, and check "
                "cluster.address and the firewall."
            )
            raise Failed(Failure(message, final=True))
        return self._leader

    def _offer(self, leader: Peer, job: Job) -> Event:
        facts = {"device": job.facts.device, "rules": job.config.model.rules}
        leader.send({"type": "ready", "identity": job.identity, **facts})
        return self._await("start", "rules")

    def _await(self, *kinds: str) -> Event:
        while True:
            event = self._next_event()
            if event and "peer" in event and event["type"] in (*kinds, "end"):
                return event

    def _next_event(self) -> Event | None:
        """Raises `Failed` at news that the attempt is over and did not finish."""
        try:
            event = self._inbox.get(timeout=TICK)
        except Empty:
            return None
        if event["type"] == "end" and "failure" in event:
            raise Failed(Failure(**event["failure"]), event["again"], relayed=True)
        if event["type"] == "lost":
            raise self._loss(event)
        return event

    def _loss(self, event: Event) -> Failed:
        node = self._launcher.node
        if not event["peer"].greeted:
            message = (
                f"What listens at {node.host}:{node.port} did not answer as host 0 of an Isotrain "
                "run. Choose a free port in cluster.address."
            )
            return Failed(Failure(message, final=True))
        message = f"Host 0 {event['reason']}: it died, or the network failed."
        if self._last_failure:
            message += f"\n{self._last_failure.message}"
        failure = Failure(message)
        return Failed(failure, not self._launcher.signals.requested and self._may_restart(failure))

    def launch_ranks(self, run_rank: RunRank, job: Job) -> None:
        launcher, leader, order = self._launcher, self._start["peer"], self._start
        # Over loopback we are on host 0's machine, and must use the interface that it uses.
        beside = network.is_loopback(leader.local_address)
        start = Start(
            run_rank,
            job,
            launcher.node.places(job.config, order["neighbours"]),
            store_host=leader.remote_address,
            store_port=order["store_port"],
            environment=network.gloo_environment(
                order["address"] if beside else leader.local_address
            ),
            logs=order["logs"],
        )
        with LocalRanks(start, self._inbox) as ranks:
            launcher.display.note("Training. Host 0 shows the progress and keeps the logs.")
            if self._relay(leader, ranks):
                ranks.dismiss()
        kept = []
        while not self._inbox.empty():
            event = self._inbox.get()
            if "peer" in event:
                kept.append(event)
            else:
                leader.send(event)
        for event in kept:
            self._inbox.put(event)
        leader.send({"type": "answered"})

    def _relay(self, leader: Peer, ranks: LocalRanks) -> bool:
        """Pass events up and orders down until the halt. Returns whether all ranks ended well."""
        signals = self._launcher.signals
        asked_to_stop = False
        reported = 0.0
        while True:
            event = self._next_event() or {"type": "tick", "peer": leader}
            if "peer" not in event:
                leader.send(event)
                if "failure" in event and not event["failure"]["echo"]:
                    self._last_failure = Failure(**event["failure"])
            elif event["type"] == "halt":
                return bool(event["well"])
            elif event["type"] == "stop":
                ranks.request_stop()
            elif event["type"] == "examine":
                leader.send({**_heartbeats(ranks.examine()), "type": "examined"})
            if signals.hurried:
                raise failures.stopped(self._launcher.folder, failures.AT_ONCE).exception()
            if not asked_to_stop and (signals.requested or ranks.signalled):
                asked_to_stop = True
                ranks.request_stop()
                leader.send({"type": "stop"})
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                leader.send({**_heartbeats(ranks.heartbeats()), "overdue": ranks.overdue()})


def _heartbeats(heartbeats: list[Heartbeat]) -> Event:
    return {"type": "heartbeats", "heartbeats": [dataclasses.asdict(one) for one in heartbeats]}
