"""A streamed corpus on a rank."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from isotrain.data.prepare import open_stream
from isotrain.data.rows import PreparedData
from isotrain.data.shard_log import ShardLog
from isotrain.data.stream import StreamedRows
from isotrain.runtime.feeds import Interrupted
from isotrain.runtime.run import Run
from isotrain.support.errors import IsotrainError, Outage


def streamed_rows(run: Run, data: PreparedData, manifest: dict[str, Any]) -> StreamedRows:
    """Only a host's first rank has helpers. The others find the pieces in the cache."""
    shapes = [shape for some in run.hook.data_shapes(config=run.config) for shape in some]
    options = {"stored": manifest.get("stream"), "helped": run.rank % run.grid.devices == 0}
    if run.rank == 0:
        options |= {
            "note": run.note,
            "log": ShardLog(data.stream.sources, manifest.get("shards", {})),
        }
    return open_stream(run.config, data, run.description, shapes, **options)


def position(run: Run) -> int:
    return run.step * run.config.train.global_batch


def await_rows(
    run: Run, save: Callable[[], None], stop_requested: Callable[[], bool]
) -> IsotrainError | None:
    """Waits out an outage. Returns why the next step's rows cannot be had, if they cannot.

    Every rank must call this. It raises Interrupted if a stop is requested while it waits.
    """
    if not isinstance(failure := _read_failure(run), Outage):
        return failure
    minutes = run.config.data.outage_minutes
    if run.rank == 0:
        run.note(f"{failure}\nThe run saves, and keeps trying for {minutes:g} minutes.")
    save()
    deadline = time.monotonic() + 60 * minutes
    while isinstance(failure, Outage):
        stopped, too_late = run.grid.any(stop_requested(), time.monotonic() >= deadline)
        if stopped:
            raise Interrupted
        if too_late:
            break
        failure = _read_failure(run)  # Each try has pauses of its own.
    return failure


def _read_failure(run: Run) -> IsotrainError | None:
    """Why some rank cannot have the next step's rows."""
    run.phase(f"step {run.step + 1}, waiting for data")
    failure = None
    try:
        run.stream.lengths(position(run) + np.arange(run.config.train.global_batch))
    except IsotrainError as error:
        failure = error
    if not run.grid.any(failure is not None)[0]:
        return None
    return next(filter(None, run.grid.gather_objects(failure)))
