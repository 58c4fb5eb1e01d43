"""When a run saves, and what it records about itself."""

import time
from typing import Any

from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.job import Job
from isotrain.runtime.run import Run
from isotrain.runtime.runs.metrics_log import plain
from isotrain.support.machine import free_memory
from isotrain.support.quantities import format_size
from isotrain.training.checkpoint.catalog import checkpoint_name
from isotrain.training.checkpoint.snapshot import Snapshot, take_snapshot
from isotrain.training.checkpoint.writer import CheckpointWriter

_USABLE = 0.9  # of the free memory


class Checkpointer:
    def __init__(self, run: Run, job: Job, feed: Feed, writer: CheckpointWriter) -> None:
        self._run, self._job, self._feed, self.writer = run, job, feed, writer
        self._saved, self._saved_at = job.agreement.checkpoint, time.monotonic()
        self.stalls: list[float] = []  # seconds for which each save held up training
        run.engine.state.optimizer.register_step_pre_hook(self._before_update)

    @property
    def due(self) -> bool:
        """Whether this rank would save now. Clocks differ, so the ranks must still agree."""
        options, step = self._run.config.checkpoint, self._run.step
        if self._feed.order.is_due(step, options.every, options.per_epoch):
            return True
        return bool(options.minutes and time.monotonic() - self._saved_at > 60 * options.minutes)

    def save(
        self,
        *,
        last: bool,
        finished: bool = False,
        scheduled: bool = False,
        unevaluated: dict[str, Any] | None = None,
    ) -> None:
        """Start saving the current step.

        `last` says that no step follows. `unevaluated` holds the step's metrics if a stop cut its
        evaluation short.
        """
        run = self._run
        name = checkpoint_name(run.step, evaluated=unevaluated is None)
        if name == self._saved or run.step == 0:
            return
        run.phase(f"step {run.step}, saving")
        fields = {
            "step": run.step,
            "planned_steps": run.steps,
            "ended_early": finished and run.step < run.steps,
            "scheduled": scheduled,
            "chosen_step": run.chosen_step,
            "unevaluated_metrics": plain(unevaluated),
            "identity": self._job.identity,
            **self._feed.state_dict(),
            **run.engine.update.state_dict(),
        }
        started = time.perf_counter()
        self.writer.wait()
        snapshot = take_snapshot(run, run.engine.state)
        self.writer.save(name, snapshot, fields, copy=not last and self._has_room(snapshot))
        if not last:
            self.stalls.append(time.perf_counter() - started)
        self._saved, self._saved_at = name, time.monotonic()

    def _has_room(self, snapshot: Snapshot) -> bool:
        """Whether the host can hold its ranks' copies. If not, the next update awaits the disk."""
        copied = sum(snapshot.tensors[key].nbytes for key in snapshot.changing)
        needed, free = copied * self._run.config.cluster.devices, free_memory()
        if needed > _USABLE * free and not self.stalls:
            self._run.note_once(
                f"A copy of the state would take {format_size(needed)} of this host's memory, and "
                f"{format_size(free)} is free. So training waits while each checkpoint is written."
            )
        return needed <= _USABLE * free

    def _before_update(self, *_: Any) -> None:
        """Wait for the state's copy, which overlaps the passes but must precede the update."""
        started = time.perf_counter()
        self.writer.wait_for_copy()
        if self.stalls:
            self.stalls[-1] += time.perf_counter() - started
