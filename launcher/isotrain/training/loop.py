"""The training loop, which serves every layout."""

import math
import random
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from isotrain.data.batches.order import Order
from isotrain.data.rows import Rows
from isotrain.distributed.deepspeed.engine import Engine
from isotrain.distributed.exact.conditions import weights_digest
from isotrain.distributed.splits.expert_parallel import take_load
from isotrain.distributed.splits.random_streams import seed_torch
from isotrain.objectives.reference_logprobs import Reference
from isotrain.objectives.task_loss import take_metrics
from isotrain.runtime.feeds import Interrupted, denominator, loader, training_order
from isotrain.runtime.job import Job, Link, Outcome
from isotrain.runtime.loader import GlobalBatch
from isotrain.runtime.run import Run
from isotrain.runtime.runs.metrics_log import MetricsLog, plain
from isotrain.support.errors import RunFailed
from isotrain.support.randomness import seed_of
from isotrain.training.checkpointer import Saving
from isotrain.training.evaluation import evaluate
from isotrain.training.layout_guards import check_saved_state
from isotrain.training.stream_feed import await_rows

_ROWS_SHOWN = 16


@dataclass(frozen=True)
class Loop:
    run: Run
    job: Job
    link: Link
    engine: Engine
    saving: Saving
    log: MetricsLog | None  # rank 0's

    @property
    def _rows(self) -> Rows:
        return self.run.stream or self.job.data.train

    @property
    def _order(self) -> Order:
        return training_order(self.run, self._rows)

    def train(self, unevaluated: dict[str, Any] | None) -> Outcome:
        """`unevaluated` holds the metrics of a resumed step whose evaluation was cut short."""
        run, rows, micro_batch = self.run, self._rows, self.job.agreement.micro_batch
        if unevaluated and (outcome := self._end_step(unevaluated)):
            return outcome
        numbers = range(self.job.done_steps + 1, run.steps + 1)
        requests = map(self._order.step_rows, numbers)
        batches = loader(run, rows, micro_batch).ahead(requests)
        reference = Reference.for_training(run, rows, micro_batch)
        for step in numbers:
            started = time.perf_counter()
            if run.stream and not self._await_rows():
                return "stopped"
            run.phase(f"step {step}, forward and backward")
            batch = reference.attached(next(batches), self.engine.evaluate)
            metrics = self._train_step(step, batch)
            metrics["step_seconds"] = time.perf_counter() - started
            if not (updated := math.isfinite(metrics["grad_norm"])):
                self._skip_or_stop(metrics, batch)
            run.step = step
            if updated:
                self._after_update(metrics["lr"])
            if run.config.train.exact:
                metrics["digest"] = weights_digest(run)
                metrics["step_seconds"] = time.perf_counter() - started
            if outcome := self._end_step(metrics):
                return outcome
        return "finished"

    def _await_rows(self) -> bool:
        """Returns False if the run was asked to stop while its data store did not answer."""
        run, save = self.run, partial(self.saving.save, last=False)
        try:
            failure = await_rows(run, save, lambda: self.link.stop_requested)
        except Interrupted:
            return False
        if failure:
            self._stop(f"{failure}\nThe same command goes on after step {run.step}.", failure)
        return True

    def _train_step(self, step: int, batch: GlobalBatch) -> dict[str, Any]:
        """The step's metrics. Its `grad_norm` is not finite if the weights were left alone."""
        run, engine = self.run, self.engine
        rate = run.config.schedule.rate(run.config.optimizer.lr, step)
        engine.state.set_learning_rate(rate)
        divisor = denominator(run, batch) or 1.0
        while True:
            _seed(run, step)
            result = engine.train(batch.micro_batches, divisor)
            (loss,) = run.grid.add_up(result.loss_sum if run.grid.counts_loss else 0.0)
            task_metrics = take_metrics(run, divisor)
            overflowed = math.isfinite(loss) and not math.isfinite(result.grad_norm)
            # fp16 has lowered its scale. Skipping these rows would make the run depend on luck.
            if not (result.again or (overflowed and engine.state.loss_scale_can_fall)):
                break
        return {
            "step": step,
            **({} if run.stream else {"epoch": step / self._order.steps_per_epoch}),
            "loss": loss / divisor,
            "grad_norm": result.grad_norm,
            "lr": rate,
            "tokens": batch.targets,
            "input_tokens": batch.input_tokens,
            **task_metrics,
            **take_load(run),
        }

    def _after_update(self, rate: float) -> None:
        if self.engine.state.by_parameter:
            self.engine.state.optimizer.finish_step()
        self.engine.unused.count_step()
        with self.run.trained.updating(self.engine.unused.names):
            self.run.config.optimizer.after_update(rate, self.run)
            self.run.hook.after_update(rate=rate, run=self.run)

    def _end_step(self, metrics: dict[str, Any]) -> Outcome | None:
        """Evaluate, log and save. Returns how the run ends, if it ends here."""
        run, saving = self.run, self.saving
        try:
            finished = self._complete_metrics(metrics)
        except Interrupted:
            self._record(metrics)
            saving.save(last=True, unevaluated=metrics)  # A resume evaluates it.
            return "stopped"
        run.hook.step_finished(metrics=metrics, run=run)
        self._record(metrics)
        stopped, chosen, due = run.grid.any(
            self.link.stop_requested, run.chosen_step == run.step, saving.due
        )
        if chosen:
            run.chosen_step = run.step
        if (scheduled := finished or chosen or due) or stopped:
            saving.save(last=finished or stopped, finished=finished, scheduled=scheduled)
        saving.writer.check()
        return "finished" if finished else "stopped" if stopped else None

    def _complete_metrics(self, metrics: dict[str, Any]) -> bool:
        """Add the evaluation's keys and the plugins'. Returns whether the run is finished."""
        run = self.run
        options, last = run.config.eval, run.step == run.steps
        if last or self._order.is_due(run.step, options.every, options.per_epoch):
            self._evaluate(metrics)
        run.phase(f"step {run.step}, after the step")
        run.hook.after_step(metrics=metrics, run=run)
        if run.step == self.job.done_steps + 1:
            check_saved_state(run)
        run.phase(f"step {run.step}, agreeing to go on")
        (finished,) = run.grid.any(last or run.stop_wanted)
        if finished:  # A run that a plugin ends early also closes with an evaluation.
            self._evaluate(metrics)
        return finished

    def _evaluate(self, metrics: dict[str, Any]) -> None:
        """A step is evaluated once at most."""
        run, sets, micro_batch = self.run, self.job.data.eval, self.job.agreement.micro_batch
        if sets and "eval_loss" not in metrics:
            metrics |= evaluate(
                run, sets, micro_batch, self.engine.evaluate, lambda: self.link.stop_requested
            )
            run.hook.after_evaluation(metrics=metrics, run=run)

    def _record(self, metrics: dict[str, Any]) -> None:
        if self.log:
            self.log.write(metrics)
            self.link.progress(plain(metrics))

    def _skip_or_stop(self, metrics: dict[str, Any], batch: GlobalBatch) -> None:
        what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
        origins = [self._rows.origin(int(index)) for index in batch.indices[:_ROWS_SHOWN]]
        more = len(batch.indices) - len(origins)
        rows = "; ".join(origins) + (f"; and {more} more" if more else "")
        problem = f"The {what} is not finite at step {metrics['step']}, on these rows: {rows}."
        if self.run.config.train.non_finite == "skip":
            metrics["skipped"] = True
            self.run.note(f"{problem} The step is skipped.")
            return
        self._stop(
            f"{problem}\nIt did not reach the weights. Check those rows or lower optimizer.lr, or "
            "run again with train.non_finite=skip to pass over such steps."
        )

    def _stop(self, message: str, cause: Exception | None = None) -> NoReturn:
        self.saving.save(last=True)
        self.saving.writer.wait()
        raise RunFailed(message) from cause


def _seed(run: Run, step: int) -> None:
    """Each step's random state follows from its number, so a resume has none to restore.

    The ranks of a tensor group share it, since they must drop the same activations.
    """
    place = run.rank % run.grid.stage_ranks // run.grid.tensor_ranks
    seed = seed_of("step", run.config.train.seed, step, place, run.grid.stage)
    seed_torch(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
