"""In an attempt, host 0 checks the run, gathers the other hosts, trains and exports."""

import contextlib
import re

from isotrain.config.convert import saved_text
from isotrain.launch import failures, handshake, network, workers
from isotrain.launch.elastic import ElasticRendezvous
from isotrain.launch.failures import Failure
from isotrain.launch.host import Finish, Launcher, LaunchResult, Prepare
from isotrain.launch.link import RunRank, Start
from isotrain.launch.ranks import LocalRanks
from isotrain.launch.rendezvous import Rendezvous
from isotrain.launch.supervise import Supervisor
from isotrain.runtime.job import Job
from isotrain.runtime.runs import folder as run_folder
from isotrain.runtime.runs import memory_limit
from isotrain.training.checkpoint.branching import take_over

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Leader:
    """The `Host` that holds the run's folder and decides for all."""

    def __init__(self, launcher: Launcher, lock: int) -> None:
        self._launcher = launcher
        is_elastic = launcher.config.cluster.min_hosts and launcher.node.count > 1
        self._rendezvous = (ElasticRendezvous if is_elastic else Rendezvous)(launcher)
        self._lock = workers.Descriptor(lock)
        self._report = f"The model is in {launcher.folder / 'model'}"
        self._has_begun = False  # A refusal before that leaves the folder as it was.

    def run(self) -> LaunchResult:
        self._launcher.attempt(self)
        summary = run_folder.read_summary(self._launcher.folder)
        self._rendezvous.broadcast({"type": "finished", "summary": summary})
        return LaunchResult(summary, self._report)

    def check(self, prepare: Prepare) -> Job | None:
        launcher = self._launcher
        with launcher.signals.interruptible():
            self._rendezvous.open()
            job = launcher.prepare(prepare, self._rendezvous.config_for_members())
            self._rendezvous.gather(job)
        for note in job.notes:
            launcher.display.note(note)
        if job.done_steps < job.agreement.steps or not run_folder.is_complete(launcher.folder):
            return job
        finished = f"This run is finished, after {job.done_steps} steps."
        if job.agreement.checkpoint:
            finished += f" A larger train.steps with run.dir={launcher.folder} extends it."
        self._report = f"{finished}\n{self._report}"
        return None

    def launch_ranks(self, run_rank: RunRank, job: Job) -> None:
        node, rendezvous = self._launcher.node, self._rendezvous
        run_folder.begin(self._launcher.folder, saved_text(job.config), job.agreement.steps)
        self._has_begun = True
        if job.inherited:
            take_over(self._launcher.folder, job.inherited)
        address, neighbours = rendezvous.own_address(), rendezvous.neighbours()
        # Rank 0 inherits this socket for the TCPStore, so no other run can take the port meanwhile.
        with network.listen(node.host, 0) as listener:
            bound, port = listener.getsockname()[:2]
            rendezvous.broadcast(
                {
                    "type": "start",
                    "terms": handshake.terms(job),
                    "store_port": port,
                    "address": address,
                    "members": rendezvous.members,
                    "neighbours": neighbours,
                    "logs": str(job.dir),
                }
            )
            store = ("127.0.0.1" if bound in ("::", "0.0.0.0") else bound, port)
            inherited = workers.Descriptor(listener.fileno())
            start = Start(run_rank, job, store, address, str(job.dir), inherited, self._lock)
            rank_infos = node.rank_infos(job.config, neighbours[0])
            ranks = LocalRanks(start, rank_infos, rendezvous.inbox.put)
        try:
            with contextlib.closing(ranks):
                Supervisor(self._launcher, rendezvous, ranks).watch(job)
        except Failure as failure:
            if failure.cause == failures.MEMORY and memory_limit.lower(self._launcher.folder):
                raise failures.with_less_memory(failure) from None
            raise

    def export(self, finish: Finish, job: Job) -> None:
        with self._launcher.signals.interruptible():
            sample = workers.call(finish, job, stdout=2)
        run_folder.complete(self._launcher.folder)
        if sample:  # A barely trained model may write control characters that a terminal obeys.
            self._report = f"{_CONTROL.sub(chr(0xFFFD), sample)}\n\n{self._report}"

    def close(self, failure: Failure | None) -> None:
        if failure and self._has_begun:
            state = "stopped" if failure.error == "RunStopped" else "failed"
            run_folder.record_end(self._launcher.folder, state, failure.message)
        self._rendezvous.close(failure)
