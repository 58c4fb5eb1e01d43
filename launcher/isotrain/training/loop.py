"""The training loop, which serves every layout."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from isotrain.data.batches.collate import MicroBatch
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
            metrics = self.take_step(step, run.objective.prepare(feed, batch))
            metrics["step_seconds"] = time.perf_counter() - started
            if outcome := self._end_step(metrics):
                return outcome
        return "finished"

    def take_step(self, step: int, batch: GlobalBatch) -> dict[str, Any]:
        """The passes and the update. Returns the step's metrics, without an evaluation."""
        run, update, rate = self.run, self.run.engine.update, self.rate(step)
        run.engine.state.set_learning_rate(rate)
        update.limit = min(run.hook.grad_norm_limit(run=run), default=math.inf)
        metrics = self._train_step(step, batch, rate)
        if not math.isfinite(metrics["grad_norm"]) or metrics["grad_norm"] > update.limit:
            self._skip_or_fail(metrics, batch)
        run.step = step
        if not metrics.get("skipped"):
            self._after_update(rate)
        return metrics | update.metrics()

    def rate(self, step: int) -> float:
        return self.run.config.schedule.rate(self.run.config.optimizer.lr, step)

    def passes(
        self, step: int, micro_batches: Sequence[MicroBatch], divisor: float
    ) -> tuple[float, float, dict[str, float]]:
        """The summed loss of all ranks, the gradient's norm and the task's metrics."""
        run, engine = self.run, self.run.engine
        while True:
            _seed(run, step)
            result = engine.train(micro_batches, divisor)
            (loss,) = run.grid.add_up(result.loss_sum if run.grid.counts_loss else 0.0)
            task_metrics = run.objective.take_metrics(divisor)
            overflowed = math.isfinite(loss) and not math.isfinite(result.grad_norm)
            # After an overflow fp16 lowers its loss scale, and the step is retried. Skipping its
            # rows would make the run depend on luck.
            if not (result.retry or (overflowed and engine.state.loss_scale_can_fall)):
                return loss, result.grad_norm, task_metrics

    def _train_step(self, step: int, batch: GlobalBatch, rate: float) -> dict[str, Any]:
        run = self.run
        divisor = run.objective.denominator(batch) or 1.0
        loss, grad_norm, task_metrics = self.passes(step, batch.micro_batches, divisor)
        return {
            "step": step,
            **self.feed.metrics(step),
            "loss": loss / divisor,
            "grad_norm": grad_norm,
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
            finished = self.complete_metrics(metrics)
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

    def complete_metrics(self, metrics: dict[str, Any]) -> bool:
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
        origins = [batch.rows.origin(int(index)) for index in batch.indices]
        more = len(origins) - _ROWS_SHOWN
        rows = "; ".join(origins[:_ROWS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        norm, limit = metrics["grad_norm"], self.run.engine.update.limit
        fault = f"The {'gradient' if math.isfinite(metrics['loss']) else 'loss'} is not finite"
        if math.isfinite(norm):
            fault = f"The gradient's norm is {norm:.3g}, above the limit of {limit:.3g},"
        problem = f"{fault} at step {metrics['step']}, on these rows: {rows}."
        if math.isfinite(norm) or self.run.config.train.non_finite == "skip":
            metrics |= {"skipped": True, "skipped_rows": origins}
            self.run.note_once(f"{problem} The step is skipped.")
            return
        self._fail(
            f"{problem}\nIt did not reach the weights. Find the row with `isotrain replay`, lower "
            "optimizer.lr, or run again with train.non_finite=skip to pass over such steps."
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
