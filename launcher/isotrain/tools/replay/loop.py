"""Trains up to the step that is asked for, and then measures each of its rows alone."""

import json
import math
import time
from dataclasses import dataclass
from typing import Any

from isotrain.data.display import describe_row
from isotrain.runtime.job import Outcome
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.runs.metrics_log import plain
from isotrain.training.loop import Loop


@dataclass(frozen=True)
class ReplayLoop(Loop):
    """It runs on one rank, with one row in each micro-batch, and saves nothing."""

    last: int
    rates: dict[int, float]  # as logged, since extending a run may have stretched its schedule
    result: str  # the name of the file to write

    def rate(self, step: int) -> float:
        return self.rates[step] if step in self.rates else super().rate(step)

    def train(self, unevaluated: dict[str, Any] | None) -> Outcome:
        run = self.run
        if unevaluated:
            self._after_step(unevaluated)
        for step in range(run.step + 1, self.last):
            started = time.perf_counter()
            metrics = self.take_step(step, self._batch(step))
            self._after_step(metrics | {"step_seconds": time.perf_counter() - started})
        batch = self._batch(self.last)
        # The real step comes first, since measuring moves the scales of fixed-point sums.
        before = {name: run.trained.whole(name).cpu() for name in run.trained.shapes}
        metrics = self.take_step(self.last, batch)
        with run.trained.updating():
            for name, value in before.items():
                run.trained.assign(name, value)
        run.step, run.engine.update.limit = self.last - 1, -math.inf
        replayed = {key: metrics[key] for key in ("loss", "grad_norm", "digest") if key in metrics}
        found = {"replayed": replayed, "rows": self._ranked_rows(batch)}
        (run.dir / self.result).write_text(json.dumps(plain(found)))
        return "finished"

    def _batch(self, step: int) -> GlobalBatch:
        self.run.phase(f"step {step}, forward and backward")
        self.run.raise_if_signalled()
        return self.run.objective.prepare(self.feed, self.feed.batch(step))

    def _after_step(self, metrics: dict[str, Any]) -> None:
        self.complete_metrics(metrics)
        self.run.hook.step_finished(metrics=metrics, run=self.run)
        self.show_progress(plain(metrics))

    def _ranked_rows(self, batch: GlobalBatch) -> list[dict[str, Any]]:
        """A row's gradient is its part of the step's. Its loss is its own mean."""
        run, rows = self.run, list[dict[str, Any]]()
        divisor = run.objective.denominator(batch) or 1.0
        epoch, _ = self.feed.order.step_rows(self.last)
        for micro_batch, positions in zip(batch.micro_batches, batch.positions, strict=True):
            for index in batch.indices[positions].tolist():
                run.phase(f"step {self.last}, measuring row {len(rows) + 1}")
                run.raise_if_signalled()
                loss, norm, _ = self.passes(self.last, [micro_batch], divisor)
                targets = int(batch.rows.targets(batch.indices[positions])[0])
                rows.append(
                    {
                        "origin": batch.rows.origin(index),
                        "loss": loss / (run.task.denominator(1, targets) or 1),
                        "grad_norm": norm,
                        "text": describe_row(batch.rows.row(index, epoch), run.tokenizer, run.task),
                    }
                )
        return sorted(rows, key=lambda row: (math.isfinite(row["grad_norm"]), -row["grad_norm"]))
