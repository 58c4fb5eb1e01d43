"""The feed of a streamed corpus, which waits out an outage of its store."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from isotrain.data.batches.order import RowOrder
from isotrain.data.prepare import open_stream
from isotrain.data.rows import PreparedData
from isotrain.data.shard_log import ShardLog
from isotrain.runtime.feeds.feed import Feed, RowsUnavailable
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run
from isotrain.support.errors import IsotrainError, Outage


class StreamFeed(Feed):
    def __init__(
        self, run: Run, data: PreparedData, steps: range, manifest: dict[str, Any]
    ) -> None:
        shapes = run.plugins.data_shapes(run.config)
        # Only a host's first rank starts helper processes. The other ranks read from the cache.
        options = {"stored": manifest.get("stream"), "helped": run.rank % run.grid.devices == 0}
        if run.rank == 0:
            log = ShardLog(data.stream.sources, manifest.get("shards", {}))
            options |= {"note": run.note, "log": log}
        self._stream = stream = open_stream(run.config, data, run.description, shapes, **options)
        super().__init__(run, "train", stream, RowOrder.for_training(data, run.config), steps)

    def batch(self, step: int, save: Callable[[], None] = lambda: None) -> GlobalBatch:
        failure = self._read_failure()
        if isinstance(failure, Outage):
            failure = self._wait_out(failure, save)
        if failure:
            raise RowsUnavailable(str(failure)) from failure
        return super().batch(step)

    def metrics(self, step: int) -> dict[str, Any]:
        return {}  # Each source has epochs of its own.

    def state_dict(self) -> dict[str, Any]:
        shards = self._stream.log.state() if self._stream.log else {}
        return {"stream": self._stream.state(self._position), "shards": shards}

    def summary(self) -> dict[str, Any]:
        return {"stream": self._stream.progress(self._position)}

    def close(self) -> None:
        self._stream.helpers.close()

    @property
    def _position(self) -> int:
        return self.order.position(self.run.step)

    def _wait_out(self, outage: Outage, save: Callable[[], None]) -> IsotrainError | None:
        """Returns why the rows still cannot be read, or None once they can."""
        run, minutes = self.run, self.run.config.data.outage_minutes
        run.note_once(f"{outage}\nThe run saves, and keeps trying for {minutes:g} minutes.")
        save()
        deadline = time.monotonic() + 60 * minutes
        failure: IsotrainError | None = outage
        while isinstance(failure, Outage):
            run.raise_if_signalled()
            if run.grid.any(time.monotonic() >= deadline)[0]:
                break
            failure = self._read_failure()  # It sleeps between its own retries.
        return failure

    def _read_failure(self) -> IsotrainError | None:
        """Why some rank cannot read the next step's rows."""
        run, failure = self.run, None
        run.phase(f"step {run.step + 1}, waiting for data")
        try:
            self._stream.lengths(self._position + np.arange(self.order.global_batch))
        except IsotrainError as error:
            failure = error
        if not run.grid.any(failure is not None)[0]:
            return None
        return next(filter(None, run.grid.gather_objects(failure)))
