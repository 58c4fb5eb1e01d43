"""When a run saves, and what it records about itself."""

import time
from typing import Any

from isotrain.distributed.deepspeed.state import EngineState
from isotrain.distributed.exact.conditions import conditions
from isotrain.runtime.feeds import training_order
from isotrain.runtime.job import Job
from isotrain.runtime.run import Run
from isotrain.runtime.runs.metrics_log import plain
from isotrain.support.machine import free_memory
from isotrain.support.quantities import size
from isotrain.training.checkpoint.catalog import checkpoint_name
from isotrain.training.checkpoint.snapshot import Snapshot, take_snapshot
from isotrain.training.checkpoint.writer import CheckpointWriter
from isotrain.training.stream_feed import position

_USABLE = 0.9  # of the free memory


class Saving:
    def __init__(self, run: Run, job: Job, state: EngineState, writer: CheckpointWriter) -> None:
        self._run, self._job, self._state, self.writer = run, job, state, writer
        self._saved, self._saved_at = job.agreement.checkpoint, time.monotonic()
        self.stalls: list[float] = []  # seconds for which each save held up training
        state.optimizer.register_step_pre_hook(self._before_update)

    @property
    def due(self) -> bool:
        """Whether this rank would save now. Clocks differ, so the ranks must still agree."""
        options, step = self._run.config.checkpoint, self._run.step
        order = training_order(self._run, self._job.data.train)
        if order.is_due(step, options.every, options.per_epoch):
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

        `last` says that no step follows. `unevaluated` is the metrics of a step left half done.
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
            "missed_steps": dict(run.engine.unused.missed_steps),
        }
        if run.stream:
            fields["stream"] = run.stream.state(position(run))
            fields["shards"] = run.stream.log.state() if run.stream.log else {}
        if exact := run.engine.exact:
            fields["exact"] = {
                "conditions": conditions(run),
                "exponents": dict(exact.sums.exponents),
            }
        started = time.perf_counter()
        self.writer.wait()
        snapshot = take_snapshot(run, self._state)
        self.writer.save(name, snapshot, fields, copy=not last and self._has_room(snapshot))
        if not last:
            self.stalls.append(time.perf_counter() - started)
        self._saved, self._saved_at = name, time.monotonic()

    def _has_room(self, snapshot: Snapshot) -> bool:
        """Whether the host can hold its ranks' copies. If not, the next update awaits the disk."""
        copied = sum(snapshot.tensors[key].nbytes for key in snapshot.changing)
        needed, free = copied * self._run.config.cluster.devices, free_memory()
        if needed > _USABLE * free and self._run.rank == 0 and not self.stalls:
            self._run.note(
                f"A copy of the state would take {size(needed)} of this host's memory, and "
                f"{size(free)} is free. So training waits while each checkpoint is written."
            )
        return needed <= _USABLE * free

    def _before_update(self, *_: Any) -> None:
        """The state is copied during the next forward and backward passes, which only read it."""
        started = time.perf_counter()
        self.writer.wait_for_copy()
        if self.stalls:
            self.stalls[-1] += time.perf_counter() - started
