"""The training loop, which serves every layout."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from isotrain.data.rows import mean_metrics
from isotrain.distributed.splits.expert_parallel import take_expert_load
from isotrain.distributed.splits.random_streams import seed_torch
from isotrain.runtime.feeds.feed import Feed, RowsUnavailable
from isotrain.runtime.job import Job, Outcome
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run, StopSignalled
from isotrain.runtime.runs.metrics_log import MetricsLog, plain
from isotrain.support.errors import RunFailed
from isotrain.support.randomness import seed_of
from isotrain.training.checkpointer import Checkpointer
from isotrain.training.evaluation import evaluate
from isotrain.training.layout_guards import check_saved_state

_ROWS_SHOWN = 16


@dataclass(frozen=True)
class Loop:
    run: Run
    job: Job
    feed: Feed
    checkpointer: Checkpointer
    log: MetricsLog | None  # rank 0's
    show_progress: Callable[[dict[str, Any]], None]

    def train(self, unevaluated: dict[str, Any] | None) -> Outcome:
        """`unevaluated` holds the metrics of a resumed step whose evaluation was cut short."""
        run, feed = self.run, self.feed
        if unevaluated and (outcome := self._end_step(unevaluated)):
            return outcome
        for step in feed.steps:
            started = time.perf_counter()
            run.phase(f"step {step}, loading its rows")
            try:
                batch = feed.batch(step, partial(self.checkpointer.save, last=False))
            except RowsUnavailable as error:
                self._fail(f"{error}\nThe same command goes on after step {run.step}.", error)
            except StopSignalled:
                return "stopped"
            run.phase(f"step {step}, forward and backward")
            metrics = self._train_step(step, run.objective.prepare(feed, batch))
            updated = math.isfinite(metrics["grad_norm"])
            if not updated:
                self._skip_or_fail(metrics, batch)
            run.step = step
            if updated:
                self._after_update(metrics["lr"])
            metrics |= run.engine.update.metrics()
            metrics["step_seconds"] = time.perf_counter() - started
            if outcome := self._end_step(metrics):
                return outcome
        return "finished"

    def _train_step(self, step: int, batch: GlobalBatch) -> dict[str, Any]:
        """The step's metrics. Its `grad_norm` is not finite if the weights were left alone."""
        run, engine = self.run, self.run.engine
        rate = run.config.schedule.rate(run.config.optimizer.lr, step)
        engine.state.set_learning_rate(rate)
        divisor = run.objective.denominator(batch) or 1.0
        while True:
            _seed(run, step)
            result = engine.train(batch.micro_batches, divisor)
            (loss,) = run.grid.add_up(result.loss_sum if run.grid.counts_loss else 0.0)
            task_metrics = run.objective.take_metrics(divisor)
            overflowed = math.isfinite(loss) and not math.isfinite(result.grad_norm)
            # After an overflow fp16 lowers its loss scale, and the step is retried. Skipping its
            # rows would make the run depend on luck.
            if not (result.retry or (overflowed and engine.state.loss_scale_can_fall)):
                break
        return {
            "step": step,
            **self.feed.metrics(step),
            "loss": loss / divisor,
            "grad_norm": result.grad_norm,
            "lr": rate,
            "tokens": batch.targets,
            "input_tokens": batch.input_tokens,
            **mean_metrics([batch.rollout]),
            **task_metrics,
            **take_expert_load(run),
        }

    def _after_update(self, rate: float) -> None:
        unused = self.run.engine.update.complete()
        with self.run.trained.updating(unused):
            self.run.config.optimizer.after_update(rate, self.run)
            self.run.hook.after_update(rate=rate, run=self.run)

    def _end_step(self, metrics: dict[str, Any]) -> Outcome | None:
        """Evaluate, log and save. Returns how the run ends, if it ends here."""
        run, checkpointer = self.run, self.checkpointer
        try:
            finished = self._complete_metrics(metrics)
        except StopSignalled:
            self._record(metrics)
            checkpointer.save(last=True, unevaluated=metrics)  # A resume evaluates it.
            return "stopped"
        except RowsUnavailable as error:
            self._record(metrics)
            message = f"{error}\nThe same command goes on with the evaluation of step {run.step}."
            self._fail(message, error, unevaluated=metrics)
        run.hook.step_finished(metrics=metrics, run=run)
        self._record(metrics)
        stopped, chosen, due = run.grid.any(
            run.stop_signalled(), run.chosen_step == run.step, checkpointer.due
        )
        if chosen:
            run.chosen_step = run.step
        scheduled = finished or chosen or due
        if scheduled or stopped:
            checkpointer.save(last=finished or stopped, finished=finished, scheduled=scheduled)
        checkpointer.writer.check()
        if finished:
            return "finished"
        return "stopped" if stopped else None

    def _complete_metrics(self, metrics: dict[str, Any]) -> bool:
        """Add the evaluation's keys and the plugins'. Returns whether the run is finished."""
        run = self.run
        options, last = run.config.eval, run.step == run.steps
        if last or self.feed.order.is_due(run.step, options.every, options.per_epoch):
            self._evaluate(metrics)
        run.phase(f"step {run.step}, after the step")
        run.hook.after_step(metrics=metrics, run=run)
        if run.step == self.feed.steps.start:
            check_saved_state(run)
        run.phase(f"step {run.step}, agreeing to go on")
        (finished,) = run.grid.any(last or run.stop_wanted)
        if finished:  # A run that a plugin ends early also closes with an evaluation.
            self._evaluate(metrics)
        return finished

    def _evaluate(self, metrics: dict[str, Any]) -> None:
        """A step is evaluated once at most."""
        run, sets = self.run, self.job.data.eval
        if sets and "eval_loss" not in metrics:
            metrics |= evaluate(run, sets)
            run.hook.after_evaluation(metrics=metrics, run=run)

    def _record(self, metrics: dict[str, Any]) -> None:
        if self.log:
            self.log.write(metrics)
            self.show_progress(plain(metrics))

    def _skip_or_fail(self, metrics: dict[str, Any], batch: GlobalBatch) -> None:
        what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
        origins = [batch.rows.origin(int(index)) for index in batch.indices[:_ROWS_SHOWN]]
        more = len(batch.indices) - len(origins)
        rows = "; ".join(origins) + (f"; and {more} more" if more else "")
        problem = f"The {what} is not finite at step {metrics['step']}, on these rows: {rows}."
        if self.run.config.train.non_finite == "skip":
            metrics["skipped"] = True
            self.run.note(f"{problem} The step is skipped.")
            return
        self._fail(
            f"{problem}\nIt did not reach the weights. Check those rows or lower optimizer.lr, or "
            "run again with train.non_finite=skip to pass over such steps."
        )

    def _fail(
        self,
        message: str,
        cause: Exception | None = None,
        unevaluated: dict[str, Any] | None = None,
    ) -> NoReturn:
        self.checkpointer.save(last=True, unevaluated=unevaluated)
        self.checkpointer.writer.wait()
        raise RunFailed(message) from cause


def _seed(run: Run, step: int) -> None:
    """Each step's random state follows from its number, so a resume has none to restore.

    The ranks of a tensor group share the state, since they must drop the same activations.
    """
    tensor_group = run.rank % run.grid.stage_ranks // run.grid.tensor_ranks
    seed = seed_of("step", run.config.train.seed, step, tensor_group, run.grid.stage)
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
