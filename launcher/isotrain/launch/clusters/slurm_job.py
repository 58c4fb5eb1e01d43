"""`cluster=slurm`: write a batch script with submitit, submit it, and follow the job."""

import contextlib
import getpass
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from isotrain.config.convert import run_name
from isotrain.config.schema import Config
from isotrain.launch import failures
from isotrain.launch.clusters.setup_lines import setup_lines
from isotrain.launch.clusters.slurm import FILES, SlurmConfig, result_file_of
from isotrain.launch.clusters.slurm_needs import with_needs
from isotrain.launch.host import TOKEN, Launcher, LaunchResult
from isotrain.launch.network import TICK
from isotrain.launch.progress import Display
from isotrain.launch.secrets import redact
from isotrain.launch.signals import StopSignals
from isotrain.runtime.runs import folder as run_folder
from isotrain.support.errors import RunFailed, RunStopped, UserError
from isotrain.support.machine import environment_variable

_LONGEST_POLL = 30.0  # Polls slow down to one in this many seconds, to spare Slurm's controller.


class _Executor(submitit.SlurmExecutor):
    """Runs a command in place of a pickled function, so that the script stands on its own."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # A script can be printed where there is no Slurm.

    def script(self, command: str) -> str:
        return self._make_submission_file_text(command, "")

    def submit_script(self, command: str) -> str:
        return self._submit_command(command).job_id


def run_on_slurm(cluster: SlurmConfig, launcher: Launcher) -> LaunchResult:
    config, folder, display = launcher.config, launcher.folder, launcher.display
    files = folder.absolute() / FILES
    if re.search(r"[\x00-\x1f\x7f%\\'\"]", str(files)):
        raise UserError(
            f"Slurm cannot log to {str(files)!r}, which holds a quote, a backslash, a % or a "
            "control character. Choose a run.dir whose whole path has none."
        )
    if not (cluster.print_script or shutil.which("sbatch")):
        raise UserError(
            "cluster=slurm needs `sbatch`, which is not on PATH. Run this on a login node, "
            "or add cluster.print_script=true to see the script."
        )
    cluster = with_needs(config, cluster, display)
    executor = _executor(config, cluster, files)
    request = launcher.host_request() | {"requeues": cluster.requeues, "notice": cluster.notice}
    command = shlex.join(
        [sys.executable, "-uP", "-m", "isotrain.cli.slurm_task", json.dumps(request)]
    )
    if cluster.print_script:
        run_folder.check(folder)
        display.note(f"Before you submit this script: mkdir -p {shlex.quote(str(files))}")
        return LaunchResult({}, executor.script(command))
    with run_folder.claim(folder), run_folder.scratch(files):
        _refuse_a_second_job(folder, files)
        # The token goes in the job's environment, because other users may see the batch script.
        with environment_variable(TOKEN, launcher.token_for_hosts):
            job = _submit(executor, command, files)
    message = f"Submitted Slurm job {job}. Its output goes to {files / f'{job}_0_log.err'}"
    if not cluster.wait:
        return LaunchResult({}, message)
    display.note(message)
    return _follow(job, folder, launcher.signals, display)


def _executor(config: Config, cluster: SlurmConfig, files: Path) -> _Executor:
    cpus = cluster.cpus or 4 * cluster.devices
    gpus = cluster.devices if cluster.gpus is None else cluster.gpus
    sbatch_options: dict[str, Any] = {"requeue": True}
    if gpus:
        sbatch_options["gpus-per-node"] = gpus
    sbatch_options |= {name.replace("_", "-"): value for name, value in cluster.sbatch.items()}
    executor = _Executor(files)
    executor.update_parameters(
        job_name=re.sub(r"[^\w.+-]+", "-", run_name(config))[:80],
        partition=cluster.partition,
        account=cluster.account,
        time=cluster.minutes,
        nodes=cluster.hosts,
        ntasks_per_node=1,  # The task is the launcher, which starts its host's ranks.
        cpus_per_task=cpus,
        signal_delay_s=cluster.notice,
        wckey=None,
        setup=setup_lines(cluster.setup),
        additional_parameters=sbatch_options,
        # Some versions of srun do not inherit the number of CPUs. srun must kill no task when
        # another exits, because the launchers stop each other themselves.
        srun_args=[f"--cpus-per-task={cpus}", "--kill-on-bad-exit=0", "--wait=0"],
    )
    return executor


def _submit(executor: _Executor, command: str, files: Path) -> str:
    try:
        return executor.submit_script(command)
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(
            f"Slurm refused the job:\n{redact(str(error)).strip()}\n"
            "See cluster.partition, .account, .gpus (0 for CPUs), .cpus, .minutes and .sbatch."
        ) from None
    finally:
        for leftover in files.glob(".submission_file_*"):
            leftover.unlink()


def _refuse_a_second_job(folder: Path, files: Path) -> None:
    """Ask the queue, because a job that waits there does not hold the folder's lock yet."""
    earlier = {path.name.partition("_")[0] for path in files.glob("*_submission.sh")}
    if not earlier:
        return
    for job, state in (_queue() or {}).items():
        if job in earlier:
            raise UserError(
                f"Slurm job {job} for {folder} is still {state}. Wait for it, end it with "
                f"`scancel {job}`, or give this launch its own run.dir."
            )


def _queue() -> dict[str, str] | None:
    """This user's unfinished jobs with their states, or None if Slurm does not answer."""
    command = ["squeue", "--noheader", "--all", f"--user={getpass.getuser()}", "--format=%i %T"]
    listing = subprocess.run(command, capture_output=True, text=True, process_group=0)
    if listing.returncode:
        return None
    return dict(line.partition(" ")[::2] for line in listing.stdout.splitlines())


def _follow(job: str, folder: Path, signals: StopSignals, display: Display) -> LaunchResult:
    log = _Tail(folder / FILES / f"{job}_0_log.err", display)
    result_file = result_file_of(folder, job)
    state: str | None = "PENDING"
    began = polled = time.monotonic()
    stop_sent = cancelled = False
    while state is not None:
        time.sleep(TICK)
        log.show()
        now = time.monotonic()
        soon = signals.requested or (state != "PENDING" and result_file.exists())
        interval = 1 if soon else min(1 + (now - began) / 10, _LONGEST_POLL)
        if now - polled > interval:
            polled, queue = now, _queue()
            state = state if queue is None else queue.get(job)
            if signals.requested and state and not cancelled:
                if signal.SIGHUP in signals.received:
                    raise RunStopped(f"The terminal closed. Slurm job {job} goes on.")
                # Before its first line, the task may not catch signals yet.
                cancelled = signals.hurried or state != "RUNNING" or not log.started
                if cancelled or not stop_sent:
                    stop_sent = True
                    how = [] if cancelled else ["--signal=USR1"]
                    subprocess.run(["scancel", *how, job], capture_output=True, process_group=0)
    deadline = time.monotonic() + (0 if cancelled else 10)  # A shared disk may show the file late.
    while not result_file.exists() and time.monotonic() < deadline:
        time.sleep(TICK)
    log.show()
    if result_file.exists():
        return LaunchResult.of(json.loads(result_file.read_text()))
    if signals.requested:
        raise failures.stopped(folder, f"by cancelling Slurm job {job}")
    raise RunFailed(
        f"Slurm job {job} ended with no result: it was cancelled or killed, or its hosts "
        f"cannot write to {folder}. See `sacct -j {job}` and {log.path}. "
        "The same command resumes from the last checkpoint."
    )


class _Tail:
    """Shows the lines that a file gains."""

    def __init__(self, path: Path, display: Display) -> None:
        self.path = path
        self._display = display
        self._offset = 0

    @property
    def started(self) -> bool:
        return self._offset > 0

    def show(self) -> None:
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(self._offset)
            text, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(text + newline)
            if newline:
                self._display.note(text.decode(errors="replace"))
