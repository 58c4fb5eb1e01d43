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
from isotrain.training.evaluation import Interrupted
from isotrain.training.feeding import loader
from isotrain.training.layout_guards import check_saved_state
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
        batches = loader(run, self.plugins, rows, self.job.agreement.micro_batch).ahead(
            map(order.step_rows, numbers)
        )
        for step in numbers:
            started = time.perf_counter()
            self.link.phase(f"step {step}, forward and backward")
            batch = next(batches)
            metrics = self.steps.train(step, batch)
            metrics["step_seconds"] = time.perf_counter() - started
            if not (updated := math.isfinite(metrics["grad_norm"])):
                self._skip_or_stop(metrics, batch)
            run.step = step
            if updated:
                self._after_update(metrics["lr"])
            if outcome := self._end_step(metrics):
                return outcome
        return "finished"

    def _after_update(self, rate: float) -> None:
        with self.run.trained.updating():
            self.run.config.optimizer.after_update(rate, self.run)
            self.plugins.hook.after_update(rate=rate, run=self.run)

    def _end_step(self, metrics: dict[str, Any]) -> Outcome | None:
        """Evaluate, log and save. Returns how the run ends, if it ends here."""
        run, link, hook = self.run, self.link, self.plugins.hook
        every, last = run.config.eval.every, run.step == run.steps
        try:
            if last or (every and run.step % every == 0):
                self._evaluate(metrics)
            link.phase(f"step {run.step}, after the step")
            hook.after_step(metrics=metrics, run=run)
            if run.step == self.job.done_steps + 1:
                check_saved_state(run, self.plugins)
            link.phase(f"step {run.step}, agreeing to go on")
            (end,) = run.grid.any(last or run.stop_wanted)
            if end:
                self._evaluate(metrics)
        except Interrupted:
            self._record(metrics)
            self.saving.save(last=True, unevaluated=metrics)  # a resume evaluates it
            return "stopped"
        hook.step_finished(metrics=metrics, run=run)
        self._record(metrics)
        stop, chosen, due = run.grid.any(
            link.stop_requested, run.chosen_step == run.step, self.saving.due
        )
        if chosen:
            run.chosen_step = run.step
        if end or stop or chosen or due:
            self.saving.save(last=end or stop, finished=end)
        self.saving.writer.check()
        return "finished" if end else "stopped" if stop else None

    def _evaluate(self, metrics: dict[str, Any]) -> None:
        """A step is evaluated once at most."""
        if self.job.data.eval and "eval_loss" not in metrics:
            metrics.update(self.steps.evaluate())
            self.plugins.hook.after_evaluation(metrics=metrics, run=self.run)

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
