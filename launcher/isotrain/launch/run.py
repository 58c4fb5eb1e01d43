"""Launch a composed config, and see it through to its model."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from isotrain.config.convert import default_run_dir
from isotrain.config.schema import Config
from isotrain.launch import seats, workers
from isotrain.launch.failures import Failed, Failure
from isotrain.launch.follower import follow
from isotrain.launch.leader import Launcher, Result, lead
from isotrain.launch.progress import Display
from isotrain.launch.seats import Seat
from isotrain.launch.signals import StopSignals
from isotrain.runs import folder as run_folder


def launch(config: Config, *, quiet: bool = False) -> tuple[Path, dict[str, Any]]:
    """Train, resume or find finished. Returns the run's folder and its summary."""
    folder = Path(config.run.dir or default_run_dir(config)).expanduser()
    display = Display(quiet)
    with StopSignals() as signals:
        seat = seats.seat_of(config)
        if seat.outer:
            config = seats.sized(config)
        if seat.outer and seat.index:
            quiet, display = True, Display(quiet=True)  # they all share one terminal
        result = take_seat(config, folder, seat, signals, display)
    if not quiet:
        print(result.report, flush=True)
    return folder, result.summary


def take_seat(
    config: Config,
    folder: Path,
    seat: Seat,
    signals: StopSignals,
    display: Display,
    listening: Callable[[int], None] | None = None,
) -> Result:
    """Play this machine's part in a run, through all its restarts."""
    restarts = _Restarts(config.cluster.restarts)
    launcher = Launcher(config, folder, seat, signals, display, listening)
    with run_folder.scratch(folder) if seat.index else run_folder.claim(folder) as lock:
        workers.warm_up()
        while True:
            try:
                if lock is None:
                    return follow(launcher, restarts.allow)
                return lead(launcher, lock, restarts.allow)
            except Failed as failed:
                if not failed.again:
                    raise failed.failure.exception() from None
                restarts.used += 1
                display.note(failed.failure.message)
                display.note(f"Restart {restarts.used} of {restarts.limit}.")


@dataclasses.dataclass
class _Restarts:
    limit: int
    used: int = 0
    last: Failure | None = None

    def allow(self, failure: Failure) -> bool:
        """An error that comes twice from the same place will come a third time."""
        repeated = failure.raised and failure == self.last
        self.last = failure
        return self.used < self.limit and not repeated
