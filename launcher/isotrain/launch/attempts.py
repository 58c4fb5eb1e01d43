"""Run one host's attempts at a run, until one succeeds or no restart is left."""

from collections.abc import Callable

from isotrain.launch import workers
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.follower import follow
from isotrain.launch.host import Launcher, LaunchResult
from isotrain.launch.leader import lead
from isotrain.launch.progress import Display
from isotrain.runs import folder as run_folder


class Restarts:
    """Decides, as `cluster.restarts` allows, whether a failed attempt gets another."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._last: Failure | None = None

    def allow(self, failure: Failure) -> bool:
        # An error that comes twice from the same place would come a third time.
        repeated = failure.raised and failure == self._last
        self._last = failure
        return self._used < self._limit and not failure.final and not repeated

    def run(self, attempt: Callable[[], LaunchResult], display: Display) -> LaunchResult:
        """Repeat the attempt while it asks for a restart. Raises the last attempt's `Failed`."""
        while True:
            try:
                return attempt()
            except Failed as failed:
                if not failed.again:
                    raise
                self._used += 1
                display.note(failed.failure.message)
                display.note(f"Restart {self._used} of {self._limit}.")


def run_host(launcher: Launcher, restarts: Restarts) -> LaunchResult:
    """Be this host of the run. Raises `Failed`, or a UserError if the folder cannot be used."""
    if launcher.node.rank:
        with run_folder.scratch(launcher.folder):
            workers.warm_up()
            return restarts.run(lambda: follow(launcher, restarts.allow), launcher.display)
    with run_folder.claim(launcher.folder) as lock:
        workers.warm_up()
        return restarts.run(lambda: lead(launcher, lock, restarts.allow), launcher.display)
