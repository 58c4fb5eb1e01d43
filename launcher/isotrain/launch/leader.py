"""In an attempt, host 0 checks the run, gathers the other hosts, trains and exports."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import Any

from isotrain.config.convert import saved_text
from isotrain.errors import IsotrainError
from isotrain.job import Job
from isotrain.launch import failures, handshake, network, workers
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.host import Finish, Launcher, LaunchResult, Prepare, RunRank
from isotrain.launch.ranks import LocalRanks, Start
from isotrain.launch.rendezvous import Rendezvous
from isotrain.launch.signals import Interrupted
from isotrain.launch.supervise import Supervisor
from isotrain.runs import folder as run_folder

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def lead(launcher: Launcher, lock: int, may_restart: Callable[[Failure], bool]) -> LaunchResult:
    """Make one attempt. Raises `Failed`, after telling the others why and whether to restart."""
    rendezvous = Rendezvous(launcher.config, launcher.node, launcher.display, launcher.listening)
    leader = Leader(launcher, rendezvous, lock)
    verdict: dict[str, Any] | None = None
    try:
        try:
            launcher.attempt(leader)
            result = LaunchResult(run_folder.read_summary(launcher.folder), leader.report)
        except Interrupted:
            failure = failures.stopped(launcher.folder, "with nothing to save")
        except IsotrainError as error:
            failure = Failure.of(error)
        except Failed as failed:
            failure = failed.failure
        else:
            verdict = {"summary": result.summary}
            return result
        again = not launcher.signals.requested and may_restart(failure)
        verdict = {"failure": dataclasses.asdict(failure), "again": again}
        raise Failed(failure, again)
    finally:
        rendezvous.close(verdict)


class Leader:
    """The `Host` that holds the run's folder and decides for all."""

    def __init__(self, launcher: Launcher, rendezvous: Rendezvous, lock: int) -> None:
        self._launcher = launcher
        self._rendezvous = rendezvous
        self._lock = lock
        self.report = f"The model is in {launcher.folder / 'model'}"

    def check(self, prepare: Prepare) -> Job | None:
        launcher, rendezvous = self._launcher, self._rendezvous
        with launcher.signals.interruptible():
            rendezvous.open()
            try:
                job = launcher.prepare(prepare, launcher.config)
                rendezvous.gather(job)
            except (IsotrainError, Failed):
                with contextlib.suppress(Interrupted):  # The error matters more than the signal.
                    rendezvous.await_latecomers()
                raise
        for note in job.notes:
            launcher.display.note(note)
        if job.done_steps < job.agreement.steps or not run_folder.is_complete(launcher.folder):
            return job
        finished = f"This run is finished, after {job.done_steps} steps."
        if job.agreement.checkpoint:
            finished += f" A larger train.steps with run.dir={launcher.folder} extends it."
        self.report = f"{finished}\n{self.report}"
        return None

    def launch_ranks(self, run_rank: RunRank, job: Job) -> None:
        run_folder.begin(self._launcher.folder, saved_text(job.config))
        _train(self._launcher, run_rank, job, self._rendezvous, self._lock)

    def export(self, finish: Finish, job: Job) -> None:
        with self._launcher.signals.interruptible():
            sample = workers.call(finish, job, stdout=2)
        run_folder.complete(self._launcher.folder)
        if sample:  # A young model also writes control characters, which a terminal would obey.
            self.report = f"{_CONTROL.sub(chr(0xFFFD), sample)}\n\n{self.report}"


def _train(
    launcher: Launcher, run_rank: RunRank, job: Job, rendezvous: Rendezvous, lock: int
) -> None:
    node = launcher.node
    address = rendezvous.own_address()
    # Bound here and handed to rank 0, the port is never free for another run to take.
    with network.listen(node.host, 0) as listener:
        bound, port = listener.getsockname()[:2]
        terms = handshake.terms(job) if rendezvous.peers else {}
        for node_rank, peer in rendezvous.peers.items():
            peer.send(
                {
                    "type": "start",
                    "terms": terms,
                    "store_port": port,
                    "address": address,
                    "neighbours": rendezvous.neighbours(node_rank),
                    "logs": str(job.dir),
                }
            )
        start = Start(
            run_rank,
            job,
            node.places(job.config, rendezvous.neighbours(0)),
            store_host="127.0.0.1" if bound in ("::", "0.0.0.0") else bound,
            store_port=port,
            environment=network.gloo_environment(address),
            logs=str(job.dir),
            store_listener=workers.Descriptor(listener.fileno()),
            lock=workers.Descriptor(lock),
        )
        ranks = LocalRanks(start, rendezvous.inbox)
    supervisor = Supervisor(job, rendezvous, ranks, launcher.signals, launcher.display)
    with ranks:
        try:
            launcher.display.begin(job.done_steps, job.agreement.steps)
            supervisor.watch()
        except Failed as failed:
            final = failed.failure.final or supervisor.stop_requested
            raise Failed(dataclasses.replace(failed.failure, final=final)) from None
        finally:
            launcher.display.end()
