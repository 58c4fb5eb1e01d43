"""One attempt at a run, from seat 0: check, agree, train, export."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.config.convert import saved_text
from isotrain.config.schema import Config
from isotrain.errors import IsotrainError
from isotrain.job import Job
from isotrain.launch import failures, handshake, network, workers
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.progress import Display
from isotrain.launch.ranks import LocalRanks, Start
from isotrain.launch.seats import Seat
from isotrain.launch.signals import Interrupted, StopSignals
from isotrain.launch.supervise import Supervisor
from isotrain.launch.team import Team
from isotrain.runs import folder as run_folder

PREPARE = "isotrain.preflight.prepare:prepare"
FINISH = "isotrain.export.finish:finish"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def prepare_in_a_worker(config: Config, folder: Path) -> Job:
    job: Job = workers.call(PREPARE, config, folder, stdout=2)  # our stdout is for results
    return job


@dataclass(frozen=True)
class Launcher:
    """What stays the same over the attempts of one launch."""

    config: Config
    folder: Path
    seat: Seat
    signals: StopSignals
    display: Display
    listening: Callable[[int], None] | None = None  # told seat 0's port
    prepare: Callable[[Config, Path], Job] = prepare_in_a_worker


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    report: str  # for stdout


def lead(launcher: Launcher, lock: int, may_restart: Callable[[Failure], bool]) -> Result:
    """Raises `Failed`, after telling the other hosts why and whether they go again."""
    team = Team(launcher.config, launcher.seat, launcher.display, launcher.listening)
    verdict: dict[str, Any] | None = None
    try:
        try:
            result = _attempt(launcher, team, lock)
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
        team.disband(verdict)


def _attempt(launcher: Launcher, team: Team, lock: int) -> Result:
    folder, display = launcher.folder, launcher.display
    with launcher.signals.interruptible():
        team.open()
        try:
            job = launcher.prepare(launcher.config, folder)
            team.gather(job)
        except (IsotrainError, Failed):
            with contextlib.suppress(Interrupted):  # the error matters more than the signal
                team.await_latecomers()
            raise
    for note in job.notes:
        display.note(note)
    model = folder / "model"
    if job.done_steps >= job.agreement.steps and run_folder.is_complete(folder):
        more = f" A larger train.steps with run.dir={folder} extends it."
        report = (
            f"This run is finished, after {job.done_steps} steps."
            f"{more if job.agreement.checkpoint else ''}\nThe model is in {model}"
        )
        return Result(run_folder.read_summary(folder), report)

    run_folder.begin(folder, saved_text(job.config))
    _train(launcher, job, team, lock)
    with launcher.signals.interruptible():
        sample = workers.call(FINISH, job, stdout=2)
    run_folder.complete(folder)
    report = f"The model is in {model}"
    if sample:  # a young model also writes control characters, which a terminal would obey
        report = f"{_CONTROL.sub(chr(0xFFFD), sample)}\n\n{report}"
    return Result(run_folder.read_summary(folder), report)


def _train(launcher: Launcher, job: Job, team: Team, lock: int) -> None:
    seat = launcher.seat
    address = team.own_address()
    # Bound here and handed to rank 0, the port is never free for another run to take.
    with network.listen(seat.host, 0) as listener:
        bound, port = listener.getsockname()[:2]
        terms = handshake.terms(job) if team.peers else {}
        for index, peer in team.peers.items():
            peer.send(
                {
                    "type": "start",
                    "terms": terms,
                    "store_port": port,
                    "address": address,
                    "neighbours": team.neighbours(index),
                    "logs": str(job.dir),
                }
            )
        start = Start(
            job,
            seat.places(job.config, team.neighbours(0)),
            store_host="127.0.0.1" if bound in ("::", "0.0.0.0") else bound,
            store_port=port,
            environment=network.gloo_environment(address),
            logs=str(job.dir),
        )
        ranks = LocalRanks(start, team.inbox, listener, keep_open=[lock])
    supervisor = Supervisor(job, team, ranks, launcher.signals, launcher.display)
    with ranks:
        try:
            launcher.display.begin(job.done_steps, job.agreement.steps)
            supervisor.watch()
        except Failed as failed:
            final = failed.failure.final or supervisor.stop_requested
            raise Failed(dataclasses.replace(failed.failure, final=final)) from None
        finally:
            launcher.display.end()
