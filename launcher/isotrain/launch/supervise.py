"""Host 0 watches every rank of an attempt until all have ended or one has failed."""

import contextlib
import math
import time
from pathlib import Path

from isotrain.launch import failures, hangs
from isotrain.launch.failures import Failure
from isotrain.launch.hangs import Heartbeat
from isotrain.launch.host import Launcher
from isotrain.launch.network import Event
from isotrain.launch.ranks import LocalRanks
from isotrain.launch.rendezvous import Rendezvous
from isotrain.runtime.job import Job

_CAUSE_SECONDS = 5.0  # After a broken connection, wait this long for the failure that caused it.
_ANSWER_SECONDS = 10.0  # A living host answers within this time.
_FIRST_STEP_SECONDS = 20.0  # A stop waits this long for a first step, which may be compiling.


class Supervisor:
    """Host 0's own ranks send the same events, and get the same commands, as any other host's."""

    def __init__(self, launcher: Launcher, rendezvous: Rendezvous, ranks: LocalRanks) -> None:
        self._launcher = launcher
        self._folder = launcher.folder
        self._rendezvous = rendezvous
        self._ranks = ranks
        self._outcomes: list[str] = []
        self._failures: list[Failure] = []
        self._failed_at = math.inf
        self._heartbeats: dict[int, list[Heartbeat]] = {}  # The keys are node ranks.
        self._answers: dict[int, list[Heartbeat]] = {}
        self._overdue = False
        self._stop_at: float | None = None
        self._step: int | None = None
        self._regrouping = ""  # Why the ranks save and stop, for an attempt on other hosts.

    def watch(self, job: Job) -> None:
        """Return if the training finished, and raise a `Failure` if not."""
        self._launcher.display.begin(job.done_steps, job.agreement.steps)
        try:
            self._watch(job)
        except Failure as failure:
            failure.final |= self._stop_at is not None
            raise
        finally:
            self._launcher.display.end()
        if "stopped" in self._outcomes and self._regrouping and self._stop_at is None:
            raise Failure(self._regrouping, cause=failures.HOSTS)
        if "stopped" in self._outcomes:
            after = f"after step {self._step}, with its state saved" if self._step else "on request"
            raise failures.stopped(self._folder, after)

    def _watch(self, job: Job) -> None:
        world_size = job.config.cluster.world_size
        try:
            while len(self._outcomes) < world_size:
                self._ranks.report(self._launcher.signals.requested)
                self._handle_event()
                self._check_failures()
                self._check_stop()
                if not self._regrouping and (host := self._rendezvous.returned(job)):
                    self._regroup(f"{host} is back. The run has saved, and goes on with it.")
                if self._overdue and not self._failures:
                    self._diagnose_hang()
        finally:
            # The hosts send the last lines of their logs before they answer.
            self._ask({"type": "halt", "well": len(self._outcomes) == world_size})

    def _handle_event(self) -> None:
        host, event = self._rendezvous.take()
        display = self._launcher.display
        match event["type"]:
            case "log":
                _append(self._folder / failures.log_of(int(event["rank"])), event["text"])
            case "note":
                display.note(event["text"])
            case "progress":
                self._step = event["metrics"]["step"]
                display.step(event["metrics"])
            case "ended":
                self._outcomes.append(event["outcome"])
            case "failed":
                self._failures.append(Failure(**event["failure"]))
            case "lost":
                self._failures.append(self._loss_of(host, event["reason"]))
            case "heartbeats":
                self._heartbeats[host] = [Heartbeat(*fields) for fields in event["heartbeats"]]
                self._overdue |= event["overdue"]
            case "answer":
                self._answers[host] = [Heartbeat(*fields) for fields in event["heartbeats"]]
            case "stop" if self._stop_at is None and self._rendezvous.lets_leave(host):
                title = self._rendezvous.title(host)
                self._regroup(
                    f"{title} was told to stop. The run has saved, and goes on without it."
                )
            case "stop" if self._stop_at is None:
                self._stop_at = time.monotonic()
                self._send_to_all({"type": "stop"})
                display.note("Stopping: finishing the step and saving. Ctrl-C quits at once.")

    def _regroup(self, why: str) -> None:
        self._regrouping = why
        self._send_to_all({"type": "stop"})

    def _send_to_all(self, command: Event) -> None:
        self._rendezvous.broadcast(command)
        self._ranks.handle(command)

    def _ask(self, command: Event) -> list[int]:
        """Send a command and wait for each host's answer. Returns the hosts that gave none."""
        self._answers.clear()
        self._send_to_all(command)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while silent_hosts := {0, *self._rendezvous.peers} - self._answers.keys():
            if time.monotonic() > deadline and self._rendezvous.inbox.empty():
                break
            self._handle_event()
        return sorted(silent_hosts)

    def _check_failures(self) -> None:
        if not self._failures:
            return
        if cause := next((failure for failure in self._failures if not failure.echo), None):
            raise cause
        self._failed_at = min(self._failed_at, time.monotonic())
        if time.monotonic() - self._failed_at > _CAUSE_SECONDS:
            raise self._failures[0]

    def _check_stop(self) -> None:
        if self._launcher.signals.hurried:
            raise failures.stopped(self._folder, failures.AT_ONCE)
        if self._stop_at is None:
            return
        patience = _FIRST_STEP_SECONDS if self._ranks.training else 0
        no_work = self._step is None and not self._outcomes and self._rendezvous.inbox.empty()
        if no_work and time.monotonic() - self._stop_at >= patience:
            raise failures.stopped(self._folder, "before a new step was done")

    def _diagnose_hang(self) -> None:
        timeout = self._launcher.config.cluster.timeout
        silent_hosts = self._ask({"type": "examine"})
        if self._failures:
            return
        if silent_hosts:
            reason = f"does not answer, after cluster.timeout={timeout:g} seconds with no progress"
            self._rendezvous.peers.pop(silent_hosts[0])
            raise self._loss_of(silent_hosts[0], reason)
        heartbeats = [beat for host in sorted(self._answers) for beat in self._answers[host]]
        if heartbeats:
            raise hangs.hang(heartbeats, timeout, self._folder)

    def _loss_of(self, host: int, reason: str) -> Failure:
        lines = [f"{self._rendezvous.title(host)} {reason}: it died, or the network failed."]
        lines += [
            f"{heartbeat.title} last stood at: {heartbeat.phase}. "
            f"Its log: {self._folder / failures.log_of(heartbeat.rank)}"
            for heartbeat in self._heartbeats.get(host, [])[:8]
        ]
        return self._rendezvous.loss(host, Failure("\n".join(lines)))


def _append(log: Path, text: str) -> None:
    # On a full disk the save reports the error. A failed write to a log must not pre-empt that.
    with contextlib.suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)
