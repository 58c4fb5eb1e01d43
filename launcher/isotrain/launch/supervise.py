"""Host 0 watches every rank of an attempt until all have ended or one has failed."""

import contextlib
import time
from pathlib import Path

from isotrain.job import Job
from isotrain.launch import failures, hangs
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.hangs import Heartbeat
from isotrain.launch.progress import Display
from isotrain.launch.ranks import Event, LocalRanks
from isotrain.launch.rendezvous import Rendezvous
from isotrain.launch.signals import StopSignals

TICK = 0.2
_CAUSE_SECONDS = 5.0  # A broken connection waits this long for news of what broke it.
_ANSWER_SECONDS = 10.0  # A living host answers within this time.
_FIRST_STEP_SECONDS = 20.0  # A stop waits this long for a first step, which may be compiling.


class Supervisor:
    def __init__(
        self,
        job: Job,
        rendezvous: Rendezvous,
        ranks: LocalRanks,
        signals: StopSignals,
        display: Display,
    ) -> None:
        self._job = job
        self._rendezvous = rendezvous
        self._ranks = ranks
        self._signals = signals
        self._display = display
        self._outcomes: dict[int, str] = {}
        self._failures: list[Failure] = []
        self._failed_at = 0.0
        self._heartbeats: dict[int, list[Heartbeat]] = {}  # The keys are node ranks.
        self._answered: set[int] = set()
        self._examined: set[int] = set()
        self._overdue = False
        self._stop_at: float | None = None
        self._step: int | None = None
        self.stop_requested = False

    def watch(self) -> None:
        """Return if the training finished, and raise `Failed` if not. No rank outlives it."""
        well = False
        try:
            while len(self._outcomes) < self._job.config.cluster.world_size:
                self._take(TICK)
                self._check_failures()
                self._check_stop()
                if not self._failures and (self._overdue or self._ranks.overdue()):
                    self._name_the_hang()
            well = True
        finally:
            self._rendezvous.broadcast({"type": "halt", "well": well})
            if well:
                self._ranks.dismiss()
            self._ranks.close()
            self._await_answers()  # The hosts send the last lines of their logs before they answer.
            while not self._rendezvous.inbox.empty():
                self._take(0)
        if "stopped" in self._outcomes.values():
            after = f"after step {self._step}, with its state saved" if self._step else "on request"
            raise Failed(failures.stopped(self._job.dir, after))

    def _take(self, seconds: float) -> None:
        event = self._rendezvous.next_event(seconds)
        if event is None:
            return
        node_rank = event["peer"].node_rank if "peer" in event else 0
        match event["type"]:
            case "log":
                _append(self._job.dir / failures.log_of(int(event["rank"])), event["text"])
            case "note":
                self._display.note(event["text"])
            case "progress":
                self._step = event["metrics"]["step"]
                self._display.step(event["metrics"])
            case "ended" if "outcome" in event:
                self._outcomes[event["rank"]] = event["outcome"]
            case "ended":
                self._fail(Failure(**event["failure"]))
            case "failed":
                self._fail(self._rendezvous.failure_of(event))
            case "lost":
                self._fail(self._loss_of(node_rank, event))
            case "heartbeats" | "examined" if node_rank not in self._examined:
                self._heartbeats[node_rank] = [
                    Heartbeat(**fields) for fields in event["heartbeats"]
                ]
                self._overdue = self._overdue or event.get("overdue", False)
                if event["type"] == "examined":
                    self._examined.add(node_rank)
                    self._answered.add(node_rank)
            case "stop":
                self.stop_requested = True
            case "answered":
                self._answered.add(node_rank)

    def _fail(self, failure: Failure) -> None:
        self._failed_at = self._failed_at or time.monotonic()
        self._failures.append(failure)

    def _check_failures(self) -> None:
        if not self._failures:
            return
        if cause := next((failure for failure in self._failures if not failure.echo), None):
            raise Failed(cause)
        if time.monotonic() - self._failed_at > _CAUSE_SECONDS:
            raise Failed(self._failures[0])

    def _check_stop(self) -> None:
        self.stop_requested = (
            self.stop_requested or self._signals.requested or self._ranks.signalled
        )
        if not self.stop_requested:
            return
        folder = self._job.dir
        if self._signals.hurried:
            raise Failed(failures.stopped(folder, failures.AT_ONCE))
        if self._stop_at is None:
            self._stop_at = time.monotonic()
            self._ranks.request_stop()
            self._rendezvous.broadcast({"type": "stop"})
            self._display.note("Stopping: finishing the step and saving. Ctrl-C quits at once.")
        patience = _FIRST_STEP_SECONDS if self._ranks.training else 0
        no_work = self._step is None and not self._outcomes and self._rendezvous.inbox.empty()
        if no_work and time.monotonic() - self._stop_at >= patience:
            raise Failed(failures.stopped(folder, "before a new step was done"))

    def _name_the_hang(self) -> None:
        self._rendezvous.broadcast({"type": "examine"})
        self._heartbeats[0] = self._ranks.examine()
        mute = self._await_answers()
        if self._failures:
            return
        if mute:
            timeout = self._job.config.cluster.timeout
            reason = f"does not answer, after cluster.timeout={timeout:g} seconds with no progress"
            self._rendezvous.peers.pop(mute[0])
            raise Failed(self._loss_of(mute[0], {"reason": reason}))
        if heartbeats := [
            one for node_rank in sorted(self._heartbeats) for one in self._heartbeats[node_rank]
        ]:
            timeout = self._job.config.cluster.timeout
            raise Failed(hangs.hang(heartbeats, timeout, str(self._job.dir)))

    def _await_answers(self) -> list[int]:
        """Take events until each host has answered, and return those that have not."""
        self._answered.clear()
        deadline = time.monotonic() + _ANSWER_SECONDS
        while (
            mute := self._rendezvous.peers.keys() - self._answered
        ) and time.monotonic() < deadline:
            self._take(TICK)
        return sorted(mute)

    def _loss_of(self, node_rank: int, event: Event) -> Failure:
        host = self._rendezvous.title(node_rank)
        lines = [f"{host} {event['reason']}: it died, or the network failed."]
        lines += [
            f"{heartbeat.title} last stood at: {heartbeat.phase}. "
            f"Its log: {self._job.dir / failures.log_of(heartbeat.rank)}"
            for heartbeat in self._heartbeats.get(node_rank, [])[:8]
        ]
        return Failure("\n".join(lines))


def _append(log: Path, text: str) -> None:
    # On a full disk the save reports the error. A lost line of log must not come before it.
    with contextlib.suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)
