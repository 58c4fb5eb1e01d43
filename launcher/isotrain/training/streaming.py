"""A streamed corpus on a rank."""

from typing import Any

import numpy as np

from isotrain.context.run import Run
from isotrain.data.prepare import open_stream
from isotrain.data.rows import PreparedData
from isotrain.data.stream import StreamedRows
from isotrain.errors import IsotrainError


def streamed_rows(run: Run, data: PreparedData, stored: Any) -> StreamedRows:
    """Only a host's first rank has helpers. The others find the pieces in the cache."""
    shapes = [shape for some in run.hook.data_shapes(config=run.config) for shape in some]
    options = {"stored": stored, "helped": run.rank % run.grid.devices == 0}
    options |= {"note": run.note} if run.rank == 0 else {}
    return open_stream(run.config, data, run.description, shapes, **options)


def position(run: Run) -> int:
    return run.step * run.config.train.global_batch


def read_failure(run: Run) -> str | None:
    """Why some rank cannot have the next step's rows. Every rank must call this."""
    run.phase(f"step {run.step + 1}, waiting for data")
    failure = None
    try:
        run.stream.lengths(position(run) + np.arange(run.config.train.global_batch))
    except IsotrainError as error:
        failure = str(error)
    if not run.grid.any(failure is not None)[0]:
        return None
    return next(filter(None, run.grid.gather_objects(failure)))
