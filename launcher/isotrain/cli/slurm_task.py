"""`cluster=slurm` runs this on each node. Its one argument is the request, as JSON."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from isotrain.cli.host import run_request
from isotrain.launch.clusters.slurm import result_file_of
from isotrain.launch.failures import OUTAGE, Failure
from isotrain.launch.nodes import Node, slurm_node
from isotrain.launch.progress import Display
from isotrain.launch.signals import StopSignals
from isotrain.runtime.runs.folder import saved_work
from isotrain.support.files import replacing

_LAST_SECONDS = 20  # A job that is still saving is requeued this long before its time limit.


def main() -> int:
    request = json.loads(sys.argv[1])
    job = os.environ["SLURM_JOB_ID"]
    node = slurm_node(os.environ) or Node()
    folder = Path(request["workdir"], request["config"]["run"]["dir"])
    file, at_start = result_file_of(folder, job), saved_work(folder)
    requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    display = Display()

    def requeue(at_the_limit: bool) -> bool:
        if requeued >= request["requeues"]:
            display.note(f"Not requeued: cluster.requeues={request['requeues']} is used up.")
        elif at_the_limit and saved_work(folder) == at_start:
            display.note(
                "Not requeued: the job has saved nothing within its time limit, and nor would the "
                "next. Raise cluster.minutes, or cluster.notice if a save was cut short."
            )
        else:
            return _requeue(job, display)
        return False

    with StopSignals() as signals:
        display.note(f"Slurm job {job} runs on {os.environ.get('SLURM_JOB_NODELIST')}.")
        if node.rank == 0:
            file.unlink(missing_ok=True)  # The job may have written it before a requeue.
            arguments = (job, signals, request.get("notice", 120), display, requeue)
            threading.Thread(target=_requeue_in_time, args=arguments, daemon=True).start()
        restarts = request["config"]["cluster"]["restarts"]
        outcome = run_request(request, node, signals, display, restarts=restarts)
        failure = Failure(**outcome["failure"]) if "failure" in outcome else None
        print(failure.message if failure else outcome["result"]["report"], flush=True)
        if node.rank == 0:
            if failure:
                evicted = failure.error == "RunStopped" and _was_evicted(job, signals.received)
                can_resume = evicted or failure.cause == OUTAGE
                if can_resume and requeue(signal.SIGUSR2 in signals.received):
                    return 0
            with replacing(file) as path:
                path.write_text(json.dumps(outcome))
    return failure.exception().exit_status if failure else 0


def _requeue_in_time(
    job: str, signals: StopSignals, notice: int, display: Display, requeue: Callable[[bool], bool]
) -> None:
    """Slurm does not requeue a job that reaches its limit, so do not wait for a slow save."""
    while signal.SIGUSR2 not in signals.received:
        time.sleep(0.2)
    time.sleep(max(notice - _LAST_SECONDS, notice / 2))
    if _was_evicted(job, signals.received):
        display.note("The time limit is near, so only the last whole checkpoint can be kept.")
        requeue(True)


def _was_evicted(job: str, received: list[int]) -> bool:
    """Slurm gives notice of the time limit with SIGUSR2, and of pre-emption with SIGTERM.

    `scancel` sends SIGTERM too, but only once the job has ceased to count as running.
    """
    if not {signal.SIGTERM, signal.SIGUSR2} & set(received):
        return False
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%T"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() == "RUNNING"


def _requeue(job: str, display: Display) -> bool:
    display.note(f"Requeueing Slurm job {job}.")
    done = subprocess.run(
        ["scontrol", "requeue", job],
        capture_output=True,
        text=True,
        # A successful requeue sends SIGTERM to the whole job, including this scontrol.
        preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    )
    if done.returncode:
        display.note(f"Slurm did not requeue it: {done.stderr.strip()}")
    return done.returncode == 0


if __name__ == "__main__":
    sys.exit(main())
