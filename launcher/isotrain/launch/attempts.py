"""Make attempts at a run, until one succeeds or no restart is left."""

from collections.abc import Callable
from typing import Protocol

from isotrain.launch import failures, workers
from isotrain.launch.failures import Failure
from isotrain.launch.follower import Follower
from isotrain.launch.host import Launcher, LaunchResult
from isotrain.launch.leader import Leader
from isotrain.launch.signals import Interrupted
from isotrain.runtime.runs import folder as run_folder
from isotrain.support.errors import IsotrainError

_FREE = (failures.MEMORY, failures.HOSTS)


class Attempt(Protocol):
    def run(self) -> LaunchResult: ...

    def close(self, failure: Failure | None) -> None:
        """Tell the other hosts of the failure, if there was one, and disconnect from them."""


def run_host(launcher: Launcher, restarts: int | None) -> LaunchResult:
    """Run this host's part. Raises a `Failure`, or a UserError if the folder cannot be used."""
    if launcher.node.rank:
        with run_folder.scratch(launcher.folder):
            workers.warm_up()
            return with_restarts(launcher, restarts, lambda: Follower(launcher))
    with run_folder.claim(launcher.folder) as lock:
        workers.warm_up()
        return with_restarts(launcher, restarts, lambda: Leader(launcher, lock))


def with_restarts(
    launcher: Launcher, limit: int | None, begin: Callable[[], Attempt]
) -> LaunchResult:
    """Restart at most `limit` times. Raises the last attempt's `Failure`.

    A retry with less memory or other hosts does not count as a restart. If `limit` is None there is
    only one attempt, because whoever started this host does the retrying.
    """
    restarts, previous_message = 0, ""
    while True:
        attempt, failure = begin(), None
        try:
            return attempt.run()
        except (Interrupted, IsotrainError, Failure) as error:
            if isinstance(error, Interrupted):
                failure = failures.stopped(launcher.folder, "with nothing to save")
            else:
                failure = Failure.of(error)
            if failure.cause == failures.HOSTS and launcher.signals.requested:
                relayed = failure.relayed
                failure = failures.stopped(launcher.folder, "on request")
                failure.relayed = relayed
            # An error that comes twice from the same place would come a third time.
            hopeless = failure.final or (failure.raised and failure.message == previous_message)
            allowed = failure.cause in _FREE or restarts < (limit or 0)
            if not failure.relayed:
                failure.again = allowed and not hopeless and not launcher.signals.requested
        finally:
            attempt.close(failure)
        if not failure.again or limit is None:
            raise failure
        if failure.cause in _FREE:
            launcher.display.note(failure.message)
            continue
        restarts, previous_message = restarts + 1, failure.message
        launcher.display.note(f"{failure.message}\nRestart {restarts} of {limit}.")
