"""The training loop, which serves every layout."""

import math
import time
from dataclasses import dataclass
from typing import Any

from isotrain.batches.loader import GlobalBatch
from isotrain.batches.order import Order
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.errors import RunFailed
from isotrain.job import Job, Link, Outcome
from isotrain.runs.metrics import MetricsLog, plain
from isotrain.training.saving import Saving
from isotrain.training.steps import Steps

_ROWS_SHOWN = 16


@dataclass(frozen=True)
class Loop:
    run: Run
    plugins: Plugins
    job: Job
    link: Link
    steps: Steps
    saving: Saving
    log: MetricsLog | None  # rank 0's

    def train(self, unevaluated: dict[str, Any] | None) -> Outcome:
        """`unevaluated` holds the metrics of a resumed step whose evaluation was cut short."""
        run, config, rows = self.run, self.run.config, self.job.data.train
        if unevaluated and (outcome := self._end_step(unevaluated)):
            return outcome
        order = Order(len(rows), config.train.global_batch, config.train.seed, config.data.shuffle)
        numbers = range(self.job.done_steps + 1, run.steps + 1)
        batches = self.steps.loader(rows).ahead(map(order.step_rows, numbers))
        for step in numbers:
            started = time.perf_counter()
            self.link.phase(f"step {step}, forward and backward")
            batch = next(batches)
            metrics = self.steps.train(step, batch)
            metrics["step_seconds"] = time.perf_counter() - started
            if not math.isfinite(metrics["grad_norm"]):
                self._skip_or_stop(metrics, batch)
            run.step = step
            if outcome := self._end_step(metrics):
                return outcome
        return "finished"

    def _end_step(self, metrics: dict[str, Any]) -> Outcome | None:
        """Evaluate, log and save. Returns how the run ends, if it ends here."""
        run, link, every = self.run, self.link, self.run.config.eval.every
        last = run.step == run.steps
        if (last or (every and run.step % every == 0)) and not self._evaluate(metrics):
            return "stopped"
        link.phase(f"step {run.step}, after the step")
        self.plugins.each("after_step", metrics=metrics, run=run)
        link.phase(f"step {run.step}, agreeing to go on")
        end, stop, chosen, due = run.grid.add_up(
            last or run.stop_wanted,
            link.stop_requested,
            run.chosen_step == run.step,
            self.saving.due,
        )
        if end and "eval_loss" not in metrics:
            if not self._evaluate(metrics):
                return "stopped"
            (chosen,) = run.grid.add_up(run.chosen_step == run.step)
        if chosen:
            run.chosen_step = run.step
        self._record(metrics)
        if end or stop or chosen or due:
            self.saving.save(last=bool(end or stop), finished=bool(end))
        self.saving.writer.check()
        return "finished" if end else "stopped" if stop else None

    def _evaluate(self, metrics: dict[str, Any]) -> bool:
        """False if a stop cut it short; the step is then saved, to be evaluated on resume."""
        if not self.job.data.eval:
            return True
        results = self.steps.evaluate()
        if results is None:
            self._record(metrics)
            self.saving.save(last=True, unevaluated=metrics)
            return False
        metrics.update(results)
        self.plugins.each("after_evaluation", metrics=metrics, run=self.run)
        return True

    def _record(self, metrics: dict[str, Any]) -> None:
        if self.log:
            self.log.write(metrics)
            self.link.progress(plain(metrics))

    def _skip_or_stop(self, metrics: dict[str, Any], batch: GlobalBatch) -> None:
        what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
        origins = [self.job.data.train.origin(int(index)) for index in batch.indices[:_ROWS_SHOWN]]
        more = len(batch.indices) - len(origins)
        rows = "; ".join(origins) + (f"; and {more} more" if more else "")
        problem = f"The {what} is not finite at step {metrics['step']}, on these rows: {rows}."
        if self.run.config.train.non_finite == "skip":
            metrics["skipped"] = True
            self.run.note(f"{problem} The step is skipped.")
            return
        self.saving.save(last=True)
        self.saving.writer.wait()
        raise RunFailed(
            f"{problem}\nIt did not reach the weights. Check those rows or lower optimizer.lr, or "
            "run again with train.non_finite=skip to pass over such steps."
        )
